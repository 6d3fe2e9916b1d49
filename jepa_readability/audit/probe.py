"""The usual check: a linear probe on held-out instances, beside one on shuffled labels."""

import warnings
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jepa_readability.audit.blocks import encode, sample_rows

MOST_CLASSES = 1024
MOST_ROWS = 10_000
_HELD_OUT = 0.3


class ProbeResult(NamedTuple):
    """Scores on the held-out rows."""

    accuracy: float
    balanced_accuracy: float
    auc: float  # With more than two classes, the mean of each against the rest.
    majority: float  # The accuracy of always naming the commonest training class.
    shuffled_accuracy: float
    shuffled_balanced_accuracy: float
    shuffled_auc: float
    classes: int
    test_rows: int


def held_out(instance: np.ndarray, seed: int = 0) -> np.ndarray:
    """A mask of the rows of a seeded 30% of the instances, which are numbered from 0."""
    count = instance.max() + 1
    return (np.random.default_rng(seed).permutation(count) < _HELD_OUT * count)[instance]


def linear_probe(
    features: np.ndarray,
    label: ArrayLike,
    *,
    instance: ArrayLike | None = None,
    labelled: np.ndarray | None = None,
    seed: int = 0,
) -> ProbeResult | None:
    """Logistic regression on standardised (N, width) features, split 70/30 by instance.

    It uses at most 10,000 rows, of those under the mask `labelled`. The result is None if a side of
    the split has only one class, or there are over 1,024.
    """
    rows = np.arange(len(features)) if labelled is None else np.flatnonzero(labelled)
    rows = rows[sample_rows(len(rows), MOST_ROWS, seed)]
    y = encode(np.asarray(label)[rows], rows)
    test = held_out(encode(instance, np.arange(len(features))), seed)[rows]
    if min(len(np.unique(y[side])) for side in (test, ~test)) < 2 or y.max() >= MOST_CLASSES:
        return None
    x = features[rows].astype(np.float64)
    x -= x[~test].mean(0)
    spread = x[~test].std(0)
    x = (x / np.where(spread > 0, spread, 1)).astype(np.float32)

    shuffled = np.random.default_rng([seed, 1]).permutation(y[~test])
    real, control = (_scores(x[~test], taught, x[test], y[test]) for taught in (y[~test], shuffled))
    majority = float(np.mean(y[test] == np.bincount(y[~test]).argmax()))
    return ProbeResult(*real, majority, *control, int(y.max() + 1), int(test.sum()))


def _scores(
    x: np.ndarray, y: np.ndarray, x_test: np.ndarray, y_test: np.ndarray
) -> tuple[float, float, float]:
    # Imported late, since it takes a second and training never probes.
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import recall_score, roc_auc_score

    with warnings.catch_warnings(action="ignore"):  # Shuffled labels needn't converge.
        model = LogisticRegression().fit(x, y)
    chances = np.zeros((len(y_test), max(y.max(), y_test.max()) + 1))
    chances[:, model.classes_] = model.predict_proba(x_test.astype(np.float64))
    predicted = chances.argmax(1)
    area = np.mean([roc_auc_score(y_test == k, chances[:, k]) for k in np.unique(y_test)])
    balanced = recall_score(y_test, predicted, labels=np.unique(y_test), average="macro")
    return float(np.mean(predicted == y_test)), float(balanced), float(area)
