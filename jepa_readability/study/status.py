"""What a study's folder holds, and what a command would add to it."""

import os
from typing import Any

import pandas as pd

from jepa_readability.runtime.errors import warn
from jepa_readability.study.evaluate import pending
from jepa_readability.study.register import check
from jepa_readability.study.run import prepare
from jepa_readability.training.workdir import Workdir


def status(workdir: str | os.PathLike) -> pd.DataFrame:
    """A row per run: waiting, running, stopped, done or failed, and how far it has come."""
    folder = Workdir.open(workdir)
    rows = []
    for name, config in folder.configs().items():
        for seed, run in folder.runs(name).items():
            steps, state = config.get("train.steps"), run.state()
            step, measured = max(run.steps(), default=0), run.measured()
            if state == "running":
                step = max([step, *(row["step"] for row in run.metrics())])
            elif state == "failed":
                step = run.failed_at() or step
            elif step == steps or (steps is None and measured):
                state = "done"
            progress = f"{step}/{steps}" if steps else "-"
            rows.append((name, seed, state, progress, measured))
    warn(*folder.truncated_logs())
    return pd.DataFrame(rows, columns=["setting", "seed", "training", "step", "measurements"])


def dry_run(workdir: str | os.PathLike, shard: tuple[int, int], **arguments: Any) -> pd.DataFrame:
    """A row per run, with the work that `run` would do on it. Nothing is written."""
    sweep, stages = prepare(**arguments)
    folder, stop_at = Workdir.peek(workdir), arguments.get("stop_at")
    trains, measures = "train" in stages, "measure" in stages
    check(folder, sweep, measures, stop_at)
    rows = []
    for setting, seeds in sweep.share(*shard):
        for seed in seeds:
            run = folder.run(setting.name, seed)
            steps = max(setting.last_step(stop_at) - max(run.steps(), default=0), 0)
            probes = len(pending(setting, seed, run, stop_at, trains)) if measures else 0
            rows.append((setting.name, seed, steps * (trains and run.failed_at() is None), probes))
    return pd.DataFrame(rows, columns=["setting", "seed", "steps to train", "measurements to make"])
