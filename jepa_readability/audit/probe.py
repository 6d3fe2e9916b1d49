"""The usual checks on held-out instances: a linear probe, and the nearest neighbours' vote."""

import warnings
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jepa_readability.audit.linalg import encode, sample_rows, unit
from jepa_readability.data.statistics import majority, nearest_neighbours

MOST_CLASSES = 1024
MOST_ROWS = 10_000
NEIGHBOURS = 20
_HELD_OUT = 0.3


class ProbeResult(NamedTuple):
    """Scores on the held-out rows. For multi-hot labels, each is a mean over the labels."""

    accuracy: float
    balanced_accuracy: float
    auc: float  # With more than two classes, the mean of each against the rest.
    majority: float  # The accuracy of always naming the commonest training class.
    shuffled_accuracy: float
    shuffled_balanced_accuracy: float
    shuffled_auc: float
    classes: int
    test_rows: int


class KnnResult(NamedTuple):
    """As `ProbeResult`, for a vote among the nearest training rows."""

    accuracy: float
    balanced_accuracy: float
    majority: float
    neighbours: int
    test_rows: int
    class_rows: float  # The training rows of the median class, or multi-hot label.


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
    sets: np.ndarray | None = None,
    seed: int = 0,
) -> ProbeResult | None:
    """Logistic regression on standardised (N, width) features, split 70/30 by instance.

    It uses at most 10,000 rows, of those under the mask `labelled`. The result is None if a side of
    the split has only one class, or there are over 1,024. For multi-hot labels, `label` indexes the
    rows of the boolean `sets`, and each column that varies on both sides gets its own regression.
    """
    if not (split := _split(label, instance, labelled, sets, seed)):
        return None
    rows, y, test = split
    x = features[rows].astype(np.float64)
    x -= x[~test].mean(0)
    spread = x[~test].std(0)
    x = (x / np.where(spread > 0, spread, 1)).astype(np.float32)

    shuffled = np.random.default_rng([seed, 1]).permutation(y[~test])
    real, control = (_scores(x[~test], taught, x[test], y[test]) for taught in (y[~test], shuffled))
    classes = y.shape[1] if y.ndim == 2 else int(y.max() + 1)
    return ProbeResult(*real, _majority(y, test), *control, classes, int(test.sum()))


def knn_probe(
    features: np.ndarray,
    label: ArrayLike,
    *,
    instance: ArrayLike | None = None,
    labelled: np.ndarray | None = None,
    sets: np.ndarray | None = None,
    seed: int = 0,
) -> KnnResult | None:
    """An equal vote of the 20 nearest training rows by cosine, on the split of `linear_probe`."""
    if not (split := _split(label, instance, labelled, sets, seed)):
        return None
    rows, y, test = split
    neighbours = min(NEIGHBOURS, int(np.sum(~test)))
    votes = y[~test][nearest_neighbours(unit(features[rows]), ~test, test, neighbours)]
    scores = _accuracies(y[test], votes.mean(1) > 0.5 if y.ndim == 2 else majority(votes))
    sizes = y[~test].sum(0) if y.ndim == 2 else np.bincount(y[~test], minlength=y.max() + 1)
    median = float(np.median(sizes))
    return KnnResult(*scores, _majority(y, test), neighbours, int(test.sum()), median)


def _split(
    label: ArrayLike,
    instance: ArrayLike | None,
    labelled: np.ndarray | None,
    sets: np.ndarray | None,
    seed: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """The rows to use, their classes or multi-hot labels, and which of them are held out."""
    label = np.asarray(label)
    rows = np.arange(len(label)) if labelled is None else np.flatnonzero(labelled)
    rows = rows[sample_rows(len(rows), MOST_ROWS, seed)]
    test = held_out(encode(instance, np.arange(len(label))), seed)[rows]
    if sets is None:
        y = encode(label[rows], rows)
        usable = min(len(np.unique(y[s])) for s in (test, ~test)) > 1 and y.max() < MOST_CLASSES
    else:
        y = sets[label[rows]]
        y = y[:, np.all([y[s].any(0) & ~y[s].all(0) for s in (test, ~test)], 0)].astype(np.int8)
        usable = 0 < y.shape[1] <= MOST_CLASSES
    return (rows, y, test) if usable else None


def _majority(y: np.ndarray, test: np.ndarray) -> float:
    commonest = np.bincount(y[~test]).argmax() if y.ndim == 1 else y[~test].mean(0) > 0.5
    return float(np.mean(y[test] == commonest))


def _accuracies(truth: np.ndarray, predicted: np.ndarray) -> tuple[float, float]:
    """The accuracy, and the mean recall of the classes, or of each label's yes and no."""
    right = truth == predicted
    recalls = [(right & (truth == k)).sum(0) / (truth == k).sum(0) for k in np.unique(truth)]
    return float(right.mean()), float(np.mean(recalls))


def _scores(
    x: np.ndarray, y: np.ndarray, x_test: np.ndarray, y_test: np.ndarray
) -> tuple[float, float, float]:
    # Imported late, since it takes a second and training never probes.
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import roc_auc_score
    from sklearn.neural_network import MLPClassifier

    # With no hidden layer, this is one such logistic regression per label, all fitted at once.
    each = MLPClassifier((), solver="lbfgs", alpha=1, max_iter=100, random_state=0)
    with warnings.catch_warnings(action="ignore"):  # Shuffled labels needn't converge.
        model = (LogisticRegression() if y.ndim == 1 else each).fit(x, y)
    given = model.predict_proba(x_test.astype(np.float64))
    if y.ndim == 2:
        chances = given[:, -y.shape[1] :]  # A single label comes with its complement.
        return *_accuracies(y_test, chances > 0.5), float(roc_auc_score(y_test, chances))
    chances = np.zeros((len(y_test), max(y.max(), y_test.max()) + 1))
    chances[:, model.classes_] = given
    area = np.mean([roc_auc_score(y_test == k, chances[:, k]) for k in np.unique(y_test)])
    return *_accuracies(y_test, chances.argmax(1)), float(area)
