"""How good a probe's predictions are, with 95% intervals that count groups and not rows."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special  # `stats` takes half a second to import.

from jepa_readability.data.factors import is_class
from jepa_readability.data.statistics import ALPHA, Score, bootstrap, class_weights

_Z = -special.ndtri(ALPHA / 2)
# Folds share their training rows, so their errors go together, and a score varies more than its
# rows alone would say. This factor on the variance is from `experiments.scores.intervals`.
_CROSSED = 1.3
_CROSSED_R2 = 1.8  # Accuracy needs less, since its interval is already on the safe side.
Statistic = Callable[[np.ndarray], float]  # Of how often each row is counted.


class Prediction(NamedTuple):
    """What a probe says of each row.

    Attributes:
      plain: a number or a class.
      balanced: (rows, classes), each class's score if all were equally common.
      ranking: of two classes, a score that is higher for the second, if `balanced` doesn't say.
    """

    plain: np.ndarray
    balanced: np.ndarray | None = None
    ranking: np.ndarray | None = None

    @classmethod
    def of_shares(cls, shares: np.ndarray, train: np.ndarray) -> "Prediction":
        """From each class's share (rows, classes), as learned from the classes `train`."""
        balanced = shares / np.bincount(train, minlength=shares.shape[1]).clip(1)
        return cls(shares.argmax(1), balanced / balanced.sum(1)[:, None])

    @classmethod
    def of_logits(cls, logits: np.ndarray, train: np.ndarray) -> "Prediction":
        """Likewise from the shares' logarithms, which rank even the rows that are certain."""
        counts = np.bincount(train, minlength=logits.shape[1])
        logits = np.where(counts > 0, logits, np.finfo(np.float32).min)
        return cls(logits.argmax(1), logits - np.log(counts.clip(1)))

    @classmethod
    def joined(cls, parts: Sequence["Prediction"]) -> "Prediction":
        """One after another. A field that any of them lacks is left out."""
        fields = zip(*parts, strict=True)
        return cls._make(
            None if any(x is None for x in own) else np.concatenate(own) for own in fields
        )

    @property
    def binary_ranking(self) -> np.ndarray | None:
        if self.balanced is not None and self.balanced.shape[1] == 2:
            return self.balanced[:, 1] - self.balanced[:, 0]
        return self.ranking

    @property
    def balanced_class(self) -> np.ndarray:
        return self.plain if self.balanced is None else self.balanced.argmax(1)


class Sampling(NamedTuple):
    """How the scored rows depend on each other.

    Attributes:
      groups: each row's. Intervals resample these.
      fits: the number of the fit that predicted each row.
      drawn: whether each fit learned from a few rows that were drawn for it.
    """

    groups: np.ndarray
    fits: np.ndarray
    drawn: bool = False

    @classmethod
    def of_one_fit(cls, groups: np.ndarray) -> "Sampling":
        return cls(groups, np.zeros(len(groups), int))

    @property
    def is_crossed(self) -> bool:
        """Whether each fit learned from the rows that the others were tested on."""
        return not self.drawn and bool(np.ptp(self.fits))

    def margin_of_draws(self, statistic: Statistic) -> float:
        """Half a 95% interval for the mean over the draws of training rows, by the jackknife."""
        if not self.drawn:
            return 0
        without = [statistic(1.0 * (self.fits != fit)) for fit in np.unique(self.fits)]
        count = len(without)
        return float(np.sqrt(np.var(without) * (count - 1)) * critical_t(count))


def leading_metric(truth: np.ndarray, uneven: bool) -> str:
    if not is_class(truth):
        return "r2"
    return "balanced_accuracy" if uneven else "accuracy"


def merits(truth: np.ndarray, prediction: Prediction, uneven: bool) -> np.ndarray:
    """Each row's part in the `leading_metric`, which is their mean."""
    if not is_class(truth):
        return 1 - np.square(prediction.plain - truth) / (truth.var() or 1)
    if uneven:
        return class_weights(truth) * (prediction.balanced_class == truth)
    return (prediction.plain == truth).astype(float)


def scores(
    truth: np.ndarray, prediction: Prediction, sampling: Sampling | None = None
) -> dict[str, Score]:
    """R² for a number. For a class, accuracy and balanced accuracy, and with two also the AUC."""
    sampling = sampling or Sampling.of_one_fit(np.arange(len(truth)))
    sampling = sampling._replace(groups=np.unique(sampling.groups, return_inverse=True)[1])
    if not is_class(truth):
        return {"r2": _r2(truth, prediction.plain, sampling)}

    right = prediction.plain == truth
    found = {"accuracy": _share(lambda n: n @ right / n.sum(), np.ones(len(truth)), sampling)}
    has_several = np.ptp(truth) > 0
    weights = class_weights(truth)
    recall = _mean_recall(truth, prediction.balanced_class == truth)
    found["balanced_accuracy"] = _share(recall, weights, sampling) if has_several else Score(None)
    if (ranking := prediction.binary_ranking) is not None:
        area = _area(truth == 1, ranking)
        # By chance its variance is (1/n₀ + 1/n₁) / 12, and balanced accuracy's a sixteenth.
        found["auc"] = _share(area, weights, sampling, 12 / 16) if has_several else Score(None)
    return found


def auc(positive: np.ndarray, score: np.ndarray) -> float:
    return _area(positive, score)(np.ones(len(score)))


def _mean_recall(truth: np.ndarray, right: np.ndarray) -> Statistic:
    def statistic(counts: np.ndarray) -> float:
        rows, hits = np.bincount(truth, counts), np.bincount(truth, counts * right)
        return float(np.mean(hits[rows > 0] / rows[rows > 0]))

    return statistic


def _area(positive: np.ndarray, score: np.ndarray) -> Statistic:
    """The chance that a positive row outscores a negative one. Ties count half."""
    levels = np.unique(score, return_inverse=True)[1]

    def statistic(counts: np.ndarray) -> float:
        yes, no = np.bincount(levels, counts * positive), np.bincount(levels, counts * ~positive)
        pairs = yes.sum() * no.sum()
        return float(yes @ (np.cumsum(no) - no / 2) / pairs) if pairs else np.nan

    return statistic


def _margin(statistic: Statistic, groups: np.ndarray) -> float:
    """Half a 95% interval from resampling groups, widened by Student's t where they are few."""
    count = groups.max() + 1
    if count < 2:
        return np.inf
    low, high = bootstrap(lambda at: statistic(np.bincount(at, minlength=count)[groups]), count)
    return (high - low) / 2 * critical_t(count) / _Z * np.sqrt(count / (count - 1))


def _share(
    statistic: Statistic, weights: np.ndarray, sampling: Sampling, worth: float = 1
) -> Score:
    """A weighted share, with Clopper and Pearson's interval for its effective number of rows.

    That number follows from the bootstrap's variance (Korn and Graubard, 1998), and lies between
    the effective numbers of groups and of rows.
    """
    groups = sampling.groups
    p = float(statistic(np.ones(len(groups))))
    fewest, most = (worth * w.sum() ** 2 / (w @ w) for w in (np.bincount(groups, weights), weights))
    n = fewest
    if groups.max() + 1 < len(groups) and (margin := _margin(statistic, groups)) > 0:
        n = np.clip(p * (1 - p) * (_Z / margin) ** 2, fewest, most)
    if sampling.is_crossed:
        n /= _CROSSED
    if 0 < p < 1 and (margin := sampling.margin_of_draws(statistic)) > 0:
        n = 1 / (1 / n + (margin / _Z) ** 2 / (p * (1 - p)))
    low = special.betaincinv(p * n, (1 - p) * n + 1, ALPHA / 2) if p > 0 else 0
    high = special.betaincinv(p * n + 1, (1 - p) * n, 1 - ALPHA / 2) if p < 1 else 1
    return Score(p, float(low), float(high))


def _r2(truth: np.ndarray, prediction: np.ndarray, sampling: Sampling) -> Score:
    """1 − Σ (ŷ − y)² / Σ (y − ȳ)². Its interval is symmetric in the logarithm of that ratio."""
    if not np.ptp(truth):
        return Score(None)
    y = (truth - truth.mean()) / np.ptp(truth)
    errors = np.square((prediction - truth) / np.ptp(truth))

    def log_ratio(counts: np.ndarray) -> float:
        spread = counts @ y**2 - (counts @ y) ** 2 / counts.sum()
        return float(np.log(max(counts @ errors, 1e-300) / spread)) if spread > 1e-12 else np.nan

    middle, margin = log_ratio(np.ones(len(y))), _margin(log_ratio, sampling.groups)
    if sampling.is_crossed:
        margin *= np.sqrt(_CROSSED_R2)
    ends = (1 - np.exp([middle, middle + margin, middle - margin])).tolist()
    return Score(*ends) if np.isfinite(margin) else Score(ends[0])


def critical_t(count: int) -> float:
    """The standard errors in half of a 95% interval for the mean of `count` values."""
    return float(special.stdtrit(count - 1, 1 - ALPHA / 2))
