"""Retrieval again in other coordinates, in case a few loud directions drown the identity."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jepa_readability.audit.blocks import encode, project, widen
from jepa_readability.audit.moments import Moments, moments
from jepa_readability.audit.retrieval import Ranks, by_category, in_order, pool_ranks
from jepa_readability.audit.shared_product import shared_ranks
from jepa_readability.audit.similarity import Comparison

_REMOVED = {"centred": 0, "without_pc1": 1, "without_pc2": 2}
FRAMES = (*_REMOVED, "zca")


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
        ranked = [*shared_ranks(*sides, near, stats), pool_ranks(Comparison(*sides, zca), owner)]
        for part, value in zip(parts.values(), ranked, strict=True):
            part.append((at, value))
    return {name: in_order(part) for name, part in parts.items()}
