"""What all probes of whole images share: choosing the pooling, and scoring the predictions."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jepa_readability.data.factors import Factors, is_class, is_known, is_uneven
from jepa_readability.data.source import ProbeSet
from jepa_readability.data.statistics import Splits
from jepa_readability.encoders.layers import Pooled
from jepa_readability.encoders.tokens import POOLINGS, UNPOOLED
from jepa_readability.probes.features import FeatureProbe, Outcome, Scores
from jepa_readability.probes.metrics import Prediction, merits, scores
from jepa_readability.runtime.errors import require, require_choice, type_name
from jepa_readability.runtime.options import option

_ROUNDING = 1e-6  # Relative differences that float32 arithmetic alone can make.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageProbe(FeatureProbe):
    """Scores a subclass's `predict`: R² for a number and accuracy for a class, with intervals.

    Attributes:
      events: the most examples to use, apart from a test split of your own.
      pooling: how tokens become one vector: `mean`, `class`, `pooler`, `grid2` or `grid`. With
        `auto` the validation split chooses, for each factor.

    Examples:
      >>> class FirstColumn(jr.probes.ImageProbe):
      ...     def predict(self, features, factors, splits):
      ...         return {name: features[splits.test, 0] for name in factors}
      >>> z = np.random.default_rng(0).normal(size=(120, 4))
      >>> print(jr.score(z, {"y": z[:, 0]}, probe=FirstColumn()).table.score[0].round(3))
      1.0
    """

    pooling: str = "auto"

    def __post_init__(self) -> None:
        require_choice(option("probe.pooling"), self.pooling, POOLINGS)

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
                "pooling": outcome.pooling,
                "uneven": outcome.uneven,
                "missing": int(np.sum(~is_known(examples.factors[outcome.target]))),
            }
            for metric, score in scores(outcome.truth, outcome.prediction, outcome.groups).items():
                rows.append({"target": outcome.target, **score._asdict(), "metric": metric} | about)
        return Scores(rows, outcomes)

    def constant(self, examples: ProbeSet) -> Scores:
        count = examples.splits.test.stop
        ones = np.ones((count, 1) if self.reads else (count, 1, 1), np.float32)
        rows, outcomes = self.score({UNPOOLED: ones}, examples)
        return Scores([row | {"collapsed": False} for row in rows], outcomes)

    def outcomes(self, features: Pooled, examples: ProbeSet) -> list[Outcome]:
        """Each factor's test predictions, under the pooling that does best in validation."""
        found = {}
        for factors, splits in _by_known_rows(examples.factors, examples.splits):
            places = np.arange(examples.splits.test.stop)[splits.test]
            groups = None if examples.groups is None else examples.groups[places]
            for name, (pooling, prediction) in self._best(features, factors, splits).items():
                y = factors[name]
                found[name] = Outcome(
                    name, pooling, places, y[places], prediction, groups, is_uneven(y)
                )
        return [found[name] for name in examples.factors]

    def _best(
        self, features: Pooled, factors: Factors, splits: Splits
    ) -> dict[str, tuple[str, Prediction]]:
        numbers = np.arange(len(next(iter(factors.values()))))
        self.check(factors, len(numbers[splits.train]))
        if len(features) == 1:
            ((pooling, x),) = features.items()
            predictions = self._predictions(x, factors, splits)
            return {name: (pooling, prediction) for name, prediction in predictions.items()}

        # One fit predicts the validation rows, and after them the test rows.
        validation = numbers[splits.validation]
        both = splits._replace(test=np.concatenate([validation, numbers[splits.test]]))
        validating, testing = slice(len(validation)), slice(len(validation), None)
        tried = {pooling: self._predictions(x, factors, both) for pooling, x in features.items()}
        best = {}
        for name, y in factors.items():
            merit = {
                pooling: merits(y[validation], found[name].take(validating), is_uneven(y)).mean()
                for pooling, found in tried.items()
            }
            pooling = max(merit, key=merit.__getitem__)
            best[name] = pooling, tried[pooling][name].take(testing)
        return best

    def _predictions(
        self, x: np.ndarray, factors: Factors, splits: Splits
    ) -> dict[str, Prediction]:
        if not varies(x[splits.train]).any():
            return constant_guess(factors, splits)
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
    factors: Mapping[str, np.ndarray], splits: Splits
) -> Iterator[tuple[Factors, Splits]]:
    """The factors that have values in the same rows, each time with the splits of those rows."""
    alike: dict[bytes, Factors] = {}
    for name, y in factors.items():
        alike.setdefault(is_known(y).tobytes(), {})[name] = y
    for some in alike.values():
        name = next(iter(some))
        known = is_known(some[name])
        own = Splits(*(np.arange(len(known))[split][known[split]] for split in splits))
        require(
            all(map(len, own)),
            f"The factor {name} has too few values for each split to get some. Leave it out of "
            f"{option('data.factors')}.",
        )
        yield some, splits if known.all() else own


def constant_guess(factors: Factors, splits: Splits) -> dict[str, Prediction]:
    """The train split's mean, or its commonest class."""
    guesses = {}
    for name, y in factors.items():
        count = len(y[splits.test])
        if is_class(y):
            commonest = np.bincount(y[splits.train]).argmax()
            guesses[name] = Prediction(np.full(count, commonest), np.zeros((count, y.max() + 1)))
        else:
            guesses[name] = Prediction(np.full(count, y[splits.train].mean()))
    return guesses


def varies(features: np.ndarray) -> np.ndarray:
    """Which columns differ between rows by more than rounding."""
    low, high = features.min(0), features.max(0)
    return high - low > _ROUNDING * np.maximum(np.abs(low), np.abs(high))
