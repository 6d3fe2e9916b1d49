"""Trains and probes the runs that test Kakati's nine claims in the `gap` world.

command: python -m experiments.claims
cost: about 14 core-hours in all, and under 40 minutes for each run

Each run adds its rows to `results/claims.csv`, whatever it shows, and a run that has rows is
skipped. `claims_results` lays down the design, and tests it.
"""

import itertools
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from absl import app, flags
from filelock import FileLock

import jepa_readability
from experiments.speed.machine import hardware
from jepa_readability.runtime.files import write_text
from jepa_readability.training.run_folder import RunFolder

ROWS = Path(__file__).parent / "results/claims.csv"
SEEDS = (21, 22, 23, 24, 25)
_NARROW = {"ijepa.predictor_width": 8, "ijepa.predictor_depth": 1}
_WIDER = _NARROW | {"ijepa.predictor_width": 64}
_DEEPER = _NARROW | {"ijepa.predictor_depth": 3}
# The published settings, and the predictor that each has in this world.
SETTINGS: dict[str, dict] = {
    "ijepa_shared_default": _NARROW,
    "ijepa_shared_wider": _WIDER,
    "ijepa_shared_deeper": _DEEPER,
    "ijepa_redrawn_default": _NARROW,
    "ijepa_constant_default": _NARROW,
    "ijepa_shared_grainy": _NARROW,
    "ijepa_shared_smooth": _NARROW,
    "simclr_shared": {},
    "byol_shared": {},
    "mae_singleview": {},
    "untrained": {},
}
WITH_ATTENTION = ("ijepa_shared_default", "ijepa_shared_wider", "simclr_shared", "byol_shared")


def measure(setting: str, seed: int, workdir: Path, stop_at: int | None = None) -> pd.DataFrame:
    """One run's scores, with its last audit and its cost."""
    probes = ["linear", "movement", *(["attention"] if setting in WITH_ATTENTION else [])]
    began = time.process_time()
    rows = jepa_readability.run(
        workdir,
        preset="gap",
        settings=[setting],
        seeds=[seed],
        overrides=SETTINGS[setting] | {"measure.probes": probes},
        stop_at=stop_at,
        stages=["train", "measure"],
    )
    log = RunFolder(workdir / "settings" / setting / f"seed{seed}").metrics()
    audits = [row["audit"] for row in log if "audit" in row]
    minutes = (time.process_time() - began) / 60
    return rows.assign(audit=audits[-1] if audits else None, minutes=minutes, hardware=hardware())


def stored(path: Path) -> pd.DataFrame:
    return pd.read_csv(path) if path.exists() else pd.DataFrame(columns=["setting", "seed"])


def main(_: Sequence[str]) -> None:
    options, path = flags.FLAGS, Path(flags.FLAGS.rows)
    for seed, setting in itertools.product(map(int, options.seeds), options.settings):
        if len(stored(path).query("setting == @setting and seed == @seed")):
            continue
        rows = measure(setting, seed, Path(options.workdir, f"{setting}-{seed}"))
        # Another process may be running other seeds.
        with FileLock(Path(tempfile.gettempdir(), "jepa_readability_claims.lock")):
            table = pd.concat([stored(path), rows]) if path.exists() else rows
            write_text(path, table.to_csv(index=False, float_format="%.5g"))


if __name__ == "__main__":
    flags.DEFINE_list("settings", list(SETTINGS), "Which settings.")
    flags.DEFINE_list("seeds", list(map(str, SEEDS)), "The training seeds.")
    flags.DEFINE_string("workdir", "runs/claims", "Where the runs' folders go.")
    flags.DEFINE_string("rows", str(ROWS), "The table to add to.")
    app.run(main)
