"""How many directions the rows use. None of these can tell whether the directions hold identity."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, special

from jepa_readability.audit.blocks import encode, lengths, members, resolution, spans
from jepa_readability.audit.moments import Moments, group_means, mean_row, moments

_TOP = 256
_LIDAR_RIDGE = 1e-4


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
    """Minus the log-log slope of the top 256 eigenvalues, or None if there aren't two."""
    top = eigenvalues[:_TOP]
    if len(top) < 2:
        return None
    return float(-np.polyfit(np.log(np.arange(1, len(top) + 1)), np.log(top), 1)[0])


def lidar(matrix: np.ndarray, instance: ArrayLike) -> float | None:
    """The effective rank of S_w^−½ S_b S_w^−½, or None unless some instance has several rows.

    S_b and S_w are the covariances between and within instances. Each row has the same weight.
    """
    codes = encode(instance, np.zeros(0))
    if not 1 < codes.max() + 1 < len(matrix):
        return None
    mean = mean_row(matrix, np.arange(len(matrix)))
    noise = np.square(resolution(matrix) / 2) * len(matrix) * (mean @ mean)
    if len(matrix) < len(mean):  # Both covariances lie in the span of the rows.
        matrix = linalg.qr((matrix.astype(np.float64) - mean).T, mode="economic")[1].T
        mean = np.zeros(len(matrix))
    width = len(mean)
    means = group_means(matrix, codes, lambda rows: rows.astype(np.float64) - mean)
    between, within = np.zeros((2, width, width))
    for span in spans(len(matrix)):
        rest = matrix[span].astype(np.float64) - mean - means[codes[span]]
        within += rest.T @ rest
    counts = np.bincount(codes)
    for span in spans(len(means)):
        weighted = means[span] * np.sqrt(counts[span, None])
        between += weighted.T @ weighted
    if np.trace(between) <= 1e-12 * np.trace(within) + noise:
        return 0.0
    # Not a Cholesky factor, which fails where the rows' scale dwarfs the ridge.
    values, vectors = np.linalg.eigh(within / len(matrix))
    whitening = vectors / np.sqrt(np.maximum(values, 1e-13 * values[-1]) + _LIDAR_RIDGE)
    return effective_rank(np.linalg.eigvalsh(whitening.T @ between @ whitening))


def shared_mean(matrix: np.ndarray) -> tuple[float, float]:
    """The DC ratio ‖μ‖ / E‖x − μ‖, capped at 10⁷, and the DC energy ratio² / (1 + ratio²)."""
    mean = mean_row(matrix, np.arange(len(matrix)))
    spread = sum(lengths(matrix[s].astype(np.float64) - mean).sum() for s in spans(len(matrix)))
    size, spread = np.linalg.norm(mean), spread / len(matrix)
    ratio = float(size / spread) if 1e7 * spread > size else 1e7
    return ratio, ratio**2 / (1 + ratio**2)


def spectra(
    matrix: np.ndarray,
    *,
    category: ArrayLike | None = None,
    instance: ArrayLike | None = None,
    pooled: Moments | None = None,
) -> dict[str, Any]:
    """Every spectral measure of (N, width) rows. `pooled` is their moments with axes, if known.

    `rank` is within categories. All else is over all rows, as is `spectrum`, the top eigenvalues
    as shares of the variance.
    """
    pooled = pooled or moments(matrix, axes=True)
    overall = effective_rank(pooled.eigenvalues)
    ratio, energy = shared_mean(matrix)
    return {
        "rank": overall if category is None else rank_within(matrix, category),
        "pooled_rank": overall,
        "rankme": rankme(pooled),
        "alpha_req": alpha_req(pooled.eigenvalues),
        "lidar": None if instance is None else lidar(matrix, instance),
        "dc_ratio": ratio,
        "dc_energy": energy,
        "spectrum": (pooled.eigenvalues[:_TOP] / pooled.eigenvalues.sum()).tolist(),
    }
