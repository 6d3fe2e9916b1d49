"""Means and covariances of chosen rows, centred block by block before anything accumulates.

They are in float64, on the host, as not every accelerator has it. RankMe and whitening take roots
of the smallest eigenvalues, of which a float32 covariance would hold only rounding error.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jepa_readability.audit.blocks import BLOCK, resolution, spans


class Moments(NamedTuple):
    """The mean, and the eigenvalues of the covariance (over N, not N − 1), largest first."""

    mean: np.ndarray
    eigenvalues: np.ndarray  # Empty for rows that are equal up to rounding.
    axes: np.ndarray  # (eigenvalues, width), if they were asked for.


def read(matrix: np.ndarray, index: np.ndarray, block: int = BLOCK) -> Iterator[np.ndarray]:
    """Float64 copies of `matrix[index]`, in blocks."""
    for span in spans(len(index), block):
        yield matrix[index[span]].astype(np.float64, copy=False)


def mean_row(matrix: np.ndarray, index: np.ndarray) -> np.ndarray:
    return np.sum([rows.sum(0) for rows in read(matrix, index)], axis=0) / len(index)


def moments(
    matrix: np.ndarray, index: np.ndarray | None = None, *, axes: bool = False, block: int = BLOCK
) -> Moments:
    """The moments of `matrix[index]`, by default of every row."""
    index = np.arange(len(matrix)) if index is None else index
    width, mean = matrix.shape[1], mean_row(matrix, index)
    few = len(index) < width
    if few:  # The Gram matrix is smaller, and has the same eigenvalues.
        centred = matrix[index].astype(np.float64) - mean
        square = centred @ centred.T
    else:
        square = np.zeros((width, width))
        for rows in read(matrix, index, block):
            rows -= mean
            square += rows.T @ rows
    square /= len(index)
    if np.trace(square) <= np.square(resolution(matrix) / 2) * (mean @ mean):
        return Moments(mean, np.zeros(0), np.zeros((0, width)))

    values, vectors = np.linalg.eigh(square) if axes else (np.linalg.eigvalsh(square), None)
    kept = np.flatnonzero(values > 1e-13 * values[-1])[::-1]
    if vectors is None:
        return Moments(mean, values[kept], np.zeros((0, width)))
    basis = vectors.T[kept]
    if few:
        basis = basis @ centred / np.sqrt(len(index) * values[kept, None])
    return Moments(mean, values[kept], basis)


def group_means(
    matrix: np.ndarray, codes: np.ndarray, prepare: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """The float32 mean of `prepare(rows)` for each code from 0. `prepare` should centre them."""
    counts = np.bincount(codes)
    means = np.zeros((len(counts), matrix.shape[1]), np.float32)
    for span in spans(len(matrix)):
        present, local = np.unique(codes[span], return_inverse=True)
        weights = (1 / counts[codes[span]]).astype(np.float32)
        averaging = sparse.csc_array((weights, local, np.arange(len(local) + 1)))
        means[present] += averaging @ prepare(matrix[span])
    return means
