"""The usual checks on held-out instances: a linear probe, and the nearest neighbours' vote."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jepa_readability.audit.linalg import encode, sample_rows, spans, unit
from jepa_readability.data.splits import find_groups, rounded_hashes
from jepa_readability.data.statistics import nearest_neighbours, vote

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


class _LabelledRows(NamedTuple):
    """The rows that both probes use."""

    x: np.ndarray
    y: np.ndarray  # Classes, or multi-hot labels.
    test: np.ndarray  # A mask.


def _labelled_rows(
    features: np.ndarray,
    label: ArrayLike,
    *,
    instance: ArrayLike | None = None,
    subject: ArrayLike | None = None,
    labelled: np.ndarray | None = None,
    sets: np.ndarray | None = None,
    seed: int = 0,
    copies: bool = False,
) -> _LabelledRows | None:
    """At most 10,000 of the rows under the mask `labelled`, split 70/30.

    The rows of one `instance` or `subject` stay on one side, as do equal rows, unless `copies` may
    be parted. The result is None if a side has only one class, or there are over 1,024. For
    multi-hot labels, `label` indexes the rows of the boolean `sets`, whose columns that vary on
    both sides are kept.
    """
    label = np.asarray(label)
    rows = np.arange(len(label)) if labelled is None else np.flatnonzero(labelled)
    rows = rows[sample_rows(len(rows), MOST_ROWS, seed)]
    if not len(rows):
        return None
    x = features[rows]
    hashes = rounded_hashes(x[span] for span in spans(len(x)))
    if copies or np.ptp(hashes) == 0:  # Constant rows can't leak.
        hashes = np.arange(len(x))
    groups = [np.asarray(names)[rows] for names in (instance, subject) if names is not None]
    test = held_out(find_groups(groups, hashes), seed)
    kept = test | ~np.isin(hashes, hashes[test])
    rows, x, test = rows[kept], x[kept], test[kept]
    if sets is None:
        y = encode(label[rows], rows)
        usable = min(len(np.unique(y[s])) for s in (test, ~test)) > 1 and y.max() < MOST_CLASSES
    else:
        y = sets[label[rows]]
        y = y[:, np.all([y[s].any(0) & ~y[s].all(0) for s in (test, ~test)], 0)].astype(np.int8)
        usable = 0 < y.shape[1] <= MOST_CLASSES
    return _LabelledRows(x, y, test) if usable else None


def linear_probe(
    features: np.ndarray, label: ArrayLike, *, seed: int = 0, **split: Any
) -> ProbeResult | None:
    """Logistic regression on standardised features. Each multi-hot label gets its own."""
    if not (rows := _labelled_rows(features, label, seed=seed, **split)):
        return None
    x, y, test = rows.x.astype(np.float64), rows.y, rows.test
    x -= x[~test].mean(0)
    spread = x[~test].std(0)
    x = (x / np.where(spread > 0, spread, 1)).astype(np.float32)

    shuffled = np.random.default_rng([seed, 1]).permutation(y[~test])
    real, control = (_scores(x[~test], taught, x[test], y[test]) for taught in (y[~test], shuffled))
    classes = y.shape[1] if y.ndim == 2 else int(y.max() + 1)
    return ProbeResult(*real, _majority(y, test), *control, classes, int(test.sum()))


def knn_probe(features: np.ndarray, label: ArrayLike, **split: Any) -> KnnResult | None:
    """The weighted vote of the 20 nearest training rows by cosine."""
    if not (rows := _labelled_rows(features, label, **split)):
        return None
    x, y, test = rows
    neighbours, known = min(NEIGHBOURS, int(np.sum(~test))), y[~test]
    near, weights = nearest_neighbours(unit(x), ~test, test, neighbours)
    if y.ndim == 2:
        shares, sizes = np.einsum("qn,qnl->ql", weights, known[near]), known.sum(0)
    else:
        shares, sizes = (
            vote(near, weights, known, y.max() + 1),
            np.bincount(known, minlength=y.max() + 1),
        )
    scores, median = _accuracies(y[test], shares, known), float(np.median(sizes))
    return KnnResult(*scores, _majority(y, test), neighbours, int(test.sum()), median)


def _majority(y: np.ndarray, test: np.ndarray) -> float:
    commonest = np.bincount(y[~test]).argmax() if y.ndim == 1 else y[~test].mean(0) > 0.5
    return float(np.mean(y[test] == commonest))


def _accuracies(truth: np.ndarray, chances: np.ndarray, known: np.ndarray) -> tuple[float, float]:
    """The accuracy, and the mean recall of the classes, or of each label's yes and no.

    Recall is of the choice that would be best if the `known` classes were equally common.
    """
    if truth.ndim == 2:
        plain, balanced = chances > 0.5, chances > known.mean(0)
    else:
        sizes = np.bincount(known, minlength=chances.shape[1]).clip(1)
        plain, balanced = chances.argmax(1), (chances / sizes).argmax(1)
    right = truth == balanced
    recalls = [(right & (truth == k)).sum(0) / (truth == k).sum(0) for k in np.unique(truth)]
    return float(np.mean(truth == plain)), float(np.mean(recalls))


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
        return *_accuracies(y_test, chances, y), float(roc_auc_score(y_test, chances))
    chances = np.zeros((len(y_test), max(y.max(), y_test.max()) + 1))
    chances[:, model.classes_] = given
    area = np.mean([roc_auc_score(y_test == k, chances[:, k]) for k in np.unique(y_test)])
    return *_accuracies(y_test, chances, y), float(area)
