"""The split, the bootstrap and the nearest neighbours that the probes and the audit share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

ALPHA = 0.05
_MOST_HELD_OUT = 2000
_DISTANCES_AT_ONCE = 2**24


class Score(NamedTuple):
    """A value and its 95% interval, or None where they are undefined."""

    score: float | None
    low: float | None = None
    high: float | None = None


class Splits(NamedTuple):
    """Rows, as slices or as indices. A probe fits on `train` and is tuned on `validation`."""

    train: Any
    validation: Any
    test: Any

    @classmethod
    def in_order(cls, rows: int, held: int) -> Self:
        """The last rows validate and test, `held` of them each."""
        train = rows - 2 * held
        return cls(slice(0, train), slice(train, train + held), slice(train + held, rows))

    @classmethod
    def shuffled(cls, rows: int, most: int | None = None) -> Self:
        """Of `most` random rows, since files are often sorted. Up to a sixth test."""
        order = np.random.default_rng(0).permutation(rows).astype(np.int32)[:most]
        held = min(len(order) // 6, _MOST_HELD_OUT)
        return cls(order[2 * held :], order[held : 2 * held], order[:held])


def bootstrap(
    statistic: Callable[[np.ndarray], ArrayLike], count: int, resamples: int = 400, seed: int = 0
) -> np.ndarray:
    """The percentile interval (2, ...) of a `statistic` of indices drawn from `count` items."""
    rng = np.random.default_rng(seed)
    draws = [statistic(rng.integers(count, size=count)) for _ in range(resamples)]
    return np.nanquantile(np.array(draws), [ALPHA / 2, 1 - ALPHA / 2], axis=0)


def nearest_neighbours(features: np.ndarray, train: Any, test: Any, count: int) -> np.ndarray:
    """For each `test` row, the positions among the `train` rows of its nearest by cosine."""
    lengths = np.sqrt(np.einsum("ij,ij->i", features, features, dtype=np.float64))
    x = features / np.where(lengths > 0, lengths, 1).astype(features.dtype)[:, None]
    # Distance orders unit vectors as their cosine does, and it survives centring, which keeps a
    # large shared mean from rounding the differences away.
    x -= x[train].mean(0)
    known, queries = jnp.asarray(x[train]), x[test]
    # A row of zeros has the cosine 0 with any other, which is a squared distance of 2.
    zero = jnp.asarray(lengths[train] == 0)
    blocks = np.array_split(queries, -(-len(queries) * len(known) // _DISTANCES_AT_ONCE))
    return np.concatenate([_nearest(known, zero, block, count) for block in blocks])


@functools.partial(jax.jit, static_argnums=3)
def _nearest(known: jax.Array, extra: jax.Array, queries: jax.Array, count: int) -> jax.Array:
    products = jnp.matmul(queries, known.T, precision="highest")
    return jax.lax.top_k(2 * products - jnp.square(known).sum(1) - extra, count)[1]


def majority(votes: np.ndarray) -> np.ndarray:
    """The commonest class in each row."""
    return np.array([np.bincount(row).argmax() for row in votes])


def outvoted(name: str, class_rows: float, neighbours: int) -> list[str]:
    """A warning, if the median class has too few training rows to win a vote."""
    warning = (
        f"The median class of {name} has {class_rows:g} training rows, so other classes can "
        f"outvote it among {neighbours} neighbours. kNN may be low though the classes lie apart."
    )
    return [warning] if class_rows < neighbours / 2 else []
