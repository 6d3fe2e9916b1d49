"""What the runner needs to know of anything that it trains or measures."""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from ml_collections import ConfigDict

from jepa_readability.data.source import Source
from jepa_readability.objectives import Objective
from jepa_readability.probes.protocol import Evaluator
from jepa_readability.runtime.plan import Plan
from jepa_readability.study.config import Keys
from jepa_readability.training import Callback, OptimizerConfig, Recording, RunFolder, Trainer
from jepa_readability.training.workdir import Workdir


class EvalJob(NamedTuple):
    """One evaluator on one model of a run. Its result is one file, which is made once."""

    evaluator: Evaluator
    model: Callable[[], Any]  # Loads it.
    source: Source
    step: int
    path: Path
    record: Callable[[list[dict]], Any]  # From the evaluator's rows to the file's content.


@dataclasses.dataclass(frozen=True)
class Setting(abc.ABC):
    """A named config, and what it builds: a source, an objective and evaluators."""

    kind: ClassVar[str]  # Of study. A folder holds one kind.
    name: str
    config: ConfigDict

    @property
    @abc.abstractmethod
    def source(self) -> Source: ...

    @property
    @abc.abstractmethod
    def objective(self) -> Objective: ...

    @property
    @abc.abstractmethod
    def optimizer(self) -> OptimizerConfig: ...

    @property
    @abc.abstractmethod
    def identity(self) -> Keys:
        """The keys that decide the weights. They can't change once a folder holds the setting."""

    @staticmethod
    @abc.abstractmethod
    def implied() -> Keys:
        """The value of each key in a stored config that is older than the key."""

    @abc.abstractmethod
    def callbacks(self) -> list[Callback]:
        """What is measured during training."""

    @abc.abstractmethod
    def jobs(self, seed: int, run: RunFolder, stop_at: int | None) -> Iterator[EvalJob]:
        """Every measurement of a run, once it is trained."""

    @abc.abstractmethod
    def prepare_report(self, folder: Workdir) -> None:
        """Writes whatever the report needs, apart from the runs' own files."""

    @property
    def evaluators(self) -> Sequence[Evaluator]:
        """Those whose config the folder must remember."""
        return ()

    @property
    def user_code(self) -> dict[str, str]:
        """By role, the `FILE.py:Class` whose source the folder must keep."""
        return {}

    @property
    def trains(self) -> bool:
        return True

    def wants_training(self, run: RunFolder) -> bool:
        return self.trains

    @property
    def plan(self) -> Plan:
        return Plan(**self.config.plan)

    @property
    def recording(self) -> Recording:
        return Recording(**self.config.record)

    @property
    def trainer(self) -> Trainer:
        """A new one each time, so that its compiled step is freed with it."""
        source, size, plan = self.source, self.config.train.batch, self.plan
        batches, stream = source.batches(size, plan), source.stream(size, plan)
        return Trainer(self.objective, batches, self.optimizer, plan, stream)

    def last_step(self, stop_at: int | None) -> int:
        return min(stop_at or 10**9, self.config.train.steps) if self.trains else 0
