"""Arithmetic on blocks of rows, so that no measure copies a whole matrix.

Large products run in JAX, on a few fixed shapes. Small ones run in NumPy, where they take less time
than a compilation or a transfer would. Callers centre their rows first.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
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
