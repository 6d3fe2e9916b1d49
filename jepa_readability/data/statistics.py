"""The split, the bootstrap and the nearest neighbours that the probes and the audit share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

ALPHA = 0.05
_OUR_STREAM = 0x4A455041
_DISTANCES_AT_ONCE = 2**24
_TEMPERATURE = 0.07  # Of DINO's kNN (Caron et al., 2021), which published figures use.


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


def generator(*seeds: int) -> np.random.Generator:
    """A stream of our own. With `default_rng(0)`, a user's data could follow our very draws."""
    return np.random.default_rng([*seeds, _OUR_STREAM])


def bootstrap(
    statistic: Callable[[np.ndarray], ArrayLike], count: int, resamples: int = 400, seed: int = 0
) -> np.ndarray:
    """The percentile interval (2, ...) of a `statistic` of indices drawn from `count` items."""
    rng = np.random.default_rng(seed)
    draws = [statistic(rng.integers(count, size=count)) for _ in range(resamples)]
    return np.nanquantile(np.array(draws), [ALPHA / 2, 1 - ALPHA / 2], axis=0)


def holm(p: np.ndarray) -> np.ndarray:
    """p-values, corrected for their number by Holm's method."""
    order = np.argsort(p)
    corrected = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return np.minimum(corrected, 1)[np.argsort(order)]


def nearest_neighbours(
    features: np.ndarray, train: Any, test: Any, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each `test` row, its nearest by cosine among the `train` rows, and their weights.

    The weights are exp(cosine / 0.07), scaled to sum to 1.
    """
    lengths = np.sqrt(np.einsum("ij,ij->i", features, features, dtype=np.float64))
    x = features / np.where(lengths > 0, lengths, 1).astype(features.dtype)[:, None]
    # Distance orders unit vectors as their cosine does, and it survives centring, which keeps a
    # large shared mean from rounding the differences away.
    x -= x[train].mean(0)
    known, queries = x[train], x[test]
    # A row of zeros has the cosine 0 with any other, which is a squared distance of 2.
    squares = np.einsum("ij,ij->i", known, known, dtype=np.float64) + (lengths[train] == 0)
    known, offset = jnp.asarray(known), jnp.asarray(squares / 2, jnp.float32)
    blocks = np.array_split(queries, -(-len(queries) * len(known) // _DISTANCES_AT_ONCE))
    weights, near = zip(*(_nearest(known, offset, block, count) for block in blocks), strict=True)
    return np.concatenate(near), np.concatenate(weights)


@functools.partial(jax.jit, static_argnums=3)
def _nearest(known: jax.Array, offset: jax.Array, queries: jax.Array, count: int) -> tuple:
    products = jnp.matmul(queries, known.T, precision="highest")
    cosines, near = jax.lax.top_k(products - offset, count)
    return jax.nn.softmax(cosines / _TEMPERATURE), near  # Less a constant, which softmax ignores.


def vote(near: np.ndarray, weights: np.ndarray, classes: np.ndarray, count: int) -> np.ndarray:
    """Each of `count` classes' share of each row's vote, given the train rows' `classes`."""
    shares = np.zeros((len(near), count))
    np.add.at(shares, (np.arange(len(near))[:, None], classes[near]), weights)
    return shares


def class_weights(classes: np.ndarray) -> np.ndarray:
    """Weights of mean 1 for rows, under which every class that is present counts alike."""
    weights = 1 / np.bincount(classes)[classes]
    return weights / weights.mean()
