"""The most that a linear probe of the pixels could read of a planted factor."""

import dataclasses
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from jepa_readability.data.plants import PLANTED, Bits, Plant, Planted
from jepa_readability.data.source import ProbeSet, Source
from jepa_readability.encoders.flax_modules import raw_model
from jepa_readability.encoders.tokens import pixels
from jepa_readability.probes.protocol import Evaluator
from jepa_readability.probes.regression import PENALTIES, regress, standardising
from jepa_readability.probes.ridge import Ridge

WITH_CEILING = ("pattern", "bits")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ceiling(Evaluator):
    """1 − 4⁻ⁿ for n bits. For a pattern, least squares on the very rows that are scored.

    No linear reader does better on those rows. It is 1 if they are fewer than the pixels.
    """

    name: ClassVar[str] = Ridge.name  # Its score stands among that probe's.
    events: int = Ridge.events

    def rows(self, model: Any, source: Source) -> list[dict]:
        assert isinstance(source, Planted)
        return self.of(source.plant.plant, source.probe_set(self.events, self.plan))

    @staticmethod
    def of(plant: Plant, examples: ProbeSet) -> list[dict]:
        score = 1 - 4.0**-plant.amplitude if isinstance(plant, Bits) else _fitted(examples)
        return [{"target": PLANTED, "score": score, "metric": "r2", "pooling": "none"}]


def _fitted(examples: ProbeSet) -> float:
    rows = np.concatenate([fold.test for fold in examples.fits])
    if len(rows) <= pixels(examples.inputs[:1]).size + 1:
        return 1.0
    x, y = raw_model(1).features(examples.inputs)[rows], examples.factors[PLANTED][rows]
    centre, scale = standardising(x, x)
    (fit,) = regress(x, sparse.csr_array((y - y.mean())[:, None]), centre, [scale])
    return float(1 - np.var(y - fit.predict(x, PENALTIES[0])[:, 0]) / y.var())
