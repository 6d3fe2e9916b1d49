"""Trains and probes encoders on CIFAR-10 with a planted factor, one run at a time.

    python -m experiments.planted --data=cifar10_part.zip --plant=bits:8 --settings=simclr

Each run adds its rows to `results/planted.csv`, and a run that has rows is skipped.
`planted_results.py` holds the designs, and summarises that table.
"""

import itertools
from pathlib import Path

import pandas as pd
from absl import app, flags

import jepa_readability
from jepa_readability.data.plants import parse_plant

_DATA = flags.DEFINE_string("data", None, "A zip with train and test folders.", required=True)
_PLANT = flags.DEFINE_string("plant", None, "KIND:AMPLITUDE[,AMPLITUDE...]", required=True)
_SETTINGS = flags.DEFINE_list("settings", None, "Settings, or references.", required=True)
_SEEDS = flags.DEFINE_list("seeds", ["1", "2", "3"], "The training seeds.")
_PROBES = flags.DEFINE_list("probes", ["ridge", "knn"], "What reads the factors.")
_WORKDIR = flags.DEFINE_string("workdir", "runs/planted", "Where the runs' folders go.")
_ROWS = flags.DEFINE_string(
    "rows", str(Path(__file__).parent / "results/planted.csv"), "The table to add to."
)
COLUMNS = ["probe", "target", "metric", "score", "low", "high", "audit", "collapsed"]


def main(_: list[str]) -> None:
    table, (kind, amplitudes) = Path(_ROWS.value), parse_plant(_PLANT.value)
    for seed, amplitude, setting in itertools.product(_SEEDS.value, amplitudes, _SETTINGS.value):
        run = {"plant": kind, "amplitude": amplitude, "setting": setting, "seed": int(seed)}
        stored = pd.read_csv(table)[[*run, "probe"]].to_dict("records") if table.exists() else []
        if not (probes := [name for name in _PROBES.value if run | {"probe": name} not in stored]):
            continue
        rows = jepa_readability.run(
            Path(_WORKDIR.value, "-".join(map(str, run.values()))),
            data=_DATA.value,
            plant=f"{kind}:{amplitude}",
            settings=[setting],
            seeds=[int(seed)],
            overrides={"measure.references": (), "measure.steps": (), "measure.probes": probes},
            stages=["train", "measure"],
        )
        rows = rows[rows.probe.isin(probes)].assign(**run).reindex(columns=[*run, *COLUMNS])
        rows.to_csv(table, mode="a", header=not table.exists(), index=False, float_format="%.4g")


if __name__ == "__main__":
    app.run(main)
