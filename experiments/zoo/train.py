"""Trains the zoo's runs, and measures each checkpoint with a `Monitor` and with its rivals.

command: python -m experiments.zoo.train --cifar=cifar10.zip
cost: about 30 minutes on one core, and under a minute for each run

Each run adds its rows to `results/zoo.csv`, and a run that has rows is skipped.
"""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from absl import app, flags

from experiments.zoo import runs
from experiments.zoo.design import HELD_OUT, TUNING, Checkpoint, Run
from experiments.zoo.measures import rivals
from jepa_readability.audit import Monitor
from jepa_readability.runtime.files import write_text

ROWS = Path(__file__).parents[1] / "results/zoo.csv"
_OURS = ["step", "verdict", "collapse", "bits", "skill", "spread", "rank", "dc_ratio"]


def measure(run: Run, checkpoints: Sequence[Checkpoint]) -> pd.DataFrame:
    monitor = Monitor()
    for checkpoint in checkpoints:
        monitor.update(checkpoint.step, **checkpoint.arrays)
    known = pd.DataFrame(run._asdict() | {"score": x.score} | rivals(x) for x in checkpoints)
    return known.join(monitor.history.reset_index().reindex(columns=_OURS))


def main(_: Sequence[str]) -> None:
    options = flags.FLAGS
    path, folder = Path(options.rows), Path(options.workdir)
    tables = [pd.read_csv(path)] if path.exists() else []
    done = {Run(*row) for x in tables for row in x[list(Run._fields)].itertuples(index=False)}
    for run in runs.runs(options.families):
        if run not in done:
            tables.append(measure(run, runs.checkpoints(run, options.cifar, folder)))
            write_text(path, pd.concat(tables).to_csv(index=False, float_format="%.4g"))


if __name__ == "__main__":
    flags.DEFINE_string("cifar", None, "CIFAR-10's images, by class.", required=True)
    flags.DEFINE_list("families", [*TUNING, *HELD_OUT], "Which objectives.")
    flags.DEFINE_string("workdir", "runs/zoo", "Where the checkpoints' arrays are kept.")
    flags.DEFINE_string("rows", str(ROWS), "The table to add to.")
    app.run(main)
