"""What the two graph studies share: one measurement of a run, before and after training."""

import abc
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jepa_readability.audit.summaries import mean_interval
from jepa_readability.probes.protocol import Evaluator
from jepa_readability.runtime.files import read_json
from jepa_readability.study.setting import Job, Setting
from jepa_readability.training.run_folder import MEASURED, RunFolder
from jepa_readability.training.workdir import Workdir

STAGES = ("untrained", "trained")
REDO = "Delete it, and `graph` makes it again."


class GraphSetting(Setting):
    @property
    @abc.abstractmethod
    def evaluator(self) -> Evaluator:
        """It is given the objective and a checkpoint for each of `STAGES`, and gives a row each."""

    def wants_training(self, run: RunFolder) -> bool:
        return not run.measured()

    def jobs(self, run: RunFolder, stop_at: int | None) -> Iterator[Job]:
        if run.failed_at() is None:
            yield Job(self.evaluator, self.source, run.path / MEASURED, self.config.train.steps)

    def model(self, run: RunFolder, seed: int, step: int, copy: str) -> tuple[Any, list[dict]]:
        return self.objective, [run.restore(0), run.restore(step)]

    def record(self, job: Job, rows: list[dict]) -> dict:
        return dict(zip(STAGES, rows, strict=True))


def measured_runs(folder: Workdir, setting: str) -> dict[int, dict]:
    """By seed, the measurement of each run that has one."""
    paths = {seed: run.path / MEASURED for seed, run in folder.runs(setting).items()}
    return {seed: read_json(path, REDO, dict) for seed, path in paths.items() if path.exists()}


def paired_lead(ours: np.ndarray, theirs: ArrayLike) -> dict[str, float]:
    """The mean difference over the same items, with its 95% interval."""
    return mean_interval(ours - theirs, np.arange(len(ours)))._asdict()
