"""What all probes of whole images share: folds, the choice of pooling, and the scores."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from jepa_readability.data.factors import Factors, is_class, is_known, is_uneven
from jepa_readability.data.folds import Fold, few_shot
from jepa_readability.data.source import ProbeSet
from jepa_readability.data.statistics import Splits
from jepa_readability.encoders.layers import Pooled
from jepa_readability.encoders.tokens import POOLINGS, UNPOOLED
from jepa_readability.probes.features import FeatureProbe, Outcome, Scores
from jepa_readability.probes.metrics import Prediction, Sampling, merits, scores
from jepa_readability.probes.regression import varies
from jepa_readability.runtime import devices
from jepa_readability.runtime.errors import require, require_choice, require_whole, type_name
from jepa_readability.runtime.options import option

_LARGEST_FOLDED = 4096  # Of rows and of features. Past it in both, six fits would take too long.


class Choice(NamedTuple):
    """One fit's prediction of one factor, and the pooling that it read."""

    pooling: str
    prediction: Prediction


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageProbe(FeatureProbe):
    """Scores a subclass's `predict`: R² for a number and accuracy for a class, with intervals.

    Attributes:
      events: the most examples to use, apart from a test split of your own.
      pooling: how tokens become one vector: `mean`, `class`, `pooler`, `grid2` or `grid`. With
        `auto`, held-out training rows choose, for each factor.
      shots: if positive, it learns from this many rows of each class, and averages over draws.
      validates: whether `predict` needs `splits.validation`. If not, that is empty, and
        `splits.train` has every row that may be learned from.

    Examples:
      >>> class FirstColumn(jr.probes.ImageProbe):
      ...     def predict(self, features, factors, splits):
      ...         return {name: features[splits.test, 0] for name in factors}
      >>> z = np.random.default_rng(0).normal(size=(120, 4))
      >>> print(jr.score(z, {"y": z[:, 0]}, probe=FirstColumn()).table.score[0].round(3))
      1.0
    """

    validates: ClassVar[bool] = True
    pooling: str = "auto"
    shots: int = 0

    def __post_init__(self) -> None:
        require_choice(option("probe.pooling"), self.pooling, POOLINGS)
        require_whole(option("shots"), self.shots, 0, 10**6)
        require(
            not (self.shots and self.validates and self.is_built_in),
            f"The {self.title} probe needs labelled rows to validate on, which "
            f"{option('shots')} doesn't allow. Use ridge or knn.",
        )

    @property
    def reads(self) -> str | None:
        return self.pooling

    def predict(self, features: np.ndarray, factors: Factors, splits: Splits) -> Mapping[str, Any]:
        """Each factor's predictions for `splits.test`, from features (examples, width)."""
        raise NotImplementedError(f"{type(self).__name__} must define predict.")

    def check(self, factors: Factors, rows: int) -> None:
        """Refuses these factors, or this many training rows, if they can't be probed."""

    def score(self, features: Pooled, examples: ProbeSet) -> Scores:
        """A row for each factor and metric."""
        outcomes = self.outcomes(features, examples)
        collapsed = not any(varies(x).any() for x in features.values())
        rows = []
        for outcome in outcomes:
            about = {
                "collapsed": collapsed,
                "pooling": Counter(outcome.poolings).most_common(1)[0][0],
                "uneven": outcome.uneven,
                "missing": int(np.sum(~is_known(examples.factors[outcome.target]))),
            }
            for metric, score in scores(
                outcome.truth, outcome.prediction, outcome.sampling
            ).items():
                rows.append({"target": outcome.target, **score._asdict(), "metric": metric} | about)
        return Scores(rows, outcomes)

    def constant(self, examples: ProbeSet) -> Scores:
        count = examples.size
        ones = np.ones((count, 1) if self.reads else (count, 1, 1), np.float32)
        rows, outcomes = self.score({UNPOOLED: ones}, examples)
        return Scores([row | {"collapsed": False} for row in rows], outcomes)

    def outcomes(self, features: Pooled, examples: ProbeSet) -> list[Outcome]:
        """Each factor's predictions, of the test rows of one fold after another."""
        folds = examples.fits
        if min(examples.size, max(x.shape[-1] for x in features.values())) > _LARGEST_FOLDED:
            folds = folds[:1]
        if self.shots:  # No labels are left to choose by, so it reads the model's own summary.
            own = next((key for key in ("class", "mean") if key in features), next(iter(features)))
            features = {own: features[own]}
        groups = np.arange(examples.size) if examples.groups is None else examples.groups

        found = {}
        for factors, fits in self._fits(examples, folds):
            self.check(factors, min(len(fold.train) for fold in fits))
            chosen = self._each_fold(features, factors, fits)
            places = np.concatenate([fold.test for fold in fits])
            numbers = np.repeat(np.arange(len(fits)), [len(fold.test) for fold in fits])
            sampling = Sampling(groups[places], numbers, drawn=self.shots > 0)
            for name, y in factors.items():
                poolings, parts = zip(*(choices[name] for choices in chosen), strict=True)
                found[name] = Outcome(
                    name,
                    poolings,
                    places,
                    y[places],
                    Prediction.joined(parts),
                    sampling,
                    is_uneven(y),
                )
        return [found[name] for name in examples.factors]

    def _fits(
        self, examples: ProbeSet, folds: Sequence[Fold]
    ) -> Iterator[tuple[Factors, list[Fold]]]:
        """The factors that can share their fits, each time with the folds of those."""
        for factors, known in _by_known_rows(examples.factors, folds, self.validates):
            if not self.shots:
                yield factors, known
                continue
            for name, y in factors.items():
                draws = few_shot(known, name, y, self.shots, examples.user_rows, examples.seed)
                yield {name: y}, list(draws)

    def _each_fold(
        self, features: Pooled, factors: Factors, folds: list[Fold]
    ) -> list[dict[str, Choice]]:
        def choose(fold: Fold) -> dict[str, Choice]:
            return self.choose(features, factors, fold)

        if len(folds) == 1 or not self.side_by_side:
            return list(map(choose, folds))
        with threadpool_limits(1, "blas"):  # Its own threads would fight these for the cores.
            return list(devices.on_threads(choose, folds))

    @property
    def side_by_side(self) -> bool:
        """Whether folds may be fitted on threads, which a user's code may not expect."""
        return self.is_built_in

    def choose(self, features: Pooled, factors: Factors, fold: Fold) -> dict[str, Choice]:
        """Each factor's prediction of `fold.test`, under the pooling that validates best."""
        best = dict.fromkeys(factors, next(iter(features)))
        if len(features) > 1 and fold.tuning:
            merit = {key: self._validated(x, factors, fold) for key, x in features.items()}
            best = {name: max(merit, key=lambda key: merit[key][name]) for name in factors}
        chosen: dict[str, Choice] = {}
        for pooling in dict.fromkeys(best.values()):
            own = {name: y for name, y in factors.items() if best[name] == pooling}
            predictions = self._predictions(features[pooling], own, fold)
            chosen |= {name: Choice(pooling, predictions[name]) for name in own}
        return chosen

    def _validated(self, x: np.ndarray, factors: Factors, fold: Fold) -> dict[str, float]:
        """A probe that validates by itself is slow, and gets only the first pair of `tuning`."""
        pairs = fold.tuning[:1] if self.validates else fold.tuning
        found = [self._predictions(x, factors, Fold(*pair, tuning=[pair])) for pair in pairs]
        rows = np.concatenate([held for _, held in pairs])
        joined = {name: Prediction.joined([each[name] for each in found]) for name in factors}
        return {
            name: merits(y[rows], joined[name], is_uneven(y)).mean() for name, y in factors.items()
        }

    def _predictions(self, x: np.ndarray, factors: Factors, fold: Fold) -> dict[str, Prediction]:
        if not varies(x[fold.train]).any():
            return constant_guess(factors, fold)
        if self.validates and fold.tuning:
            splits = Splits(*fold.tuning[0], fold.test)
        else:
            splits = Splits(fold.train, fold.train[:0], fold.test)
        if self.is_built_in:
            found = self.predict(x, factors, splits)
        else:  # A user's probe may change its arguments, which the next probe shares.
            found = self.predict(x.copy(), copy.deepcopy(factors), splits)
        require(
            isinstance(found, Mapping) and found.keys() >= factors.keys(),
            f"{type_name(self)}.predict must return a dict with each factor's predictions.",
        )
        predictions = {}
        for name, y in factors.items():
            own = found[name]
            predictions[name] = own if isinstance(own, Prediction) else Prediction(np.asarray(own))
            count = len(y[splits.test])
            whole = predictions[name].plain.shape == (count,)
            require(whole, f"A probe must predict {count} test rows.")
        return predictions


def _by_known_rows(
    factors: Mapping[str, np.ndarray], folds: Sequence[Fold], validates: bool
) -> Iterator[tuple[Factors, list[Fold]]]:
    """The factors that have values in the same rows, each time with the folds of those rows."""
    alike: dict[bytes, Factors] = {}
    for name, y in factors.items():
        alike.setdefault(is_known(y).tobytes(), {})[name] = y
    for some in alike.values():
        name = next(iter(some))
        own = [fold.keeping(is_known(some[name])) for fold in folds]
        own = [fold for fold in own if len(fold.test)]
        require(
            own and all(len(fold.train) and (fold.tuning or not validates) for fold in own),
            f"The factor {name} has too few values for each split to get some. Leave it out of "
            f"{option('data.factors')}.",
        )
        yield some, own


def constant_guess(factors: Factors, fold: Fold) -> dict[str, Prediction]:
    """The training rows' mean, or their commonest class."""
    guesses, count = {}, len(fold.test)
    for name, y in factors.items():
        if is_class(y):
            commonest = np.bincount(y[fold.train]).argmax()
            guesses[name] = Prediction(np.full(count, commonest), np.zeros((count, y.max() + 1)))
        else:
            guesses[name] = Prediction(np.full(count, y[fold.train].mean()))
    return guesses
