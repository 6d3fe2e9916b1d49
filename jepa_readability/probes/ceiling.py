"""The most that a linear probe of the pixels could read of a planted factor."""

import dataclasses
from typing import Any, ClassVar

import numpy as np

from jepa_readability.data.plants import PLANTED, Bits, Pattern, Planted
from jepa_readability.data.source import Source
from jepa_readability.data.statistics import Score, bootstrap
from jepa_readability.encoders.flax_modules import raw_model
from jepa_readability.encoders.tokens import pixels
from jepa_readability.probes.protocol import Evaluator
from jepa_readability.probes.ridge import Ridge

WITH_CEILING = ("pattern", "bits")
_VARIANCE = 1 / 3  # Of a value that is uniform in ±1.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ceiling(Evaluator):
    """R² in closed form: 1 − 4⁻ⁿ for n bits, and s / (1 + s) for a pattern w.

    For pixels of covariance Σ, s = amplitude² · var(value) · wᵀ Σ⁻¹ w. The last term is one over
    the variance of the clean images along w that their other directions don't predict. That is
    measured on test rows, since inverting a sample's Σ would overstate it, or fail.
    """

    name: ClassVar[str] = Ridge.name  # Its score stands among that probe's.
    events: int = Ridge.events

    def rows(self, model: Any, source: Source) -> list[dict]:
        assert isinstance(source, Planted)
        plant = source.plant.plant
        if isinstance(plant, Bits):
            score = Score(1 - 4.0**-plant.amplitude)
        else:
            signal, squares = plant.amplitude**2 * _VARIANCE, self._residuals(source) ** 2 + 1e-30

            def r2(rows: Any) -> float:
                return float(signal / (signal + squares[rows].mean()))

            score = Score(r2(slice(None)), *bootstrap(r2, len(squares)))
        return [{"target": PLANTED, **score._asdict(), "metric": "r2", "pooling": "none"}]

    def _residuals(self, source: Planted) -> np.ndarray:
        examples = source.base.probe_set(self.events, self.plan)
        splits = examples.splits
        shape = source.plant.shape
        w = pixels(Pattern.stripes(shape)[None] * np.array(source.plant.scale.std, np.float32))[0]
        x = raw_model(1).features(examples.inputs)
        along = x @ w / (w @ w)
        rest = Ridge().predict(x - np.outer(along, w), {PLANTED: along.astype(float)}, splits)
        return along[splits.test] - rest[PLANTED].plain
