"""Kakati's figures, for those of our measurements that were made in the same way."""

import functools
from pathlib import Path

import pandas as pd

PAPER_STEPS = 250_000
_STEPS_PER_EPOCH = 500
_LAST_EPOCH = 499  # Kakati probes its final encoders one epoch short of the end.
_KEYS = ["published_as", "epochs", "probe", "probe_spots", "target"]
_VALUES = ["published", "published_min", "published_max"]


@functools.cache
def _table() -> pd.DataFrame:
    folder = Path(__file__).parent
    scores = pd.read_csv(folder / "published_scores.csv", comment="#")
    moves = pd.read_csv(folder / "published_movement.csv", comment="#")
    shape = scores.rename(
        columns=dict(zip(("z1_median", "z1_min", "z1_max"), _VALUES, strict=True))
    )
    energy = scores.rename(columns={"energy_median": "published"}).dropna(subset="published")
    moves = moves.rename(columns=dict(zip(("median", "min", "max"), _VALUES, strict=True)))
    moves = moves.assign(epochs=_LAST_EPOCH * (moves.setting != "untrained"), probe_spots=1000)
    parts = [
        shape.assign(target="z1"),
        energy.assign(target="energy"),
        moves.assign(target="movement", probe="movement"),
    ]
    return pd.concat(parts).rename(columns={"setting": "published_as"})[_KEYS + _VALUES]


def with_published(scores: pd.DataFrame) -> pd.DataFrame:
    """Adds the published median and range to the rows that have one, and NaN to the others."""
    epochs = (scores.step / _STEPS_PER_EPOCH).where(scores.step != PAPER_STEPS, _LAST_EPOCH)
    known = _table().astype({"epochs": float})
    return scores.assign(epochs=epochs.astype(float)).merge(known, how="left", on=_KEYS)
