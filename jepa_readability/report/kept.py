"""What each encoder keeps of a plant, and whether its network or its pooling dropped the rest."""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from jepa_readability.data.plants import BY_POSITION, LOST, PLANTED, STRENGTH

_NAMED = 6  # The most encoders that a sentence names.
_UNDECIDED, _LOST, _FAINT, _KEPT = range(4)


class Evidence(NamedTuple):
    """On one target, from the pooled embedding and from the best of the readings."""

    pooled: int
    best: int

    @classmethod
    def of(cls, rows: pd.DataFrame, target: str, bar: float) -> Self | None:
        """`rows` are one encoder's, by target."""
        own = rows[rows.index.isin([target, target + BY_POSITION])]
        if own.empty:
            return None
        is_read = own.low > 0
        states = np.select(
            [is_read & (own.score >= bar), is_read, own.bound < LOST],
            [_KEPT, _FAINT, _LOST],
            _UNDECIDED,
        )
        best = states.max() if is_read.any() else states.min()
        return cls(int(states[own.index == target][0]), int(best))


def finding(scores: pd.DataFrame, judged: list[str]) -> str:
    """Of the `judged` encoders at the greatest amplitude. `scores` has every planted target."""
    amplitude = scores.amplitude.max()
    rows = scores[scores.amplitude == amplitude].set_index("target")
    read = rows[rows.low > 0]
    if read.empty:
        return "The planted factor is too faint for any reader here. Try larger amplitudes."
    # To keep a target is to score half as well as the pixels, or half of a perfect score.
    of_pixels = read.score[read.encoder == "raw"]
    bars = {x: of_pixels.filter([x, x + BY_POSITION]).max() / 2 for x in (PLANTED, STRENGTH)}

    alike: dict[str, list[str]] = {}
    for name in judged:
        own = rows[rows.encoder == name]
        value, strength = (Evidence.of(own, x, np.nan_to_num(bars[x], nan=0.5)) for x in bars)
        if value:
            alike.setdefault(_phrase(value, strength), []).append(name)
    sentences = []
    for phrase, names in alike.items():
        sentences.append(f"In {_listed(names)}, {phrase}.")
        if "undecided" in phrase:
            sentences.append(_remedy(rows[rows.encoder.isin(names)]))
    return f"At amplitude {amplitude:g}: {' '.join(sentences)}" if sentences else ""


def _phrase(value: Evidence, strength: Evidence | None) -> str:
    if value.pooled == _KEPT:
        return "the planted value is kept"
    if value.best == _KEPT:
        phrase = "the tokens keep the planted value, but "
        if strength and strength.pooled == _KEPT:
            return phrase + "pooling keeps mainly its strength"
        return phrase + ("pooling drops it" if value.pooled == _LOST else "pooling hides it")
    if strength and strength.best == _KEPT:
        kept = "the plant's strength is kept"
        kept += "" if strength.pooled == _KEPT else " by the tokens, though pooling hides it"
        sign = {
            _FAINT: "but its sign is faint, whatever the pooling",
            _LOST: "but the network has lost its sign",
            _UNDECIDED: "and its sign is undecided",
        }
        return f"{kept}, {sign[value.best]}"
    states = {value.best, strength.best if strength else _LOST}
    if _FAINT in states:
        return "the plant is faint, whatever the pooling"
    return "the network has lost the plant" if states == {_LOST} else "the plant is undecided"


def _remedy(rows: pd.DataFrame) -> str:
    needed = rows.rows_needed[~(rows.low > 0) & ~(rows.bound < LOST)].max()
    if np.isnan(needed):
        return "This reader finds nothing, and can't tell whether another would."
    return f"About {float(f'{needed:.2g}'):,.0f} images would decide that."


def _listed(names: list[str]) -> str:
    if len(names) > 1 and all(name.startswith("layer ") for name in names):
        return "layers " + ", ".join(name.removeprefix("layer ") for name in names)
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more
