"""The default probe: ridge regression, with its penalty and scaling chosen on held-out rows."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from scipy import sparse

from jepa_readability.data.factors import Factors, is_class
from jepa_readability.data.folds import Fold
from jepa_readability.data.statistics import Splits
from jepa_readability.encoders.layers import Pooled
from jepa_readability.probes.classes import discriminant, refit_to_residuals, sharpness
from jepa_readability.probes.metrics import Prediction
from jepa_readability.probes.per_image import Choice, ImageProbe, constant_guess
from jepa_readability.probes.regression import PENALTIES, Fit, HeldOut, regress, scalings
from jepa_readability.runtime.errors import require_range

_MOST_OUTPUTS = 4096
_MOST_LEFT_OUT = 2000  # Rows, each in its turn.
_PENALTY_OF_ONE_SHOT = 10.0
_FEWEST_FOR_MEANS = 4  # Rows for each class.
_FEWEST_TO_REFIT = 10  # Likewise. On fewer, discriminant analysis does as well.
_MOST_TO_REFIT = 5e8  # Rows × directions × outputs, which is the cost of a step.


class Ridge(ImageProbe):
    """Regresses each number, and each class's indicator, on the features.

    For each factor, the least squared error on held-out training rows chooses the pooling, the
    penalty, and whether the columns are standardised. `probes.classes` then decides the classes.
    """

    name: ClassVar[str] = "ridge"
    validates: ClassVar[bool] = False

    def check(self, factors: Factors, rows: int) -> None:
        outputs = sum(y.max() + 1 if is_class(y) else 1 for y in factors.values())
        require_range("The number of classes and numbers to probe", outputs, 1, _MOST_OUTPUTS)

    def predict(
        self, features: np.ndarray, factors: Factors, splits: Splits
    ) -> dict[str, Prediction]:
        readings = _read(features, factors, Fold.of_splits(splits, len(features)))
        return {name: reading.prediction() for name, reading in readings.items()}

    def choose(self, features: Pooled, factors: Factors, fold: Fold) -> dict[str, Choice]:
        if type(self).predict is not Ridge.predict:  # A subclass of the user's.
            return super().choose(features, factors, fold)
        tried = {pooling: _read(x, factors, fold) for pooling, x in features.items()}
        best = {name: min(tried, key=lambda key: tried[key][name].error) for name in factors}
        return {name: Choice(key, tried[key][name].prediction()) for name, key in best.items()}


class _Reading(NamedTuple):
    """One factor's regression, under the penalty and the scaling that did best."""

    x: np.ndarray
    y: np.ndarray
    fold: Fold
    fit: Fit
    penalty: float
    error: float
    judged: np.ndarray  # The rows that were held out to choose,
    outputs: np.ndarray  # and what was predicted for them.
    may_refit: bool

    def prediction(self) -> Prediction:
        if not self.fit.variances.any():
            return constant_guess({"": self.y}, self.fold)[""]
        outputs = self.fit.predict(self.x[self.fold.test], self.penalty)
        if not is_class(self.y):
            origin, unit = _units(self.y[self.fold.train])
            return Prediction(origin + unit * outputs[:, 0])

        both = self._likelihoods(np.concatenate([self.outputs, outputs]))
        held_out, likelihoods = np.split(both, [len(self.judged)])
        with np.errstate(divide="ignore"):
            prior = np.log(self.fit.mean)
        factor = sharpness(held_out, self.y[self.judged], prior)
        right = (factor * held_out + prior).argmax(1) == self.y[self.judged]
        logits = self._refitted(right)
        if logits is None:
            logits = factor * likelihoods + prior
        return Prediction.of_logits(logits, self.y[self.fold.train])

    def _likelihoods(self, outputs: np.ndarray) -> np.ndarray:
        fit, train = self.fit, self.fold.train
        likelihoods, seen = discriminant(fit, self.penalty, outputs), fit.mean > 0
        if len(train) >= min(_FEWEST_FOR_MEANS * seen.sum(), self.x.shape[1]):
            return likelihoods
        # The mean of a few wide rows is mostly noise, whose length sways a discriminant. So the
        # regression's own outputs get a say, and the more so the fewer the rows.
        fitted = fit.predict(self.x[train], self.penalty)
        wide = discriminant(fit, self.penalty, fitted)[:, seen].std(1).mean()
        narrow = (fitted - fit.mean)[:, seen].std(1).mean()
        say = _FEWEST_FOR_MEANS * seen.sum() / len(train)
        return likelihoods + say * (outputs - fit.mean) * wide / (narrow or 1)

    def _refitted(self, right: np.ndarray) -> np.ndarray | None:
        """The test logits of `refit_to_residuals`, if clearly more held-out rows are `right`."""
        fit, fold, classes = self.fit, self.fold, len(self.fit.mean)
        has_rows = fold.tuning and len(fold.train) >= _FEWEST_TO_REFIT * classes
        if not (has_rows and self.may_refit) or right.mean() > 0.99:
            return None
        # Sharp borders gain from leaning on the strong directions more than least squares does.
        top = fit.variances.max()
        penalty = min(100 * self.penalty, top)
        spreads = np.sqrt((fit.variances + penalty) * top / (top + penalty))
        axes = np.pad(fit.axes / spreads, [(0, 0), (0, 1)]).astype(np.float32)

        def whitened(rows: np.ndarray) -> np.ndarray:
            """With a last column of ones. The penalty keeps spreads above float32's rounding."""
            x = self.x[rows]
            z = np.subtract(x, fit.centre, out=np.empty(x.shape, np.float32)) @ axes
            z[:, -1] = 1
            return z

        rows = np.union1d(fold.train, self.judged)
        fitted = [np.isin(rows, x) for x in (fold.train, *(pair[0] for pair in fold.tuning))]
        validating = [np.isin(rows, held) for _, held in fold.tuning]
        refit = refit_to_residuals(whitened(rows), self.y[rows], classes, fitted, validating)

        places = np.searchsorted(rows, self.judged)
        compared = np.any(validating, 0)[places]
        gains = (refit.held_out.argmax(1) == self.y[rows])[places].astype(int) - right
        lead, error = gains[compared].sum(), np.sqrt(np.count_nonzero(gains[compared]))
        return whitened(fold.test) @ refit.weights if lead > error else None


def _read(x: np.ndarray, factors: Factors, fold: Fold) -> dict[str, _Reading]:
    columns = [_targets(y, fold.train) for y in factors.values()]
    targets = sparse.hstack(columns, "csr")
    edges = np.cumsum([0, *(each.shape[1] for each in columns)])

    train = x[fold.train]
    centre, scales = scalings(x, train)
    fits = regress(train, targets[fold.train], centre, scales)
    judged, held_out = _held_out(x, targets, fold, fits, scales)
    moments = np.array([sum(part.moments() for part in parts) for parts in held_out])

    may_refit = len(train) * min(train.shape) * edges[-1] <= _MOST_TO_REFIT

    readings = {}
    for (name, y), own in zip(factors.items(), map(slice, edges, edges[1:]), strict=True):
        total = _errors(moments[..., own].sum(-1), is_class(y))
        scaling, penalty = _choice(total, y[fold.train], fold.independent)
        fit = fits[scaling].of_outputs(own)
        outputs = np.concatenate([part.predictions(own, penalty) for part in held_out[scaling]])
        readings[name] = _Reading(x, y, fold, fit, penalty, total.min(), judged, outputs, may_refit)
    return readings


def _errors(moments: np.ndarray, of_classes: bool) -> np.ndarray:
    """Squared errors (scalings, penalties). Classes don't mind that a penalty shrinks outputs."""
    truth, product, guess = moments.swapaxes(0, 1)
    if of_classes:
        size = guess + 1e-20 * truth + 1e-300  # Constant features leave outputs of mere rounding.
        return (truth - product.clip(0) ** 2 / size).clip(0)
    return np.nan_to_num(truth - 2 * product + guess, nan=np.inf).clip(0)


def _choice(errors: np.ndarray, y: np.ndarray, leaves_one_out: bool) -> tuple[int, float]:
    """The scaling and the penalty, from their held-out `errors` (scalings, penalties).

    On few rows a small lead is luck. It then keeps the columns' proportions, since their spreads
    are noisy, and for classes takes the greater penalty, since means beat borders there.
    """
    if is_class(y) and leaves_one_out and np.bincount(y).max() == 1:
        return -1, _PENALTY_OF_ONE_SHOT  # A row that is left out takes its whole class with it.
    luck = 1 + 2 / len(y)
    scaling = 0 if luck * errors[0].min() < errors[-1].min() else -1
    is_as_good = errors[scaling] <= errors[scaling].min() * (luck if is_class(y) else 1)
    return scaling, float(PENALTIES[is_as_good].max())


def _units(y: np.ndarray) -> tuple[float, float]:
    """An origin and a unit for a number, in which its squares neither overflow nor cancel."""
    return y.mean(), np.ptp(y) or 1


def _targets(y: np.ndarray, train: np.ndarray) -> sparse.csr_array:
    if not is_class(y):
        origin, unit = _units(y[train])
        return sparse.csr_array(np.nan_to_num((y - origin) / unit)[:, None].astype(float))
    return sparse.eye_array(y.max() + 1, format="csr")[y]


def _held_out(
    x: np.ndarray,
    targets: sparse.csr_array,
    fold: Fold,
    fits: Sequence[Fit],
    scales: list[np.ndarray],
) -> tuple[np.ndarray, list[list[HeldOut]]]:
    """The rows that judge, and for each scaling its fits without them."""

    def judging(fit: Fit, rows: np.ndarray, fitted: int = 0) -> HeldOut:
        return HeldOut(fit, fit.components(x[rows]), targets[rows].toarray(), fitted)

    if fold.independent or not fold.tuning:
        is_large = len(fold.train) > _MOST_LEFT_OUT
        rows = _some_to_judge(fold) if is_large else fold.train
        return rows, [[judging(fit, rows, len(fold.train))] for fit in fits]

    by_pair = []
    for train, rows in fold.tuning:
        own = fits
        if len(train) < len(fold.train):
            own = regress(x[train], targets[train], x[train].mean(0, np.float64), scales)
        by_pair.append([judging(fit, rows) for fit in own])
    judged = np.concatenate([rows for _, rows in fold.tuning])
    return judged, [list(parts) for parts in zip(*by_pair, strict=True)]


def _some_to_judge(fold: Fold) -> np.ndarray:
    """Evenly spaced among the rows that validate, since the user's may be sorted."""
    rows = np.concatenate([rows for _, rows in fold.tuning] or [fold.train])
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), _MOST_LEFT_OUT)).astype(int)]
