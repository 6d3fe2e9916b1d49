"""Hard pools: the gold item among its nearest neighbours, where knowing the topic isn't enough."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from jepa_readability.audit.blocks import BLOCK, encode
from jepa_readability.audit.retrieval import Ranks, by_category, ranks_from_gaps
from jepa_readability.audit.similarity import Comparison

SIZES = (2, 10, 100, 1000)
_OUTSIDE = -3  # Below any gap between two cosines.


def hard_pools(
    reference: np.ndarray,
    *,
    rows: ArrayLike | None = None,
    category: ArrayLike | None = None,
    instance: ArrayLike | None = None,
    group: ArrayLike | None = None,
    size: int = SIZES[-1],
    seed: int = 0,
    block: int = 4 * BLOCK,
) -> np.ndarray:
    """(rows, size) indices of distractors, hardest first, so that `[:, :K]` is the pool for K.

    They are each row's nearest neighbours by cosine in `reference` (N, any width), of its own
    category and `group` but another instance. Short groups are topped up at random from the
    category, and −1 fills what the category can't.
    """
    count = len(reference)
    asking = np.arange(count) if rows is None else np.asarray(rows)
    owner, groups = encode(instance, np.arange(count)), encode(group, np.zeros(count))
    # Adding a number per query to one per candidate, modulo 1, draws alike for any tiling.
    turn, place = np.random.default_rng(seed).random((2, count), np.float32)
    pools = np.full((len(asking), size), -1)
    for at, pool in by_category(asking, category, count):
        own = asking[at]
        comparison = Comparison(reference[own], reference, own, pool, owner, block=block)
        kept = min(size, len(pool))
        best = np.full((len(at), kept), -np.inf, np.float32)
        index = np.full((len(at), kept), -1)
        for tile in comparison.tiles():
            mine, theirs = own[tile.queries, None], pool[tile.candidates]
            key = comparison.gaps(tile)
            if group is not None:
                draw = turn[mine] + place[theirs]
                key = np.where(groups[mine] == groups[theirs], key, _OUTSIDE - (draw - (draw >= 1)))
            key = np.where(owner[mine] == owner[theirs], -np.inf, key)
            key = np.concatenate([best[tile.queries], key], axis=1)
            top = np.argpartition(key, -kept, axis=1)[:, -kept:]
            earlier = np.take_along_axis(index[tile.queries], np.minimum(top, kept - 1), 1)
            index[tile.queries] = np.where(top < kept, earlier, theirs[np.maximum(top - kept, 0)])
            best[tile.queries] = np.take_along_axis(key, top, 1)
        index[np.isinf(best)] = -1
        pools[at, :kept] = np.take_along_axis(index, np.argsort(-best, axis=1), 1)
    return pools


def ranks_in_pools(
    query: np.ndarray,
    candidate: np.ndarray,
    pools: np.ndarray,
    *,
    rows: ArrayLike | None = None,
    category: ArrayLike | None = None,
    instance: ArrayLike | None = None,
    sizes: Sequence[int] = SIZES,
) -> dict[int, Ranks]:
    """Ranks among the first K distractors of `pools`, for each K. Other arguments as for them."""
    asking = np.arange(len(query)) if rows is None else np.asarray(rows)
    owner = encode(instance, np.arange(len(query)))
    gap = np.zeros(pools.shape, np.float32)
    low, high = np.zeros((2, len(asking)), np.float32)

    def fill(at: np.ndarray, comparison: Comparison) -> None:
        low[at], high[at] = comparison.low, comparison.high
        column = np.where(pools[at] >= 0, np.searchsorted(comparison.pool, pools[at]), -1)
        for tile in comparison.tiles():
            wanted, span = column[tile.queries], tile.candidates
            i, k = np.nonzero((span.start <= wanted) & (wanted < span.stop))
            gap[at[tile.queries][i], k] = comparison.gaps(tile)[i, wanted[i, k] - span.start]

    for at, pool in by_category(asking, category, len(query)):
        own = asking[at]
        comparison = Comparison(query[own], candidate, own, pool, owner, block=4 * BLOCK)
        fill(at, comparison)
        tied = (low[at, None] <= gap[at]) & (gap[at] <= high[at, None]) & (pools[at] >= 0)
        unsure = comparison.coarse & tied.any(1)
        if unsure.any():
            fill(at[unsure], comparison.refined(unsure))
    return {
        k: ranks_from_gaps(gap[:, :k], pools[:, :k] >= 0, low, high, owner[asking]) for k in sizes
    }
