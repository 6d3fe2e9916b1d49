"""The usual checks, on the split and the probes that `score` uses: a linear probe, and kNN."""

import warnings
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jepa_readability.audit.linalg import encode, spans
from jepa_readability.data.factors import Factors, is_known
from jepa_readability.data.source import ProbeSet
from jepa_readability.data.splits import MOST_ROWS, Grouping, divide, rounded_hashes
from jepa_readability.data.statistics import Splits
from jepa_readability.encoders.tokens import UNPOOLED, as_float32
from jepa_readability.probes.features import Outcome
from jepa_readability.probes.metrics import Prediction, auc, merits
from jepa_readability.probes.neighbours import NearestNeighbours
from jepa_readability.probes.per_image import ImageProbe, constant_guess
from jepa_readability.runtime.errors import InputError

MOST_CLASSES = 1024
_MOST_FITTED = 7000  # Rows, since logistic regression iterates over them.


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


def labelled_examples(
    features: np.ndarray,
    label: ArrayLike,
    *,
    instance: ArrayLike | None = None,
    subject: ArrayLike | None = None,
    split: np.ndarray | None = None,
    sets: np.ndarray | None = None,
    seed: int = 0,
    copies: bool = False,
) -> ProbeSet | None:
    """The labelled rows, divided as `score` would, or None if no probe could be judged on them.

    Args:
      features: (rows, width).
      label: each row's class as a code from 0, or −1 for none.
      instance: the rows of one stay in one split, as do those of one `subject`.
      split: each row's side, if the user says.
      sets: for multi-hot labels, the boolean rows that `label` indexes. Each column is a factor.
      seed: of the split.
      copies: whether equal rows may be parted.
    """
    codes = np.asarray(label).astype(int)
    if copies:
        hashes = np.arange(len(codes))
    else:
        hashes = rounded_hashes(as_float32(features[span]) for span in spans(len(codes)))
    named = {"instance": instance, "subject": subject}
    grouping = Grouping({k: np.asarray(x) for k, x in named.items() if x is not None}, split)
    try:
        splits, groups, _ = divide(
            hashes, grouping, {"label": codes}, MOST_ROWS, seed, embedded=True
        )
    except InputError:  # The rest of an audit stands without probes, and says why it has none.
        return None

    splits = Splits(*(rows[is_known(codes[rows])] for rows in splits))
    examples = ProbeSet.of_rows(features, {"label": codes}, splits, groups, {})
    codes = examples.factors["label"]
    if sets is None:
        factors = {"label": encode(codes, codes)}
    else:
        factors = {str(i): column.astype(np.int8) for i, column in enumerate(sets[codes].T)}
    train, _, test = examples.splits
    factors = {k: y for k, y in factors.items() if _has_several(y[train]) and _has_several(y[test])}
    usable = all(map(len, splits)) and 0 < _classes(factors) <= MOST_CLASSES
    return examples._replace(factors=factors) if usable else None


def _has_several(codes: np.ndarray) -> bool:
    return len(np.unique(codes)) > 1


def _classes(factors: Any) -> int:
    """The number of classes, or of multi-hot labels."""
    return int(factors["label"].max()) + 1 if "label" in factors else len(factors)


def linear_probe(examples: ProbeSet | None, seed: int = 0) -> ProbeResult | None:
    """Logistic regression, and the same on shuffled labels as a control."""
    if examples is None:
        return None
    examples = _with_training_rows(examples, _MOST_FITTED)
    features = _features(examples)
    order = np.arange(examples.splits.test.stop)
    np.random.default_rng([seed, 1]).shuffle(order[examples.splits.train])
    shuffled = examples._replace(factors={k: y[order] for k, y in examples.factors.items()})

    real, control = (_Logistic().outcomes(features, x) for x in (examples, shuffled))
    return ProbeResult(
        *_accuracies(real),
        _mean_auc(real),
        _majority(examples),
        *_accuracies(control),
        _mean_auc(control),
        classes=_classes(examples.factors),
        test_rows=len(real[0].truth),
    )  # type: ignore[misc]


def knn_probe(examples: ProbeSet | None) -> KnnResult | None:
    if examples is None:
        return None
    train = examples.splits.train
    probe = NearestNeighbours(neighbours=min(NearestNeighbours.neighbours, train.stop))
    outcomes = probe.outcomes(_features(examples), examples)
    if "label" in examples.factors:
        sizes = np.bincount(examples.factors["label"][train], minlength=_classes(examples.factors))
    else:
        sizes = np.array([y[train].sum(dtype=int) for y in examples.factors.values()])
    return KnnResult(
        *_accuracies(outcomes),
        _majority(examples),
        probe.neighbours,
        test_rows=len(outcomes[0].truth),
        class_rows=float(np.median(sizes)),
    )  # type: ignore[misc]


def _features(examples: ProbeSet) -> dict[str, np.ndarray]:
    return {UNPOOLED: as_float32(examples.inputs[:])}


def _with_training_rows(examples: ProbeSet, most: int) -> ProbeSet:
    """Those of the train split are in random order, so the first are a fair sample."""
    places = np.arange(examples.splits.test.stop)
    train, validation, test = (places[split] for split in examples.splits)
    splits = Splits(train[:most], validation, test)
    return ProbeSet.of_rows(examples.inputs, dict(examples.factors), splits, places, {})


def _accuracies(outcomes: list[Outcome]) -> tuple[float, float]:
    """The accuracy and the balanced accuracy, each as a mean over the factors."""
    plain, balanced = (
        np.mean([merits(x.truth, x.prediction, uneven).mean() for x in outcomes])
        for uneven in (False, True)
    )
    return float(plain), float(balanced)


def _mean_auc(outcomes: list[Outcome]) -> float:
    areas = []
    for outcome in outcomes:
        shares = outcome.prediction.balanced
        assert shares is not None
        areas += [auc(outcome.truth == k, shares[:, k]) for k in np.unique(outcome.truth)]
    return float(np.mean(areas))


def _majority(examples: ProbeSet) -> float:
    factors, splits = dict(examples.factors), examples.splits
    guesses = constant_guess(factors, splits)
    return float(np.mean([guesses[name].plain == y[splits.test] for name, y in factors.items()]))


class _Logistic(ImageProbe):
    """Logistic regression on standardised features. Several factors must all be binary."""

    name: ClassVar[str] = "logistic"

    def predict(
        self, features: np.ndarray, factors: Factors, splits: Splits
    ) -> dict[str, Prediction]:
        # Imported late, since it takes a second and training never probes.
        from sklearn.linear_model import LogisticRegression
        from sklearn.neural_network import MLPClassifier
        from sklearn.preprocessing import StandardScaler

        x = features.astype(np.float64)
        x = StandardScaler().fit(x[splits.train]).transform(x).astype(np.float32)
        train, test = x[splits.train], x[splits.test].astype(np.float64)
        y = np.column_stack(list(factors.values()))

        with warnings.catch_warnings(action="ignore"):  # Shuffled labels needn't converge.
            if len(factors) == 1:
                model = LogisticRegression().fit(train, y[splits.train, 0])
                shares = np.zeros((1, len(test), y.max() + 1))
                shares[0][:, model.classes_] = model.predict_proba(test)
            else:
                # With no hidden layer, this is one regression for each factor, all fitted at once.
                model = MLPClassifier((), solver="lbfgs", alpha=1, max_iter=100, random_state=0)
                chances = model.fit(train, y[splits.train]).predict_proba(test).T
                shares = np.stack([1 - chances, chances], -1)
        return {
            name: Prediction.of_shares(own, known[splits.train])
            for (name, known), own in zip(factors.items(), shares, strict=True)
        }
