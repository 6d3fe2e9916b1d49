"""A scikit-learn estimator as a probe."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from jepa_readability.data.factors import Factors, is_class
from jepa_readability.data.source import ProbeSet
from jepa_readability.data.statistics import Splits
from jepa_readability.encoders.layers import Pooled
from jepa_readability.probes.features import Outcome
from jepa_readability.probes.metrics import Prediction
from jepa_readability.probes.per_image import ImageProbe
from jepa_readability.runtime.errors import blaming, require
from jepa_readability.runtime.options import option


def is_estimator(thing: object) -> bool:
    """A pipeline has `predict` only if its last step does."""
    return all(callable(getattr(thing, method, None)) for method in ("fit", "predict"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimator(ImageProbe):
    """Fits a fresh copy of `estimator` to each factor, on the training rows.

    Attributes:
      seed: becomes each `random_state` that the estimator leaves unset, so that a score repeats.
      labels: by factor, the classes' names by code. The estimator meets those, which arguments such
        as `class_weight` refer to.
    """

    validates: ClassVar[bool] = False
    estimator: Any
    seed: int = 0
    labels: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def name(self) -> str:  # type: ignore[override]
        return type(self.estimator).__name__

    @property
    def side_by_side(self) -> bool:
        return False

    def check(self, factors: Factors, rows: int) -> None:
        from sklearn import base  # It takes a second to import.

        if not isinstance(self.estimator, base.BaseEstimator):
            return
        for name, y in factors.items():
            if is_class(y):
                fits = not base.is_regressor(self.estimator)
                fault = (
                    f"is read as classes. Give a classifier, or name it in {option('data.numbers')}"
                )
            else:
                fits = not base.is_classifier(self.estimator)
                fault = (
                    f"is read as a number. Give a regressor, or name it in {option('data.classes')}"
                )
            require(fits, f"{self.name} can't fit the factor {name}, which {fault}.")

    def outcomes(self, features: Pooled, examples: ProbeSet) -> list[Outcome]:
        # scikit-learn takes no fractions for classes.
        labels = {
            k: x for k, x in examples.classes.items() if x.dtype.kind != "f" or not (x % 1).any()
        }
        return ImageProbe.outcomes(dataclasses.replace(self, labels=labels), features, examples)

    def predict(
        self, features: np.ndarray, factors: Factors, splits: Splits
    ) -> dict[str, Prediction]:
        predictions = {}
        for name, y in factors.items():
            # Copies, since an estimator may work in place.
            train, test = np.array(features[splits.train]), features[splits.test]
            labels = self.labels.get(name)
            taught = y[splits.train].copy() if labels is None else labels[y[splits.train]]
            with blaming(f"{self.name} failed on the factor {name}"):
                model = self._fresh()
                model.fit(train, taught)
                plain = np.asarray(model.predict(test.copy())).reshape(len(test))
                is_binary = is_class(y) and y.max() == 1
                ranking = _ranking(model, test.copy()) if is_binary else None
            if labels is not None:
                plain = pd.Index(labels).get_indexer(pd.Index(plain))
            predictions[name] = Prediction(plain, ranking=ranking)
        return predictions

    def _fresh(self) -> Any:
        from sklearn.base import clone

        model = clone(self.estimator, safe=False)
        parameters = model.get_params() if hasattr(model, "get_params") else {}
        unset = [k for k, x in parameters.items() if k.endswith("random_state") and x is None]
        return model.set_params(**dict.fromkeys(unset, self.seed)) if unset else model


def _ranking(model: Any, features: np.ndarray) -> np.ndarray | None:
    """What scikit-learn's `roc_auc` scorer would rank the rows by."""
    if hasattr(model, "decision_function"):
        return np.asarray(model.decision_function(features))
    if hasattr(model, "predict_proba"):
        return np.asarray(model.predict_proba(features))[:, -1]
    return None
