"""One encoder's predictions of one factor, and the paired test between two encoders'."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import special

from jepa_readability.data.source import ProbeSet
from jepa_readability.probes.features import Outcome
from jepa_readability.probes.metrics import Sampling, critical_t, leading_metric, merits


class Predicted(NamedTuple):
    """Each array has an entry for each test row that has a value of the factor, fit by fit."""

    setting: str
    layer: int | None
    amplitude: float | None
    target: str
    metric: str  # The one that leads.
    rows: np.ndarray  # Their places in the user's data.
    truth: np.ndarray
    prediction: np.ndarray
    merits: np.ndarray  # Their mean is the score by `metric`.
    sampling: Sampling

    @classmethod
    def of(cls, where: Mapping[str, Any], outcome: Outcome, examples: ProbeSet) -> Self:
        rows = outcome.places if examples.rows is None else examples.rows[outcome.places]
        truth, prediction = outcome.truth, outcome.prediction.plain
        if (names := examples.classes.get(outcome.target)) is not None:
            truth, prediction = names[truth], _named(prediction, names)
        return cls(
            setting=where["setting"],
            layer=where.get("layer"),
            amplitude=where.get("amplitude"),
            target=outcome.target,
            metric=leading_metric(outcome.truth, outcome.uneven),
            rows=rows,
            truth=truth,
            prediction=prediction,
            merits=merits(outcome.truth, outcome.prediction, outcome.uneven),
            sampling=outcome.sampling,
        )

    def frame(self) -> pd.DataFrame:
        order = np.argsort(self.rows, kind="stable")
        columns = {key: getattr(self, key) for key in ("setting", "layer", "amplitude", "target")}
        columns |= {"row": self.rows[order], "fit": self.sampling.fits[order]}
        columns |= {"truth": self.truth[order], "prediction": self.prediction[order]}
        return pd.DataFrame(columns).astype({"layer": "Int64", "amplitude": float})


def _named(codes: np.ndarray, names: np.ndarray) -> np.ndarray:
    """None for anything that a user's probe gives and that is no class."""
    valid = np.isin(codes, np.arange(len(names)))
    named = names[np.where(valid, codes, 0).astype(int)]
    return named if valid.all() else np.where(valid, named.astype(object), np.array(None))


# As `metrics._CROSSED`. More of a difference than of a score comes from the training rows.
_CROSSED = 1.5


class Difference(NamedTuple):
    difference: float
    low: float
    high: float
    p_value: float


def paired_difference(first: Predicted, second: Predicted) -> Difference:
    """The first's score less the second's, by a paired t-test in which a group counts once.

    The standard error is the cluster-robust one (Liang and Zeger, 1986). Where each row is a group
    of its own, this is Student's paired test, which is widened for folds and for draws of shots.
    """
    shared = min(len(first.merits), len(second.merits))  # Very wide features meet only one fold.
    differences = first.merits[:shared] - second.merits[:shared]
    sampling = min(first.sampling, second.sampling, key=lambda x: len(x.fits))
    mean = float(differences.mean())
    _, codes = np.unique(sampling.groups, return_inverse=True)
    count = codes.max() + 1
    if count < 2:
        return Difference(mean, np.nan, np.nan, np.nan)
    sums = np.bincount(codes, differences - mean)
    error = float(np.sqrt(sums @ sums * count / (count - 1)) / len(differences))
    critical = critical_t(count)
    if sampling.is_crossed:
        error *= np.sqrt(_CROSSED)
    of_draws = sampling.margin_of_draws(lambda n: n @ differences / n.sum())
    error = float(np.hypot(error, of_draws / critical))
    margin = error * critical
    if error > 0:
        p_value = 2 * special.stdtr(count - 1, -abs(mean) / error)
    else:  # Every group agrees, so this is the sign test.
        p_value = 2.0 ** (1 - count) if mean else 1
    return Difference(mean, mean - margin, mean + margin, float(p_value))
