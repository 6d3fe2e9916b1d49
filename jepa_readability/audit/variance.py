"""What the rows spend their variance on."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jepa_readability.audit.blocks import encode, resolution, sample_rows, unit
from jepa_readability.audit.moments import group_means

_CENTRE_ROWS = 256


class Shares(NamedTuple):
    """Between-group shares of the variance of unit rows. They need not sum to 1."""

    category: float | None  # None without categories.
    instance: float | None
    constant: bool  # All rows point one way, up to rounding. The shares are then 0.


class Groups(NamedTuple):
    """The variance of unit rows, split by one kind of name."""

    share: float  # Between the groups.
    constant: bool
    counts: np.ndarray
    within: np.ndarray  # Each group's sum of squared distances from its own mean.


def split_variance(matrix: np.ndarray, codes: np.ndarray) -> Groups:
    """Of (N, width) rows by (N,) codes from 0, in one pass. Rows with code −1 are left out."""
    named = np.flatnonzero(codes >= 0)
    # Any point near the mean keeps float32 from rounding the differences away.
    centre = unit(matrix[named[sample_rows(len(named), _CENTRE_ROWS)]]).mean(0)
    squares = np.zeros(len(codes))

    def centred(index: np.ndarray) -> np.ndarray:
        rows = unit(matrix[index])
        rows -= centre
        squares[index] = np.vecdot(rows, rows)
        return rows

    counts = np.bincount(codes[named])
    between, mean = np.zeros(len(counts)), np.zeros(len(centre))
    for span, means in group_means(centred, codes):
        between[span] = counts[span] * np.vecdot(means, means)
        mean += counts[span] @ means / len(named)
    within = np.maximum(np.bincount(codes[named], squares[named]) - between, 0)
    total = squares.sum() - len(named) * (mean @ mean)
    constant = bool(total / len(named) <= np.square(resolution(matrix) / 2))
    share = 0.0 if constant else (between.sum() - len(named) * (mean @ mean)) / total
    return Groups(float(np.clip(share, 0, 1)), constant, counts, within)


def allocate(matrix: np.ndarray, **codes: np.ndarray | None) -> tuple[Shares, dict[str, Groups]]:
    """The shares, and `split_variance` for each role whose codes name any row."""
    groups = {
        role: split_variance(matrix, given)
        for role, given in codes.items()
        if given is not None and given.max() >= 0
    }
    category, instance = groups.get("category"), groups.get("instance")
    whole = category or instance or split_variance(matrix, np.zeros(len(matrix), np.int32))
    first, second = (None if split is None else split.share for split in (category, instance))
    return Shares(first, second, whole.constant), groups


def shares(
    matrix: np.ndarray, *, category: ArrayLike | None = None, instance: ArrayLike | None = None
) -> Shares:
    """The variance allocation of (N, width) rows, given (N,) names."""
    names = {"category": category, "instance": instance}
    codes = {role: encode(given, np.zeros(0)) for role, given in names.items() if given is not None}
    return allocate(matrix, **codes)[0]
