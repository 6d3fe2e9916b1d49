"""What the rows spend their variance on."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jepa_readability.audit.blocks import encode, lengths, resolution, spans, unit
from jepa_readability.audit.moments import group_means


class Shares(NamedTuple):
    """Between-group shares of the variance of unit rows. They need not sum to 1."""

    category: float | None  # None without categories.
    instance: float | None
    constant: bool  # All rows point one way, up to rounding. The shares are then 0.


def shares(
    matrix: np.ndarray, *, category: ArrayLike | None = None, instance: ArrayLike | None = None
) -> Shares:
    """The variance allocation of (N, width) rows, given (N,) names."""
    count = len(matrix)
    sums = [unit(matrix[span]).sum(0, dtype=np.float64) for span in spans(count)]
    mean = (np.sum(sums, axis=0) / count).astype(np.float32)

    def centred(rows: np.ndarray) -> np.ndarray:
        return unit(rows) - mean

    total = sum(np.square(lengths(centred(matrix[span]))).sum() for span in spans(count))
    constant = bool(total / count <= np.square(resolution(matrix) / 2))

    def share(names: ArrayLike | None) -> float | None:
        if names is None:
            return None
        if constant:
            return 0.0
        codes = encode(names, np.zeros(0))
        between = np.bincount(codes) @ np.square(lengths(group_means(matrix, codes, centred)))
        return float(min(between / total, 1))

    return Shares(share(category), share(instance), constant)
