"""Kakati's score, with a bootstrap interval over events, and what probes of particles share."""

import dataclasses
from collections.abc import Iterable, Mapping

import numpy as np

from jepa_readability.data.source import Labels, ProbeSet
from jepa_readability.data.statistics import Score, bootstrap
from jepa_readability.encoders.layers import Pooled
from jepa_readability.encoders.tokens import UNPOOLED
from jepa_readability.probes.features import FeatureProbe, Scores
from jepa_readability.probes.movement import collapse_columns
from jepa_readability.runtime.errors import require_range
from jepa_readability.showers.source import MIN_EVENTS, TARGETS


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


@dataclasses.dataclass(frozen=True, kw_only=True)
class ParticleProbe(FeatureProbe):
    """Reads the factors of each particle in an image from the tokens."""

    def __post_init__(self) -> None:
        require_range("probe.events", self.events, MIN_EVENTS, 10**6)

    def fit(self, tokens: np.ndarray, labels: Labels) -> Iterable[dict]:
        raise NotImplementedError

    def score(self, features: Pooled, examples: ProbeSet) -> Scores:
        assert examples.objects is not None
        tokens = features[UNPOOLED]
        fits = list(self.fit(tokens, examples.objects))
        collapse = collapse_columns(tokens)
        return Scores([row | collapse for row in fits])

    def constant(self, examples: ProbeSet) -> Scores:
        labels = examples.objects
        assert labels is not None
        train, _, test = labels.splits
        median = np.median(labels.targets[train][labels.mask[train]], axis=0)
        guess = np.broadcast_to(median, labels.targets[test].shape)
        return Scores(score_rows(scores_by_target(guess, labels, test)))


def score_rows(scores: Mapping[str, Score], **columns: float) -> list[dict]:
    return [{**columns, "target": t, **s._asdict(), "metric": "d"} for t, s in scores.items()]
