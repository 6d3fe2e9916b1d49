"""How many directions the rows use, and what they spend their variance on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, special

from jepa_readability.audit.linalg import (
    Covariance,
    Moments,
    covariance,
    encode,
    group_means,
    members,
    moments,
    resolution,
    sample_rows,
    unit,
    widen,
)

TOP = 256  # The eigenvalues that a result keeps.
_FITTED = np.arange(11, 101)  # The ranks on which α-ReQ is fitted.
_FEWEST_FITTED = 10
_LIDAR_RIDGE = 1e-4
_CENTRE_ROWS = 256
_FEWEST_WITHIN = 8  # Rows for each category.
_FAINTEST = 1e-7  # Of an eigenvalue, over the largest.


def effective_rank(spectrum: np.ndarray) -> float:
    """exp of the entropy of a normalised spectrum, and 0 if nothing varies."""
    spectrum = spectrum[spectrum > 0]
    return float(np.exp(special.entr(spectrum / spectrum.sum()).sum())) if len(spectrum) else 0.0


def rank_within(
    matrix: np.ndarray, category: ArrayLike | None = None, *, most: int | None = None
) -> float:
    """The effective rank of each category's covariance, averaged over those with several rows.

    With `most`, a seeded sample of that many categories stands for all.
    """
    pools = [pool for pool in members(category, len(matrix)) if len(pool) > 1]
    chosen = np.random.default_rng(0).permutation(len(pools))[:most]
    ranks = [effective_rank(moments(matrix, pools[i]).eigenvalues) for i in chosen]
    return float(np.mean(ranks)) if ranks else 0.0


def rankme(stats: Moments) -> float:
    """The effective rank of the uncentred singular values, from moments with their axes."""
    factor = np.vstack([np.sqrt(stats.eigenvalues)[:, None] * stats.axes, stats.mean])
    return effective_rank(linalg.svdvals(factor))


def alpha_req(eigenvalues: np.ndarray) -> float | None:
    """Minus the log-log slope of eigenvalues 11 to 100, or None if under 10 of those are given.

    Each squared residual is weighted by 1/rank, as in the code of Agrawal et al. (2022).
    """
    ranks = _FITTED[: max(len(eigenvalues) - _FITTED[0] + 1, 0)]
    if len(ranks) < _FEWEST_FITTED:
        return None
    return float(-np.polyfit(np.log(ranks), np.log(eigenvalues[ranks - 1]), 1, w=ranks**-0.5)[0])


def lidar(
    views: Sequence[np.ndarray],
    instance: np.ndarray | None = None,
    covariances: Sequence[Covariance] = (),
) -> float | None:
    """The effective rank of S_w^−½ S_b S_w^−½, with 1e-4 added to S_w's diagonal.

    S_b and S_w are the covariances between and within instances; S_w is over rows less instances.

    Args:
        views: (N, width) matrices, in each of which row i belongs to the same instance.
        instance: (N,) codes from 0. By default each row is its own.
        covariances: of the views, if they are known.

    Returns:
        None unless there are several instances, and some have several rows.
    """
    codes = np.arange(len(views[0])) if instance is None else instance
    counts = len(views) * np.bincount(codes)
    rows = counts.sum()
    if not 1 < len(counts) < rows:
        return None
    parts = covariances or [covariance(view) for view in views]
    mean = np.mean([part.mean for part in parts], 0)
    noise = max(part.rounding for part in parts) * (mean @ mean)
    if parts[0].centred is not None:
        stacked = np.vstack([widen(view[:]) - mean for view in views])
        if rows < len(mean):  # Both covariances lie in the span of the rows.
            stacked = linalg.qr(stacked.T, mode="economic")[1].T
        views, mean = np.split(stacked, len(views)), np.zeros(stacked.shape[1])
        total = stacked.T @ stacked / rows
    else:
        squares = [part.square + np.outer(part.mean - mean, part.mean - mean) for part in parts]
        total = np.mean(squares, 0)

    def summed(index: np.ndarray) -> np.ndarray:
        together = widen(views[0][index]) - len(views) * mean
        for view in views[1:]:
            together += widen(view[index])
        return together

    between = np.zeros_like(total)
    for span, means in group_means(summed, codes):
        means *= np.sqrt(counts[span, None] / rows) / len(views)
        between += means.T @ means
    if np.trace(between) <= 1e-12 * np.trace(total) + noise:
        return 0.0
    # Not a Cholesky factor, which fails where the rows' scale dwarfs the ridge.
    values, vectors = np.linalg.eigh((total - between) * rows / (rows - len(counts)))
    whitening = vectors / np.sqrt(np.maximum(values, 1e-13 * np.trace(total)) + _LIDAR_RIDGE)
    return effective_rank(np.linalg.eigvalsh(whitening.T @ between @ whitening))


def dc_figures(spread: Covariance) -> tuple[float, float]:
    """The DC ratio ‖μ‖ / E‖x − μ‖, capped at 10⁷, and the DC energy ‖μ‖² / (‖μ‖² + E‖x − μ‖²)."""
    size = float(np.linalg.norm(spread.mean))
    if 1e7 * spread.distance <= size:
        return 1e7, 1.0
    return size / spread.distance, size**2 / (size**2 + spread.variance)


def shared_mean(matrix: np.ndarray) -> tuple[float, float]:
    """The `dc_figures` of (N, width) rows."""
    return dc_figures(covariance(matrix))


def spectra(spread: Covariance, pooled: Moments) -> dict[str, Any]:
    """The measures of all rows' spectrum, given `pooled = spread.moments(axes=True)`."""
    eigenvalues, (ratio, energy) = pooled.eigenvalues, dc_figures(spread)
    # Rounding spreads its variance over as many directions as the rows can span.
    noise = spread.rounding * (spread.variance + spread.mean @ spread.mean) / len(spread.square)
    return {
        "pooled_rank": effective_rank(eigenvalues),
        "rankme": rankme(pooled),
        "alpha_req": alpha_req(eigenvalues[eigenvalues > noise]),
        "dc_ratio": ratio,
        "dc_energy": energy,
    }


class Shares(NamedTuple):
    """Between-group shares of the variance of unit rows. They need not sum to 1."""

    category: float | None  # None without categories.
    instance: float | None
    constant: bool  # All rows point one way, up to rounding. The shares are then 0.


class Groups(NamedTuple):
    """The variance of unit rows, split by one kind of name."""

    share: float  # Between the groups.
    constant: bool
    counts: np.ndarray
    within: np.ndarray  # Each group's sum of squared distances from its own mean.


def split_variance(matrix: np.ndarray, codes: np.ndarray) -> Groups:
    """Of (N, width) rows by (N,) codes from 0, in one pass. Rows with code −1 are left out."""
    named = np.flatnonzero(codes >= 0)
    # Any point near the mean keeps float32 from rounding the differences away.
    centre = unit(matrix[named[sample_rows(len(named), _CENTRE_ROWS)]]).mean(0)
    squares = np.zeros(len(codes))

    def centred(index: np.ndarray) -> np.ndarray:
        rows = unit(matrix[index])
        rows -= centre
        squares[index] = np.vecdot(rows, rows)
        return rows

    counts = np.bincount(codes[named])
    between, mean = np.zeros(len(counts)), np.zeros(len(centre))
    for span, means in group_means(centred, codes):
        between[span] = counts[span] * np.vecdot(means, means)
        mean += counts[span] @ means / len(named)
    within = np.maximum(np.bincount(codes[named], squares[named]) - between, 0)
    total = squares.sum() - len(named) * (mean @ mean)
    constant = bool(total / len(named) <= np.square(resolution(matrix) / 2))
    share = 0.0 if constant else (between.sum() - len(named) * (mean @ mean)) / total
    return Groups(float(np.clip(share, 0, 1)), constant, counts, within)


def group_variances(matrix: np.ndarray, **codes: np.ndarray | None) -> dict[str, Groups]:
    """`split_variance` for each role whose codes name any row."""
    return {
        r: split_variance(matrix, c) for r, c in codes.items() if c is not None and c.max() >= 0
    }


def allocate(matrix: np.ndarray, **codes: np.ndarray | None) -> tuple[Shares, dict[str, Groups]]:
    groups = group_variances(matrix, **codes)
    category, instance = groups.get("category"), groups.get("instance")
    whole = category or instance or split_variance(matrix, np.zeros(len(matrix), np.int32))
    first, second = (None if split is None else split.share for split in (category, instance))
    return Shares(first, second, whole.constant), groups


def shares(
    matrix: np.ndarray, *, category: ArrayLike | None = None, instance: ArrayLike | None = None
) -> Shares:
    """The variance allocation of (N, width) rows, given (N,) names."""
    names = {"category": category, "instance": instance}
    codes = {role: encode(given, np.zeros(0)) for role, given in names.items() if given is not None}
    return allocate(matrix, **codes)[0]


def within(
    matrix: np.ndarray, kept: np.ndarray, spread: Covariance, category: np.ndarray | None
) -> Covariance | None:
    """The `kept` rows' `spread` less each category's mean, if several have enough rows."""
    category = None if category is None else encode(category[kept], kept)
    if category is None or not 0 < category.max() < len(category) // _FEWEST_WITHIN:
        return None
    counts, square, centred = np.bincount(category), spread.square.copy(), spread.centred
    for span, means in group_means(lambda index: matrix[kept[index]] - spread.mean, category):
        if centred is None:
            square -= (means.T * counts[span]) @ means / spread.rows
        else:  # So few rows are one span.
            centred = centred - means[category]
            square = centred @ centred.T / spread.rows
    if np.trace(square) <= (spread.rounding + 1e-12) * (
        spread.variance + spread.mean @ spread.mean
    ):
        return None
    return spread._replace(square=square, centred=centred, categories=len(counts))


class NoiseFloor(NamedTuple):
    """A spectrum beside that of pure noise of the same shape and median eigenvalue."""

    spikes: int  # The eigenvalues well above the noise's largest.
    share: float  # Theirs, of the variance.
    rest: float  # The others' 90% quantile over their median, over the same ratio of the noise.
    cliff: float  # The last spike over the largest of the others.


def noise_floor(spread: Covariance, eigenvalues: np.ndarray, above: float) -> NoiseFloor:
    """By Marchenko and Pastur's law. A spike is `above` times the noise's largest eigenvalue."""
    count, other = sorted((len(spread.mean), spread.rows - spread.categories))
    values = np.pad(eigenvalues[:count], (0, max(count - len(eigenvalues), 0)))
    low, high = np.square(1 + np.array([-1, 1]) * np.sqrt(count / other))
    x = low + (high - low) * np.square((np.arange(1000) + 0.5) / 1000)
    mass = np.cumsum(np.sqrt((high - x) * (x - low)) / x * np.gradient(x))
    median, upper = np.interp([0.5, 0.9], mass / mass[-1], x)
    # What rounding leaves is noise, however uneven.
    floor = max(np.median(values), _FAINTEST * values[0])
    spikes = int(np.sum(values > above * high * floor / median))
    rest = np.maximum(values[spikes:], _FAINTEST * values[0])
    middle, top = np.quantile(rest, [0.5, 0.9])
    return NoiseFloor(
        spikes,
        share=float(values[:spikes].sum() / values.sum()),
        rest=float(top / middle * median / upper),
        cliff=float(values[spikes - 1] / rest[0]) if spikes else 1.0,
    )
