"""Retrieval in several frames for the price of one matrix product.

Centring and removing the top two components change a row only within the span of those components
and the mean. So each row is split into three coordinates there and a rest, the rests are multiplied
once, and each frame adds its own three terms. Nothing is subtracted, so no precision is lost.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jepa_readability.audit.blocks import BLOCK, is_small, lengths, pad, product, spans, widen
from jepa_readability.audit.moments import Moments
from jepa_readability.audit.retrieval import Ranks, pool_ranks
from jepa_readability.audit.similarity import QUERIES, Comparison, Frame

_AXES = 3


class Split(NamedTuple):
    """As `similarity.Side`: in frame f, a centred unit row is `scale[f] * rest` and `along[f]`."""

    rest: Any  # (rows, width), of length 1.
    scale: Any  # (frames, rows)
    along: Any  # (frames, 3, rows)
    offset: Any  # (frames, rows)
    instance: Any


def shared_ranks(
    query: np.ndarray,
    candidate: np.ndarray,
    rows: np.ndarray,
    pool: np.ndarray,
    instance: np.ndarray,
    frames: Sequence[Frame | None],
    stats: Moments,
) -> list[Ranks]:
    """The ranks of a `Comparison` in each frame, given the pool's moments with their axes.

    A frame may only centre and rescale the top two components. None leaves the rows as they are.
    In a large pool, only the first frame has margins, and the others' are NaN.
    """
    sides = (query, candidate, rows, pool, instance)
    if len(stats.axes) < _AXES or is_small(len(rows), len(pool), query.shape[1]):
        return [pool_ranks(Comparison(*sides, frame), instance) for frame in frames]
    axes = np.linalg.qr(np.vstack([stats.axes[:2], stats.mean]).T)[0].T
    comparisons = [Comparison(*sides, frame, axes=axes) for frame in frames]
    centres = np.array([axes @ comparison.centre for comparison in comparisons])[..., None]
    # Within the span, a frame subtracts its origin and applies a 3 × 3 matrix.
    origins = np.array([axes @ stats.mean * bool(frame) for frame in frames])[..., None]
    maps = np.array([axes @ (frame(stats.mean + axes) if frame else axes).T for frame in frames])

    def split(stored: np.ndarray, owner: np.ndarray) -> Split:
        rest = widen(stored).astype(np.float64)
        inside = rest @ axes.T
        rest -= inside @ axes
        outside, along = lengths(rest), maps @ (inside.T - origins)
        length = np.hypot(outside, np.linalg.norm(along, axis=1))
        inverse = _inverse(length)
        scale, along = outside * inverse, along * inverse[:, None] - centres
        offset = (scale**2 + np.sum(along**2, 1) + (length == 0)) / 2
        rest *= _inverse(outside)[:, None]
        parts = (part.astype(np.float32) for part in (rest, scale, along, offset))
        return Split._make([*parts, owner])

    def placed(side: Split, size: int) -> Split:
        by_frame = (pad(part.T, size).T for part in side[1:4])
        padded = [pad(side.rest, size), *by_frame, pad(side.instance, size, -1)]
        return jax.device_put(Split._make(padded))

    bounds = np.array([[comparison.low, comparison.high] for comparison in comparisons])
    asking = []
    for span in spans(len(rows), QUERIES):
        own, gold = (split(x, instance[rows[span]]) for x in (query[span], candidate[rows[span]]))
        score = (
            np.einsum("ij,ij->i", own.rest, gold.rest, dtype=np.float64) * own.scale * gold.scale
        )
        score += np.sum(own.along * gold.along.astype(np.float64), 1) - gold.offset
        side = placed(own._replace(offset=score.astype(np.float32)), QUERIES)
        asking.append((side, jax.device_put(pad(bounds[..., span].T, QUERIES).T)))

    totals = np.zeros((len(frames), 5, len(asking) * QUERIES))
    waiting: list = []
    for span in spans(len(pool)):
        side = placed(split(candidate[pool[span]], instance[pool[span]]), BLOCK)
        if waiting:  # The device works while the host prepares one block, no more.
            totals += np.concatenate(jax.device_get(waiting), -1)
        waiting = [device_counts(own, side, limits) for own, limits in asking]
    totals += np.concatenate(jax.device_get(waiting), -1)
    each = zip(comparisons, totals[..., : len(rows)], strict=True)
    first, *others = (pool_ranks(comparison, instance, counts) for comparison, counts in each)
    return [first, *(ranked._replace(margin=np.full(len(rows), np.nan)) for ranked in others)]


def _inverse(length: np.ndarray) -> np.ndarray:
    return np.divide(1, length, out=np.zeros_like(length), where=length > 0)


@jax.jit
def device_counts(query: Split, candidate: Split, bounds: Any) -> jax.Array:
    """`retrieval.count_gaps` of one tile in each frame, given (frames, 2, queries) tie bounds."""
    rests = product(query.rest, candidate.rest)
    distractor = (query.instance[:, None] != candidate.instance) & (candidate.instance >= 0)
    others, counts = distractor.sum(1), []
    for f, (low, high) in enumerate(bounds):
        gap = rests * candidate.scale[f] * query.scale[f, :, None]
        for mine, theirs in zip(query.along[f], candidate.along[f], strict=True):
            gap += mine[:, None] * theirs
        gap = gap - candidate.offset[f] - query.offset[f, :, None]
        # Each sum is a pass over the tile, so two counts share one, in the halves of an integer.
        code = jnp.where(gap > high[:, None], 2**16 + 1, gap >= low[:, None])
        above, level = jnp.divmod(jnp.where(distractor, code, 0).sum(1), 2**16)
        kept = jnp.where(distractor, gap, 0)
        sums = (kept.sum(1), (kept * kept).sum(1)) if f == 0 else jnp.zeros((2, len(gap)))
        counts.append([others, above, level, *sums])
    return jnp.array(counts, jnp.float32)
