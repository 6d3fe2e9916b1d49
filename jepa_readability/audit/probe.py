"""The usual checks, on the split and the probes that `score` uses: a linear probe, and kNN."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from jepa_readability.audit.linalg import encode, spans
from jepa_readability.data.dependence import Search, copies_among_embeddings
from jepa_readability.data.factors import is_known
from jepa_readability.data.sketches import SKETCH_WIDTH, Sketcher
from jepa_readability.data.source import ProbeSet
from jepa_readability.data.splits import MOST_ROWS, Grouping, divide, rounded_hashes
from jepa_readability.encoders.tokens import UNPOOLED, as_float32
from jepa_readability.probes.features import Outcome
from jepa_readability.probes.metrics import auc, merits
from jepa_readability.probes.neighbours import NearestNeighbours
from jepa_readability.probes.ridge import Ridge
from jepa_readability.runtime.errors import InputError, warn

MOST_CLASSES = 1024
_MOST_FOLDED = 16  # Multi-hot labels. The mean over more is steady enough from one fold.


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
    inspects: bool = False,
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
      inspects: whether to look for near copies, and for neighbouring rows that are alike.
    """
    codes = np.asarray(label).astype(int)
    factors, sketcher = {"label": codes}, Sketcher(SKETCH_WIDTH)
    named = {"instance": instance, "subject": subject}
    grouping = Grouping({k: np.asarray(x) for k, x in named.items() if x is not None}, split)

    def blocks() -> Iterator[np.ndarray]:
        for span in spans(len(codes)):
            block = as_float32(features[span])
            if inspects:
                sketcher.add(block)
            yield block

    hashes = np.arange(len(codes)) if copies else rounded_hashes(blocks())
    # A subject of its own for each row says that they are independent.
    if inspects and (subject is None or len(np.unique(subject)) < len(codes)):
        sketches = [sketcher.sketch()]
        is_settled = split is not None or bool(grouping.columns)
        try:
            hashes = copies_among_embeddings(sketches, hashes, factors, is_settled, "subject")
            if not is_settled and sets is None:
                Search(sketches, factors, hashes, "subject", "split").refuse_order()
        except InputError as error:
            warn(str(error))
            return None
    try:
        division = divide(hashes, grouping, factors, MOST_ROWS, seed, embedded=True)
    except InputError:  # The rest of an audit stands without probes, and says why it has none.
        return None

    examples = ProbeSet.of_rows(features, factors, division, {}, seed)
    examples = examples if division.own_test else examples.crossed()
    codes = examples.factors["label"]
    known = is_known(codes)
    folds = [fold.keeping(known) for fold in examples.fits]
    if sets is None:
        factors = {"label": np.full(len(codes), -1)}
        factors["label"][known] = encode(codes[known], codes[known])
    else:
        columns = np.where(known, sets[codes].T, -1).astype(np.int8)
        factors = {str(i): column for i, column in enumerate(columns)}
        folds = folds if len(factors) <= _MOST_FOLDED else folds[:1]
    tested = np.concatenate([fold.test for fold in folds])
    factors = {
        name: y
        for name, y in factors.items()
        if _has_several(y[tested]) and all(_has_several(y[fold.train]) for fold in folds)
    }
    usable = 0 < _classes(factors) <= MOST_CLASSES
    return examples._replace(factors=factors, folds=folds) if usable else None


def _has_several(codes: np.ndarray) -> bool:
    return len(np.unique(codes)) > 1


def _classes(factors: Any) -> int:
    """The number of classes, or of multi-hot labels."""
    return int(factors["label"].max()) + 1 if "label" in factors else len(factors)


def linear_probe(examples: ProbeSet | None, seed: int = 0) -> ProbeResult | None:
    """The default probe, and as a control its first fold on shuffled labels."""
    if examples is None:
        return None
    features, folds = _features(examples), examples.folds
    order, learned = np.arange(examples.size), np.unique(np.concatenate([x.train for x in folds]))
    order[learned] = np.random.default_rng([seed, 1]).permutation(learned)
    factors = {name: y[order] for name, y in examples.factors.items()}
    is_enough = all(_has_several(y[folds[0].test]) for y in factors.values())
    shuffled = examples._replace(factors=factors, folds=folds[:1] if is_enough else folds)

    real, control = (Ridge().outcomes(features, x) for x in (examples, shuffled))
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
    train, probe = examples.folds[0].train, NearestNeighbours()
    outcomes = probe.outcomes(_features(examples), examples)
    if "label" in examples.factors:
        sizes = np.bincount(examples.factors["label"][train], minlength=_classes(examples.factors))
    else:
        sizes = np.array([y[train].sum(dtype=int) for y in examples.factors.values()])
    return KnnResult(
        *_accuracies(outcomes),
        _majority(examples),
        min(probe.neighbours, len(train)),
        test_rows=len(outcomes[0].truth),
        class_rows=float(np.median(sizes)),
    )  # type: ignore[misc]


def _features(examples: ProbeSet) -> dict[str, np.ndarray]:
    return {UNPOOLED: as_float32(examples.inputs[:])}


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
        assert outcome.prediction.balanced is not None
        shares = special.log_softmax(outcome.prediction.balanced, 1)
        areas += [auc(outcome.truth == k, shares[:, k]) for k in np.unique(outcome.truth)]
    return float(np.mean(areas))


def _majority(examples: ProbeSet) -> float:
    return _accuracies(Ridge().outcomes({UNPOOLED: np.ones((examples.size, 1), "f")}, examples))[0]
