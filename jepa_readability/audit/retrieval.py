"""Where each query's own candidate ranks: 1 + #greater + ½ #other ties.

These functions trust their arguments. `audit` is the entry that checks a user's arrays.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from jepa_readability.audit.blocks import BLOCK, EPSILON, encode, members, pad
from jepa_readability.audit.similarity import Comparison, Side, gaps


class Ranks(NamedTuple):
    """One entry per query. `summaries` turns them into bits, MRR and intervals."""

    rank: np.ndarray
    pool: np.ndarray  # The gold item and its distractors.
    margin: np.ndarray  # Gold's lead over the mean distractor, in their standard deviations.
    instance: np.ndarray  # What a bootstrap resamples.

    def take(self, chosen: ArrayLike) -> "Ranks":
        """The queries at these positions, or under this mask."""
        return Ranks(*(part[np.asarray(chosen)] for part in self))


def concatenate(parts: Iterable[Ranks]) -> Ranks:
    """Joins the ranks of several blocks of queries, or of several categories."""
    return Ranks(*map(np.concatenate, zip(*parts, strict=True)))


def ranks(
    query: np.ndarray,
    candidate: np.ndarray,
    *,
    rows: ArrayLike | None = None,
    category: ArrayLike | None = None,
    instance: ArrayLike | None = None,
    block: int = BLOCK,
) -> Ranks:
    """Ranks by cosine. Similarities that differ by rounding alone tie.

    Args:
        query: (N, width). Row i should retrieve row i of `candidate`.
        candidate: (N, width). All of it is the pool, whichever rows ask.
        rows: the indices of the rows that ask, in the order of the result; by default all.
        category: (N,) names. A query competes only within its own category.
        instance: (N,) names. Other rows of a query's own instance are no distractors.
        block: the candidates per tile, which doesn't affect the result.
    """
    asking = np.arange(len(query)) if rows is None else np.asarray(rows)
    owner = encode(instance, np.arange(len(candidate)))
    parts = []
    for at, pool in by_category(asking, category, len(candidate)):
        own = asking[at]
        comparison = Comparison(query[own], candidate, own, pool, owner, block=block)
        parts.append((at, pool_ranks(comparison, owner)))
    return in_order(parts)


def by_category(
    rows: np.ndarray, category: ArrayLike | None, count: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each category that `rows` touch: the positions in `rows` that do, and all of its rows."""
    codes = encode(category, np.zeros(count))
    pools = members(codes, count)
    for at in members(codes[rows], len(rows)):
        yield at, pools[codes[rows[at[0]]]]


def in_order(parts: list[tuple[np.ndarray, Ranks]]) -> Ranks:
    """Undoes `by_category`, given each category's positions and ranks."""
    positions, ranked = zip(*parts, strict=True)
    return concatenate(ranked).take(np.argsort(np.concatenate(positions)))


def pool_ranks(
    comparison: Comparison, instance: np.ndarray, totals: np.ndarray | None = None
) -> Ranks:
    """The ranks of one comparison, whose (5, queries) `count_gaps` may be known as `totals`."""
    totals, low = _totals(comparison) if totals is None else totals, comparison.low.copy()
    unsure = comparison.coarse & (totals[2] > totals[1])
    if unsure.any():
        refined = comparison.refined(unsure)
        totals[:, unsure], low[unsure] = _totals(refined), refined.low
    return _from_counts(totals, low, instance[comparison.rows])


def _totals(comparison: Comparison) -> np.ndarray:
    count = _tile_counts if comparison.on_host else device_counts
    totals = np.zeros((5, len(comparison.rows)))
    waiting: list[tuple[slice, Any]] = []

    def collect() -> None:
        for span, counts in waiting:
            totals[:, span] += np.array(counts)[:, : span.stop - span.start]
        waiting.clear()

    for tile in comparison.tiles():
        if tile.queries.start == 0:  # The device works while the host prepares one block, no more.
            collect()
        size = len(tile.query.rows)
        low, high = (pad(bound[tile.queries], size) for bound in (comparison.low, comparison.high))
        waiting.append((tile.queries, count(tile.query, tile.candidate, low, high)))
    collect()
    return totals


def count_gaps(gap: Any, distractor: Any, low: Any, high: Any) -> tuple:
    """Per query: the distractors, those above and not below gold, and two moments of their gaps."""
    above, level = distractor & (gap > high[:, None]), distractor & (gap >= low[:, None])
    gap = gap * distractor
    # Counted as floats, which XLA sums faster.
    return tuple(x.sum(1, dtype=gap.dtype) for x in (distractor, above, level, gap, gap * gap))


def _tile_counts(query: Side, candidate: Side, low: Any, high: Any) -> tuple:
    distractor = (query.instance[:, None] != candidate.instance) & (candidate.instance >= 0)
    return count_gaps(gaps(query, candidate), distractor, low, high)


device_counts = jax.jit(_tile_counts)


def _from_counts(totals: np.ndarray, low: np.ndarray, instance: np.ndarray) -> Ranks:
    others, above, level, first, second = totals
    mean = first / np.maximum(others, 1)
    variance = second / np.maximum(others, 1) - mean**2
    # Distractors that are all alike leave no spread to measure the lead in.
    varied = variance > np.square(low, dtype=np.float64) + 8 * EPSILON * mean**2
    margin = np.where(varied, -mean / np.sqrt(np.where(varied, variance, 1)), 0)
    return Ranks(1 + (above + level) / 2, 1 + others.astype(np.int64), margin, instance)


def ranks_from_gaps(
    gap: np.ndarray, distractor: np.ndarray, low: np.ndarray, high: np.ndarray, instance: np.ndarray
) -> Ranks:
    """Ranks from (queries, candidates) leads over the gold item, and the bounds of a tie."""
    return _from_counts(np.array(count_gaps(gap, distractor, low, high), float), low, instance)


def ranks_from_scores(
    scores: ArrayLike,
    gold: ArrayLike,
    *,
    instance: ArrayLike | None = None,
    pools: np.ndarray | None = None,
) -> Ranks:
    """Ranks from any scorer, such as BM25, for one block of queries; `concatenate` joins blocks.

    Args:
        scores: (queries, N), finite, and higher for a better match.
        gold: (queries,), the column of each query's own item.
        instance: (N,) names, as in `ranks`.
        pools: (queries, K) columns that alone are distractors, from `pools.hard_pools`.
    """
    values, gold = np.asarray(scores, np.float64), np.asarray(gold)
    owner = encode(instance, np.arange(values.shape[1]))
    own = np.take_along_axis(values, gold[:, None], 1)
    distractor = owner != owner[gold, None]
    if pools is not None:
        values = np.take_along_axis(values, pools, 1)
        distractor = np.take_along_axis(distractor, pools, 1) & (pools >= 0)
    slack = 8 * EPSILON * np.abs(own[:, 0])
    return ranks_from_gaps(values - own, distractor, -slack, slack, owner[gold])
