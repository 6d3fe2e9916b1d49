"""Trains and probes the runs that test Kakati's nine claims in the `gap` world.

command: python -m experiments.claims
cost: about 14 core-hours in all: up to an hour for a smooth run, and 25 minutes for another

Each run adds its rows to `results/claims.csv`, whatever it shows, and a run that has rows is
skipped. `claims_results` lays down the design, and tests it.
"""

import itertools
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import jax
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


def plan() -> dict:
    """The preset's plan suits a CPU. An accelerator takes whole batches, and all the seeds."""
    if jax.default_backend() == "cpu":
        return {}
    return {"plan.microbatch": 0, "plan.steps_per_dispatch": 250, "plan.seeds_per_device": 5}


def measure(setting: str, seeds: Sequence[int], workdir: Path) -> pd.DataFrame:
    """The runs' scores, with each one's last audit and its share of the CPU's time."""
    probes = ["linear", "movement", *(["attention"] if setting in WITH_ATTENTION else [])]
    began = time.process_time()
    rows = jepa_readability.run(
        workdir,
        preset="gap",
        settings=[setting],
        seeds=seeds,
        overrides=SETTINGS[setting] | plan() | {"measure.probes": probes},
        stages=["train", "measure"],
    )

    def last_audit(seed: int) -> str | None:
        log = RunFolder(workdir / "settings" / setting / f"seed{seed}").metrics()
        return next((row["audit"] for row in reversed(log) if "audit" in row), None)

    minutes = (time.process_time() - began) / 60 / len(seeds)
    audits = rows.seed.map({seed: last_audit(seed) for seed in seeds})
    return rows.assign(audit=audits, minutes=minutes, hardware=hardware())


def stored(path: Path) -> pd.DataFrame:
    return pd.read_csv(path) if path.exists() else pd.DataFrame(columns=["setting", "seed"])


def missing(path: Path, setting: str, seeds: Sequence[int]) -> list[int]:
    return sorted(set(seeds) - set(stored(path).query("setting == @setting").seed))


def add(path: Path, rows: pd.DataFrame) -> None:
    # Another process may be running other seeds.
    with FileLock(Path(tempfile.gettempdir(), "jepa_readability_claims.lock")):
        table = pd.concat([stored(path), rows]) if path.exists() else rows
        write_text(path, table.to_csv(index=False, float_format="%.5g"))


def main(_: Sequence[str]) -> None:
    options, path = flags.FLAGS, Path(flags.FLAGS.rows)
    seeds = list(map(int, options.seeds))
    groups = [seeds] if options.together else [[seed] for seed in seeds]
    for group, setting in itertools.product(groups, options.settings):
        if left := missing(path, setting, group):
            workdir = Path(options.workdir, f"{setting}-{left[0]}")
            add(path, measure(setting, left, workdir))


if __name__ == "__main__":
    flags.DEFINE_list("settings", list(SETTINGS), "Which settings.")
    flags.DEFINE_list("seeds", list(map(str, SEEDS)), "The training seeds.")
    flags.DEFINE_bool("together", False, "Trains a setting's seeds side by side, as suits a GPU.")
    flags.DEFINE_string("workdir", "runs/claims", "Where the runs' folders go.")
    flags.DEFINE_string("rows", str(ROWS), "The table to add to.")
    app.run(main)
