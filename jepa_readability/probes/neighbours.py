"""The probe of nearest neighbours."""

import dataclasses
from typing import ClassVar

import numpy as np

from jepa_readability.data.factors import Factors, is_class
from jepa_readability.data.statistics import Splits, nearest_neighbours, vote
from jepa_readability.probes.metrics import Prediction
from jepa_readability.probes.per_image import ImageProbe
from jepa_readability.runtime.errors import require_range, require_whole


@dataclasses.dataclass(frozen=True, kw_only=True)
class NearestNeighbours(ImageProbe):
    """The mean or the vote of the nearest training rows, weighted by exp(cosine / 0.07)."""

    name: ClassVar[str] = "knn"
    validates: ClassVar[bool] = False
    neighbours: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        require_whole("probe.neighbours", self.neighbours, 1, 1000)

    def check(self, factors: Factors, rows: int) -> None:
        if self.neighbours != NearestNeighbours.neighbours:  # The default is only the most.
            require_range("probe.neighbours, on these data,", self.neighbours, 1, rows)

    def predict(
        self, features: np.ndarray, factors: Factors, splits: Splits
    ) -> dict[str, Prediction]:
        count = min(self.neighbours, len(features[splits.train, :0]))
        near, weights = nearest_neighbours(features, splits.train, splits.test, count)
        predictions = {}
        for name, y in factors.items():
            known = y[splits.train]
            if is_class(y):
                shares = vote(near, weights, known, y.max() + 1)
                predictions[name] = Prediction.of_shares(shares, known)
            else:
                mean = (weights * known[near]).sum(1) / weights.sum(1, float)
                predictions[name] = Prediction(mean)
        return predictions
