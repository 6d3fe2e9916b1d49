"""Retrieval again in other coordinates, in case the identity is there but drowned or hidden."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jepa_readability.audit.linalg import (
    BLOCK,
    Moments,
    encode,
    is_small,
    lengths,
    mean_row,
    members,
    moments,
    pad,
    product,
    project,
    sample_rows,
    spans,
    widen,
)
from jepa_readability.audit.retrieval import (
    TILE_QUERIES,
    Frame,
    Ranks,
    Similarities,
    by_category,
    in_order,
    pool_ranks,
)

_REMOVED = {"centred": 0, "without_pc1": 1, "without_pc2": 2}
FRAMES = (*_REMOVED, "zca")
_AXES = 3
_MOST_ROWS = 10_000
_HELD_OUT = 0.3
_PENALTY = 1e-3  # Of the mean variance.


class Rescaling(NamedTuple):
    """Centres rows, and scales them by `scales` along orthonormal `axes` and by `rest` across."""

    mean: np.ndarray
    axes: np.ndarray
    scales: np.ndarray
    rest: float

    @property
    def gain(self) -> float:
        across = len(self.mean) - len(self.axes)
        return float(np.sqrt((self.scales @ self.scales + across * self.rest**2) / len(self.mean)))

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        centred = rows.astype(np.float64) - self.mean
        if len(self.axes):
            change = (centred @ self.axes.T * (self.scales - self.rest)) @ self.axes
            centred *= self.rest
            centred += change
        return centred


class Whitening(NamedTuple):
    """A `Rescaling` along most axes, as one matrix."""

    mean: np.ndarray
    matrix: np.ndarray
    gain: float

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        centred = np.subtract(widen(rows), self.mean, out=np.empty(rows.shape, np.float32))
        return project(centred, self.matrix)


def fit_frame(name: str, stats: Moments, *, epsilon: float = 1e-5) -> Rescaling | Whitening:
    """The map that one of `FRAMES` names, from `moments(rows, axes=True)`. Call it on rows."""
    mean, eigenvalues, axes = stats
    if name != "zca":
        removed = axes[: _REMOVED[name]]
        return Rescaling(mean, removed, np.zeros(len(removed)), 1.0)
    rest = epsilon**-0.5 if len(axes) < len(mean) else 0.0
    zca = Rescaling(mean, axes, (eigenvalues + epsilon) ** -0.5, rest)
    if 2 * len(axes) < len(mean):
        return zca
    matrix = (axes.T * (zca.scales - zca.rest)) @ axes + zca.rest * np.eye(len(mean))
    return Whitening(mean, matrix, zca.gain)


def ranks_in_frames(
    query: np.ndarray,
    candidate: np.ndarray,
    *,
    rows: ArrayLike | None = None,
    category: ArrayLike | None = None,
    instance: ArrayLike | None = None,
    pooled: Moments | None = None,
    stored: bool = False,
) -> dict[str, Ranks]:
    """`retrieval.ranks` in each frame, fitted on a category's candidates and used on both sides.

    `pooled` is all candidates' moments with their axes, if known. With `stored`, that key holds the
    ranks in no frame, which then cost no product of their own. Margins in a frame may be NaN.
    """
    asking = np.arange(len(query)) if rows is None else np.asarray(rows)
    owner = encode(instance, np.arange(len(query)))
    parts: dict[str, list] = {name: [] for name in ("stored",) * stored + FRAMES}
    for at, pool in by_category(asking, category, len(query)):
        known = pooled if len(pool) == len(candidate) else None
        stats = known or moments(candidate, pool, axes=True)
        sides = (query[asking[at]], candidate, asking[at], pool, owner)
        *near, zca = (None if name == "stored" else fit_frame(name, stats) for name in parts)
        ranked = [*shared_ranks(*sides, near, stats), pool_ranks(Similarities(*sides, zca), owner)]
        for part, value in zip(parts.values(), ranked, strict=True):
            part.append((at, value))
    return {name: in_order(part) for name, part in parts.items()}


class Split(NamedTuple):
    """As `retrieval.Side`: in frame f, a centred unit row is `scale[f] * rest` and `along[f]`."""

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
    """The ranks of a `Similarities` in each frame, given the pool's moments with their axes.

    Centring and removing the top two components change a row only within the span of those and the
    mean. So each row is split into three coordinates there and a rest, the rests are multiplied
    once, and each frame adds its own three terms. Nothing is subtracted, so no precision is lost.

    A frame may only centre and rescale the top two components. None leaves the rows as they are.
    In a large pool, only the first frame has margins, and the others' are NaN.
    """
    sides = (query, candidate, rows, pool, instance)
    if len(stats.axes) < _AXES or is_small(len(rows), len(pool), query.shape[1]):
        return [pool_ranks(Similarities(*sides, frame), instance) for frame in frames]
    axes = np.linalg.qr(np.vstack([stats.axes[:2], stats.mean]).T)[0].T
    framed = [Similarities(*sides, frame, axes=axes) for frame in frames]
    centres = np.array([axes @ cosines.centre for cosines in framed])[..., None]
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

    bounds = np.array([[cosines.low, cosines.high] for cosines in framed])
    asking = []
    for span in spans(len(rows), TILE_QUERIES):
        own, gold = (split(x, instance[rows[span]]) for x in (query[span], candidate[rows[span]]))
        score = (
            np.einsum("ij,ij->i", own.rest, gold.rest, dtype=np.float64) * own.scale * gold.scale
        )
        score += np.sum(own.along * gold.along.astype(np.float64), 1) - gold.offset
        side = placed(own._replace(offset=score.astype(np.float32)), TILE_QUERIES)
        asking.append((side, jax.device_put(pad(bounds[..., span].T, TILE_QUERIES).T)))

    totals = np.zeros((len(frames), 5, len(asking) * TILE_QUERIES))
    waiting: list = []
    for span in spans(len(pool)):
        side = placed(split(candidate[pool[span]], instance[pool[span]]), BLOCK)
        if waiting:  # The device works while the host prepares one block, no more.
            totals += np.concatenate(jax.device_get(waiting), -1)
        waiting = [shared_counts(own, side, limits) for own, limits in asking]
    totals += np.concatenate(jax.device_get(waiting), -1)
    each = zip(framed, totals[..., : len(rows)], strict=True)
    first, *others = (pool_ranks(cosines, instance, counts) for cosines, counts in each)
    return [first, *(ranked._replace(margin=np.full(len(rows), np.nan)) for ranked in others)]


def _inverse(length: np.ndarray) -> np.ndarray:
    return np.divide(1, length, out=np.zeros_like(length), where=length > 0)


@jax.jit
def shared_counts(query: Split, candidate: Split, bounds: Any) -> jax.Array:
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


def held_out(instance: np.ndarray, seed: int = 0) -> np.ndarray:
    """A mask of the rows of a seeded 30% of the instances, which are numbered from 0."""
    count = instance.max() + 1
    return (np.random.default_rng(seed).permutation(count) < _HELD_OUT * count)[instance]


def mapped_ranks(
    context: np.ndarray,
    candidate: np.ndarray,
    *,
    rows: np.ndarray,
    category: np.ndarray | None = None,
    instance: np.ndarray | None = None,
    seed: int = 0,
) -> Ranks | None:
    """Retrieval through a ridge regression onto the candidates, or None with too few rows.

    Only those `rows` ask whose instances the fit didn't see.
    Both sides lose their category's mean, and one map serves all categories. The means are part of
    the fit: rows that were centred together sum to zero, so the others would give a test row away.
    """
    count = len(candidate)
    owner, codes = encode(instance, np.arange(count)), encode(category, np.zeros(count))
    test = held_out(owner, seed)
    fit = np.flatnonzero(~test)
    asking = rows[test[rows] & np.isin(codes[rows], codes[fit])]
    if len(fit) < 2 or not len(asking):
        return None
    fit = fit[sample_rows(len(fit), _MOST_ROWS, seed)]
    fitted = [pool[~test[pool]] for pool in members(codes, count)]

    def centred(matrix: np.ndarray, index: np.ndarray) -> np.ndarray:
        present, local = np.unique(codes[index], return_inverse=True)
        means = np.array([mean_row(matrix, fitted[code]) for code in present])
        return matrix[index].astype(np.float64) - means[local]

    x, x_test = np.split(centred(context, np.concatenate([fit, asking])), [len(fit)])
    if len(x) < x.shape[1]:  # The solution lies in the span of the rows.
        basis = np.linalg.qr(x.T)[0]
        x, x_test = x @ basis, x_test @ basis
    gram = x.T @ x
    gram += (_PENALTY * gram.diagonal().mean() or 1) * np.eye(len(gram))
    predicted = x_test @ np.linalg.solve(gram, x.T @ centred(candidate, fit))

    parts = []
    for at, pool in by_category(asking, codes, count):
        # The mean goes back in, so that a prediction of rounding noise is seen to be one.
        mean = mean_row(candidate, fitted[codes[pool[0]]])
        frame = Rescaling(mean, np.zeros((0, len(mean))), np.zeros(0), 1.0)
        cosines = Similarities(predicted[at] + mean, candidate, asking[at], pool, owner, frame)
        parts.append((at, pool_ranks(cosines, owner)))
    return in_order(parts)
