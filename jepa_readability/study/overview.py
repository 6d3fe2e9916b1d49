"""What a study's folder holds, and what a command would add to it."""

import os
from typing import Any

import pandas as pd

from jepa_readability.files import local_path
from jepa_readability.study import measuring
from jepa_readability.study.running import agreed_records, prepare
from jepa_readability.training.workdir import Workdir


def status(workdir: str | os.PathLike) -> pd.DataFrame:
    """A row per run: waiting, running, stopped, done or failed, and how far it has come."""
    folder = Workdir.open(workdir)
    rows = []
    for name, config in folder.configs().items():
        for seed, run in folder.runs(name).items():
            steps, state = config.get("train.steps"), run.state()
            step, measured = max(run.steps(), default=0), len(run.measurements())
            if state == "running":
                step = max([step, *(row["step"] for row in run.metrics())])
            elif state == "failed":
                step = run.failed_at() or step
            elif step == steps or (steps is None and measured):
                state = "done"
            progress = f"{step}/{steps}" if steps else "-"
            rows.append((name, seed, state, progress, measured))
    return pd.DataFrame(rows, columns=["setting", "seed", "training", "step", "measurements"])


def dry_run(workdir: str | os.PathLike, shard: tuple[int, int], **arguments: Any) -> pd.DataFrame:
    """A row per run, with the work that `run` would do on it. Nothing is written."""
    sweep, stages = prepare(**arguments)
    folder, stop_at = Workdir(local_path(workdir)), arguments.get("stop_at")
    agreed_records(folder, sweep, "measure" in stages)
    rows = []
    for setting, seeds in sweep.share(*shard):
        for seed in seeds:
            run = folder.run(setting.name, seed)
            steps = max(setting.last_step(stop_at) - max(run.steps(), default=0), 0)
            probes = sum(len(s.missing()) for s in measuring.subjects(setting, seed, run, stop_at))
            alive = run.failed_at() is None
            steps, probes = steps * ("train" in stages), probes * ("measure" in stages)
            rows.append((setting.name, seed, steps * alive, probes * alive))
    return pd.DataFrame(rows, columns=["setting", "seed", "steps to train", "measurements to make"])
