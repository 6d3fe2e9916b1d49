"""Kakati's score, with a bootstrap interval over events."""

import numpy as np

from jepa_readability.data.showers import TARGETS
from jepa_readability.data.source import Labels
from jepa_readability.data.statistics import Score, bootstrap


def readability(target: np.ndarray, prediction: np.ndarray) -> np.ndarray:
    """d = median |y − median y| − median |ŷ − y|, over the last axis.

    It is 0 for the best constant prediction, and about 0.67 for a perfect reading of a unit normal.
    """
    spread = _median(np.abs(target - _median(target)[..., None]))
    return spread - _median(np.abs(prediction - target))


def _median(x: np.ndarray) -> np.ndarray:
    """Over the last axis. NumPy's sort is vectorised, and several times as fast as its median."""
    x, count = np.sort(x), x.shape[-1]
    return np.where(
        np.isnan(x[..., -1]), np.nan, (x[..., (count - 1) // 2] + x[..., count // 2]) / 2
    )


def score(target: np.ndarray, prediction: np.ndarray, mask: np.ndarray) -> list[Score]:
    """One score per target of (events, slots, targets) arrays, over the particles under `mask`.

    Particles of one event share an image, so the bootstrap resamples whole events.
    """
    y, predicted = (np.ascontiguousarray(x[mask].T) for x in (target, prediction))
    event = np.nonzero(mask)[0]

    def resampled(drawn: np.ndarray) -> np.ndarray:
        chosen = np.arange(len(event)).repeat(np.bincount(drawn, minlength=len(mask))[event])
        if not len(chosen):
            return np.full(len(y), np.nan)
        return readability(y.take(chosen, 1), predicted.take(chosen, 1))

    low, high = bootstrap(resampled, len(mask))
    return [Score(*map(float, s)) for s in zip(readability(y, predicted), low, high, strict=True)]


def scores_by_target(prediction: np.ndarray, labels: Labels, split: slice) -> dict[str, Score]:
    """`score` on one split, for a prediction of all the targets or of the first few."""
    target = labels.targets[split, :, : prediction.shape[-1]]
    return dict(zip(TARGETS, score(target, prediction, labels.mask[split]), strict=False))


def median_error(predictions: np.ndarray, labels: Labels, split: slice) -> np.ndarray:
    """Over a split's particles, from (fits, events, slots, targets) to (fits, targets)."""
    errors = np.abs(predictions - labels.targets[split, :, : predictions.shape[-1]])
    return np.median(errors[:, labels.mask[split]], axis=1)
