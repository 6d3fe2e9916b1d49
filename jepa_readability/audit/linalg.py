"""Products, means and covariances over blocks of rows, so that no measure copies a whole matrix.

Large products run in JAX, on a few fixed shapes. Small ones run in NumPy, where they take less time
than a compilation or a transfer would. Rows are centred before anything accumulates.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from threadpoolctl import ThreadpoolController

BLOCK = 2048
EPSILON = float(np.finfo(np.float32).eps)
_SMALL = 2**28  # Multiplications: a few milliseconds on one core.


def product(a: Any, b: Any) -> Any:
    """a bᵀ, for NumPy or JAX arrays. GPUs and TPUs would otherwise round the factors first."""
    if isinstance(a, np.ndarray):
        return a @ b.T
    return jnp.matmul(a, b.T, precision=jax.lax.Precision.HIGHEST)


device_product = jax.jit(product)


def is_small(*sizes: int) -> bool:
    """Whether a product with these three dimensions is better left to NumPy."""
    return bool(np.prod(sizes, dtype=float) < _SMALL)


def project(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """rows matrixᵀ in float32."""
    rows, matrix = rows.astype(np.float32, copy=False), matrix.astype(np.float32, copy=False)
    if is_small(len(rows), *matrix.shape):
        return product(rows, matrix)
    return np.asarray(device_product(pad(rows, BLOCK), matrix))[: len(rows)]


def pad(rows: np.ndarray, multiple: int, fill: float = 0) -> np.ndarray:
    """`rows`, lengthened to a multiple of `multiple`."""
    missing = -len(rows) % multiple
    if not missing:
        return rows
    return np.concatenate([rows, np.full((missing, *rows.shape[1:]), fill, rows.dtype)])


def spans(count: int, block: int = BLOCK) -> Iterator[slice]:
    return (slice(start, min(start + block, count)) for start in range(0, count, block))


def lengths(rows: np.ndarray) -> np.ndarray:
    """Euclidean lengths in float64, in which no float32 square overflows."""
    return np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))


def widen(rows: np.ndarray) -> np.ndarray:
    """`rows` in float32 or, if they came so, float64."""
    return rows if rows.dtype == np.float64 else rows.astype(np.float32, copy=False)


def unit(rows: np.ndarray) -> np.ndarray:
    """A float32 copy with rows of length 1. Rows of zeros stay so."""
    rows = widen(rows)
    length = lengths(rows).astype(rows.dtype)
    return (rows / np.where(length > 0, length, 1)[:, None]).astype(np.float32, copy=False)


def resolution(*matrices: np.ndarray) -> float:
    """The distance, relative to their length, within which two rows may differ by rounding alone.

    Float64 files mostly hold the output of float32 models, so they are trusted no further.
    """
    stored = [jnp.finfo(m.dtype).eps for m in matrices if jnp.issubdtype(m.dtype, jnp.floating)]
    return max([8 * EPSILON, *map(float, stored)])


def encode(names: ArrayLike | None, default: np.ndarray) -> np.ndarray:
    """Integers from 0 in the sorted order of `names`, or `default` if there are none."""
    if names is None:
        return default.astype(np.int32)
    return np.unique(np.asarray(names), return_inverse=True)[1].astype(np.int32)


def members(category: ArrayLike | None, count: int) -> list[np.ndarray]:
    """The rows of each category, in the sorted order of the names. None is one category."""
    codes = encode(category, np.zeros(count))
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])


def sample_rows(count: int, most: int = 4000, seed: int = 0) -> np.ndarray:
    """A sorted, seeded sample of at most `most` of `count` rows."""
    return np.sort(np.random.default_rng(seed).choice(count, min(count, most), replace=False))


_thread_pools = functools.cache(ThreadpoolController)


def fitting_threads(rows: int, width: int) -> contextlib.AbstractContextManager:
    """One BLAS thread for small pools. On busy cores, more would mostly wait for each other."""
    return _thread_pools().limit(
        limits=1 if rows * width * min(rows, width) < 2**32 else None, user_api="blas"
    )


def half_the_threads() -> contextlib.AbstractContextManager:
    """For BLAS beside other work, from which its idle threads would take the cores by spinning."""
    blas = _thread_pools().select(user_api="blas")
    most = min((pool["num_threads"] for pool in blas.info()), default=1)
    return blas.limit(limits=max(most // 2, 1))


class Moments(NamedTuple):
    """The mean, and the eigenvalues of the covariance (over N, not N − 1), largest first."""

    mean: np.ndarray
    eigenvalues: np.ndarray  # Empty for rows that are equal up to rounding.
    axes: np.ndarray  # (eigenvalues, width), if they were asked for.


class Covariance(NamedTuple):
    """What one pass over the rows gives, and every spectrum starts from.

    It is in float64, on the host, as not every accelerator has that. RankMe and whitening take
    roots of the smallest eigenvalues, of which float32 would hold only rounding error.
    """

    rows: int
    mean: np.ndarray
    square: np.ndarray  # The covariance, over N, or the Gram matrix of `centred`, over N.
    centred: np.ndarray | None  # Only rows that are fewer than their width are kept.
    distance: float  # The rows' mean distance from their mean.
    rounding: float  # The most variance that rounding gives a value, as a share of its square.
    categories: int = 1  # How many means were taken out.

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


def _blocks(
    matrix: np.ndarray, index: np.ndarray | None, block: int = BLOCK
) -> Iterator[np.ndarray]:
    """`matrix[index]` in blocks, which may be views. None is every row."""
    for span in spans(len(matrix if index is None else index), block):
        yield widen(matrix[span if index is None else index[span]])


def mean_row(matrix: np.ndarray, index: np.ndarray | None = None) -> np.ndarray:
    sums = [rows.sum(0, dtype=np.float64) for rows in _blocks(matrix, index)]
    return np.sum(sums, axis=0) / len(matrix if index is None else index)


def covariance(
    matrix: np.ndarray, index: np.ndarray | None = None, *, block: int = BLOCK
) -> Covariance:
    """Of `matrix[index]`, by default of every row."""
    count, width = len(matrix if index is None else index), matrix.shape[1]
    mean, centred = mean_row(matrix, index), None
    if count < width:  # The Gram matrix is smaller, and has the same eigenvalues.
        centred = next(_blocks(matrix, index, count)) - mean
        square, distance = centred @ centred.T, lengths(centred).sum()
    else:
        square, distance = np.zeros((width, width)), 0.0
        for rows in _blocks(matrix, index, block):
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
