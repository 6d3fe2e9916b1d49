"""Means and covariances of chosen rows, centred block by block before anything accumulates.

They are in float64, on the host, as not every accelerator has it. RankMe and whitening take roots
of the smallest eigenvalues, of which a float32 covariance would hold only rounding error.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jepa_readability.audit.blocks import BLOCK, lengths, resolution, spans, widen


class Moments(NamedTuple):
    """The mean, and the eigenvalues of the covariance (over N, not N − 1), largest first."""

    mean: np.ndarray
    eigenvalues: np.ndarray  # Empty for rows that are equal up to rounding.
    axes: np.ndarray  # (eigenvalues, width), if they were asked for.


class Covariance(NamedTuple):
    """What one pass over the rows gives, and every spectrum starts from."""

    rows: int
    mean: np.ndarray
    square: np.ndarray  # The covariance, over N, or the Gram matrix of `centred`, over N.
    centred: np.ndarray | None  # Only rows that are fewer than their width are kept.
    distance: float  # The rows' mean distance from their mean.
    rounding: float  # The most variance that rounding gives a value, as a share of its square.

    @property
    def variance(self) -> float:
        return float(np.trace(self.square))

    @property
    def constant(self) -> bool:
        """Whether the rows are equal, up to rounding."""
        return bool(self.variance <= self.rounding * (self.mean @ self.mean))

    def moments(self, *, axes: bool = False) -> Moments:
        no_axes = np.zeros((0, len(self.mean)))
        if self.constant:
            return Moments(self.mean, np.zeros(0), no_axes)
        if not axes:
            return Moments(self.mean, _spectrum(self.square), no_axes)
        values, vectors = np.linalg.eigh(self.square)
        kept = _resolved(values)
        basis = vectors.T[kept]
        if self.centred is not None:
            basis = basis @ self.centred / np.sqrt(self.rows * values[kept, None])
        return Moments(self.mean, values[kept], basis)

    def standardised(self) -> np.ndarray:
        """The eigenvalues once each column has variance 1, less those that only rounding varies."""
        rows = self.centred
        variances = self.square.diagonal() if rows is None else np.mean(rows**2, 0)
        varied = variances > self.rounding * self.mean**2
        if self.constant or not varied.any():
            return np.zeros(0)
        scales = np.where(varied, 1 / np.sqrt(np.where(varied, variances, 1)), 0)
        if rows is None:
            return _spectrum(self.square * scales * scales[:, None])
        rows = rows * scales
        return _spectrum(rows @ rows.T / self.rows)


def _resolved(ascending: np.ndarray) -> np.ndarray:
    return np.flatnonzero(ascending > 1e-13 * ascending[-1])[::-1]


def _spectrum(square: np.ndarray) -> np.ndarray:
    values = np.linalg.eigvalsh(square)
    return values[_resolved(values)]


def read(matrix: np.ndarray, index: np.ndarray | None, block: int = BLOCK) -> Iterator[np.ndarray]:
    """`matrix[index]` in blocks, which may be views. None is every row."""
    for span in spans(len(matrix if index is None else index), block):
        yield widen(matrix[span if index is None else index[span]])


def mean_row(matrix: np.ndarray, index: np.ndarray | None = None) -> np.ndarray:
    sums = [rows.sum(0, dtype=np.float64) for rows in read(matrix, index)]
    return np.sum(sums, axis=0) / len(matrix if index is None else index)


def covariance(
    matrix: np.ndarray, index: np.ndarray | None = None, *, block: int = BLOCK
) -> Covariance:
    """Of `matrix[index]`, by default of every row."""
    count, width = len(matrix if index is None else index), matrix.shape[1]
    mean, centred = mean_row(matrix, index), None
    if count < width:  # The Gram matrix is smaller, and has the same eigenvalues.
        centred = next(read(matrix, index, count)) - mean
        square, distance = centred @ centred.T, lengths(centred).sum()
    else:
        square, distance = np.zeros((width, width)), 0.0
        for rows in read(matrix, index, block):
            rows = rows - mean
            square += rows.T @ rows
            distance += lengths(rows).sum()
    rounding = (resolution(matrix) / 2) ** 2
    return Covariance(count, mean, square / count, centred, float(distance / count), rounding)


def moments(
    matrix: np.ndarray, index: np.ndarray | None = None, *, axes: bool = False, block: int = BLOCK
) -> Moments:
    """The moments of `matrix[index]`, by default of every row."""
    return covariance(matrix, index, block=block).moments(axes=axes)


def group_means(
    read_rows: Callable[[np.ndarray], np.ndarray], codes: np.ndarray
) -> Iterator[tuple[slice, np.ndarray]]:
    """For one span of the codes after another, each code's mean of `read_rows(index)`.

    Every code from 0 to the largest must occur. Rows with code −1 are left out.
    """
    order = np.argsort(codes, kind="stable")
    starts = np.searchsorted(codes[order], np.arange(codes.max() + 2))
    for groups in spans(len(starts) - 1):
        index = order[starts[groups.start] : starts[groups.stop]]
        counts, sums = np.diff(starts[groups.start : groups.stop + 1]), None
        for span in spans(len(index)):
            rows, local = read_rows(index[span]), codes[index[span]] - groups.start
            sums = np.zeros((len(counts), rows.shape[1])) if sums is None else sums
            entries = np.ones(len(rows), rows.dtype), local - local[0], np.arange(len(rows) + 1)
            sums[local[0] : local[-1] + 1] += sparse.csc_array(entries) @ rows
        yield groups, sums / counts[:, None]
