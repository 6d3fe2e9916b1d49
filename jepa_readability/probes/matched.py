"""Linear readers of a known signal among images' content.

One image can be encoded with a plant and without, and the difference is the signal, nearly free of
the image's content. Regression would have to find it from thousands of rows.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from jepa_readability.probes.regression import PENALTIES, Fit, regress

_ROUNDING = 1e-5  # Of the features' size.


class Content(NamedTuple):
    """The covariance of the features where nothing is planted."""

    fit: Fit
    scale: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, scale: np.ndarray) -> Self:
        (fit,) = regress(rows, sparse.csr_array((len(rows), 0)), rows.mean(0, float), [scale])
        return cls(fit, scale)

    def filters(self, signal: np.ndarray) -> np.ndarray:
        """(width, penalties): (Σ + λ)⁻¹ signal, in the units of `scale`."""
        axes, variances = self.fit.axes, self.fit.variances[:, None]
        # With fewer rows than columns, some of the signal lies outside the axes.
        inside = (signal @ axes)[:, None] * variances / (variances + PENALTIES)
        return (self.scale**2 * signal)[:, None] - axes @ inside


def changes(planted: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Their difference, which is 0 in a column where it is only rounding."""
    difference = planted.astype(float) - before
    size = np.sqrt(np.mean(np.square(before, dtype=float)))
    return difference * (np.sqrt(np.mean(difference**2, 0)) > _ROUNDING * size)
