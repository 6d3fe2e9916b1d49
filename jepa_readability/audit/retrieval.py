"""Where each query's own candidate ranks: 1 + #greater + ½ #other ties.

These functions trust their arguments. `audit` is the entry that checks a user's arrays.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from numpy.typing import ArrayLike

from jepa_readability.audit.linalg import (
    BLOCK,
    EPSILON,
    encode,
    is_small,
    lengths,
    members,
    pad,
    product,
    resolution,
    spans,
    unit,
    widen,
)

TILE_QUERIES = 512
_CENTRE_ROWS = 256
POOL_SIZES = (2, 10, 100, 1000)
_OUTSIDE = -3  # Below any gap between two cosines.


class Frame(Protocol):
    """A map that is applied to queries and candidates before they are compared."""

    @property
    def gain(self) -> float:
        """The factor by which it lengthens rounding noise."""

    def __call__(self, rows: np.ndarray) -> np.ndarray: ...


class Side(NamedTuple):
    """Centred unit rows. Padding has instance −1."""

    rows: Any
    offset: Any  # Is subtracted from each of the row's products.
    instance: Any


class Tile(NamedTuple):
    queries: slice  # Of `Similarities.rows`.
    candidates: slice  # Of `Similarities.pool`.
    query: Side
    candidate: Side


def gaps(query: Side, candidate: Side) -> Any:
    """By how much each candidate's cosine exceeds the gold item's: (queries, candidates)."""
    return product(query.rows, candidate.rows) - candidate.offset - query.offset[:, None]


device_gaps = jax.jit(gaps)


class Similarities:
    """Cosines of queries with `candidate[pool]`, where `candidate[rows]` are their gold items.

    For unit vectors and any point m, q·c = (q − m)·(c − m) − ½|c − m|² + a term in q alone. With m
    at the pool's centre, float32 keeps the differences that a large shared mean would round away.

    A candidate ties with the gold item if its gap lies between `low` and `high`, per query. For the
    `coarse` queries, float32 arithmetic makes that band wide: they lie far nearer to their gold
    item than to the centre, as in a pool of several tight clusters. `refined` narrows it.
    With orthonormal `axes`, the centre is the nearest point in their span.
    """

    def __init__(
        self,
        query: np.ndarray,
        candidate: np.ndarray,
        rows: np.ndarray,
        pool: np.ndarray,
        instance: np.ndarray,
        frame: Frame | None = None,
        block: int = BLOCK,
        dtype: type = np.float32,
        axes: np.ndarray | None = None,
    ) -> None:
        self.rows, self.pool = rows, pool
        self._stored, self._candidate, self._instance = query, candidate, instance
        self._frame, self._block, self._dtype = frame, block, dtype
        width = query.shape[1]
        self.on_host = dtype is np.float64 or is_small(len(rows), len(pool), width)
        self.centre = self._unit(pool[:: 1 + len(pool) // _CENTRE_ROWS]).mean(0)
        if axes is not None:
            self.centre = (axes @ self.centre @ axes).astype(dtype)

        stored = widen(query)
        framed = frame(stored) if frame else stored
        q, gold = unit(framed) - self.centre, self._side(rows)
        score = np.einsum("ij,ij->i", q, gold.rows, dtype=np.float64) - gold.offset
        self._query = Side(q, score.astype(dtype), instance[rows])

        # Centring or whitening magnifies the rounding of the stored rows, and a query that is
        # left with nothing else ties with everything.
        blur = (frame.gain if frame else 1) * lengths(stored)
        length = lengths(framed)
        blur = np.divide(blur, length, out=np.full(len(rows), 1 / EPSILON), where=length > 0)
        reach, distance = lengths(gold.rows), lengths(q - gold.rows)
        arithmetic = (4 + np.sqrt(width)) * np.finfo(dtype).eps * reach * (lengths(q) + reach / 2)
        slack = arithmetic + 4 * EPSILON * blur * distance / np.sqrt(width)
        # All candidates that the query equals, up to rounding, are equally near to it.
        equal = np.square(blur * resolution(query, candidate))
        inside = (equal - np.square(distance)) / 2
        self.low = -(np.maximum(inside, 0) + slack).astype(np.float32)
        self.high = np.where(inside + slack >= 0, np.inf, slack).astype(np.float32)
        self.coarse = arithmetic > 1e-4 * np.square(distance) + equal

    def refined(self, chosen: np.ndarray) -> "Similarities":
        """The same comparison for some of the queries, in float64."""
        sides = (self._stored[chosen], self._candidate, self.rows[chosen], self.pool)
        return Similarities(*sides, self._instance, self._frame, self._block, np.float64)

    def _unit(self, index: np.ndarray) -> np.ndarray:
        rows = self._candidate[index]
        return unit(self._frame(rows) if self._frame else rows).astype(self._dtype, copy=False)

    def _side(self, index: np.ndarray) -> Side:
        rows = self._unit(index)
        empty = ~rows.any(1)  # These have cosine 0 with everything.
        rows -= self.centre
        offset = (np.einsum("ij,ij->i", rows, rows) + empty) / 2
        return Side(rows, offset, self._instance[index])

    def _placed(self, side: Side, size: int) -> Side:
        if self.on_host:
            return side
        padded = Side(pad(side.rows, size), pad(side.offset, size), pad(side.instance, size, -1))
        return jax.device_put(padded)

    def tiles(self) -> Iterator[Tile]:
        """Covers every pair once. On a device, all tiles are padded to one shape."""
        queries = [
            (span, self._placed(Side(*(part[span] for part in self._query)), TILE_QUERIES))
            for span in spans(len(self.rows), TILE_QUERIES)
        ]
        for candidates in spans(len(self.pool), self._block):
            side = self._placed(self._side(self.pool[candidates]), self._block)
            for span, query in queries:
                yield Tile(span, candidates, query, side)

    def gaps(self, tile: Tile) -> np.ndarray:
        """The tile's gaps on the host, without padding."""
        padded = np.asarray((gaps if self.on_host else device_gaps)(tile.query, tile.candidate))
        return padded[: len(self.rows[tile.queries]), : len(self.pool[tile.candidates])]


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
    on_host: bool = False,
) -> Ranks:
    """Ranks by cosine. Similarities that differ by rounding alone tie.

    Args:
        query: (N, width). Row i should retrieve row i of `candidate`.
        candidate: (N, width). All of it is the pool, whichever rows ask.
        rows: the indices of the rows that ask, in the order of the result; by default all.
        category: (N,) names. A query competes only within its own category.
        instance: (N,) names. Other rows of a query's own instance are no distractors.
        block: the candidates per tile, which doesn't affect the result.
        on_host: keeps even large pools from JAX, whose start would claim an accelerator.
    """
    asking = np.arange(len(query)) if rows is None else np.asarray(rows)
    owner = encode(instance, np.arange(len(candidate)))
    parts = []
    for at, pool in by_category(asking, category, len(candidate)):
        own = asking[at]
        cosines = Similarities(query[own], candidate, own, pool, owner, block=block)
        cosines.on_host |= on_host
        parts.append((at, pool_ranks(cosines, owner)))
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
    cosines: Similarities, instance: np.ndarray, totals: np.ndarray | None = None
) -> Ranks:
    """The ranks in one pool, whose (5, queries) `count_gaps` may be known as `totals`."""
    totals, low = _totals(cosines) if totals is None else totals, cosines.low.copy()
    unsure = cosines.coarse & (totals[2] > totals[1])
    if unsure.any():
        refined = cosines.refined(unsure)
        totals[:, unsure], low[unsure] = _totals(refined), refined.low
    return _from_counts(totals, low, instance[cosines.rows])


def _totals(cosines: Similarities) -> np.ndarray:
    count = _tile_counts if cosines.on_host else device_counts
    totals = np.zeros((5, len(cosines.rows)))
    waiting: list[tuple[slice, Any]] = []

    def collect() -> None:
        for span, counts in waiting:
            totals[:, span] += np.array(counts)[:, : span.stop - span.start]
        waiting.clear()

    for tile in cosines.tiles():
        if tile.queries.start == 0:  # The device works while the host prepares one block, no more.
            collect()
        size = len(tile.query.rows)
        low, high = (pad(bound[tile.queries], size) for bound in (cosines.low, cosines.high))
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
        pools: (queries, K) columns that alone are distractors, from `hard_pools`.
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


def hard_pools(
    reference: np.ndarray,
    *,
    rows: ArrayLike | None = None,
    category: ArrayLike | None = None,
    instance: ArrayLike | None = None,
    group: ArrayLike | None = None,
    size: int = POOL_SIZES[-1],
    seed: int = 0,
    block: int = 4 * BLOCK,
) -> np.ndarray:
    """(rows, size) indices of distractors, hardest first, so that `[:, :K]` is the pool for K.

    In such pools, knowing the topic isn't enough. They are each row's nearest neighbours by cosine
    in `reference` (N, any width), of its own category and `group` but another instance. Short
    groups are topped up at random from the category, and −1 fills the rest.
    """
    count = len(reference)
    asking = np.arange(count) if rows is None else np.asarray(rows)
    owner, groups = encode(instance, np.arange(count)), encode(group, np.zeros(count))
    # Adding a number per query to one per candidate, modulo 1, draws alike for any tiling.
    turn, place = np.random.default_rng(seed).random((2, count), np.float32)
    pools = np.full((len(asking), size), -1)
    for at, pool in by_category(asking, category, count):
        own = asking[at]
        cosines = Similarities(reference[own], reference, own, pool, owner, block=block)
        kept = min(size, len(pool))
        best = np.full((len(at), kept), -np.inf, np.float32)
        index = np.full((len(at), kept), -1)
        for tile in cosines.tiles():
            mine, theirs = own[tile.queries, None], pool[tile.candidates]
            key = cosines.gaps(tile)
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
    sizes: Sequence[int] = POOL_SIZES,
) -> dict[int, Ranks]:
    """Ranks among the first K distractors of `pools`, for each K. Other arguments as for them."""
    asking = np.arange(len(query)) if rows is None else np.asarray(rows)
    owner = encode(instance, np.arange(len(query)))
    gap = np.zeros(pools.shape, np.float32)
    low, high = np.zeros((2, len(asking)), np.float32)

    def fill(at: np.ndarray, cosines: Similarities) -> None:
        low[at], high[at] = cosines.low, cosines.high
        column = np.where(pools[at] >= 0, np.searchsorted(cosines.pool, pools[at]), -1)
        for tile in cosines.tiles():
            wanted, span = column[tile.queries], tile.candidates
            i, k = np.nonzero((span.start <= wanted) & (wanted < span.stop))
            gap[at[tile.queries][i], k] = cosines.gaps(tile)[i, wanted[i, k] - span.start]

    for at, pool in by_category(asking, category, len(query)):
        own = asking[at]
        cosines = Similarities(query[own], candidate, own, pool, owner, block=4 * BLOCK)
        fill(at, cosines)
        tied = (low[at, None] <= gap[at]) & (gap[at] <= high[at, None]) & (pools[at] >= 0)
        unsure = cosines.coarse & tied.any(1)
        if unsure.any():
            fill(at[unsure], cosines.refined(unsure))
    return {
        k: ranks_from_gaps(gap[:, :k], pools[:, :k] >= 0, low, high, owner[asking]) for k in sizes
    }
