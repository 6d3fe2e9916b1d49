"""How far each run of a study has come. It imports no JAX, so that it answers at once."""

import os

import pandas as pd

from jepa_readability.runtime.errors import warn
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
