"""Probes of a whole image's factors that read its tokens, and so tell a faint factor from none."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from jepa_readability.data.factors import Factors, is_class
from jepa_readability.data.source import Labels, ProbeSet
from jepa_readability.data.statistics import Score, Splits
from jepa_readability.encoders.layers import Pooled
from jepa_readability.encoders.model import Model
from jepa_readability.encoders.tokens import UNPOOLED
from jepa_readability.models.transformer import normalise
from jepa_readability.probes.attention import ProbeConfig, best_fits, scaled
from jepa_readability.probes.features import Scores
from jepa_readability.probes.metrics import Prediction
from jepa_readability.probes.networks import AttentionNetwork
from jepa_readability.probes.per_image import ImageProbe
from jepa_readability.probes.ridge import Ridge
from jepa_readability.runtime.errors import require_range

NOISE = (0.0, 0.01, 0.03, 0.1, 0.3)


def check_noise(levels: Sequence[float]) -> None:
    require_range("The number of levels in probe.noise", len(levels), 1, 16)
    for level in levels:
        require_range("probe.noise", level, 0, 1000)


class TokenProbe(ImageProbe):
    """Its features are tokens (images, tokens, width), so it takes no `probe.pooling`."""

    @property
    def config(self) -> dict[str, Any]:
        return {key: value for key, value in super().config.items() if key != "pooling"}

    @property
    def reads(self) -> None:
        return None


@dataclasses.dataclass(frozen=True, kw_only=True)
class NoiseCurve(TokenProbe, Ridge):
    """Ridge on tokens that are normalised, and get Gaussian noise, before they are pooled.

    At noise 0, `score` is of the tokens as they are, since normalising changes a score by itself.
    """

    name: ClassVar[str] = "linear"
    noise: tuple[float, ...] = NOISE

    def __post_init__(self) -> None:
        super().__post_init__()
        check_noise(self.noise)

    def score(self, features: Pooled, examples: ProbeSet) -> Scores:
        """Its outcomes are those of the tokens as they are."""

        def read(change: Callable) -> Scores:
            pooled = Model.of(change).pooled(features[UNPOOLED], "auto")
            return Ridge.score(self, pooled, examples)

        plain = read(np.asarray)
        levels = (0.0,) if plain.rows[0]["collapsed"] else self.noise
        rows = []
        for level in levels:
            noisy = read(functools.partial(_noisy, level, np.random.default_rng(0))).rows
            for row, normalised in zip(noisy if level else plain.rows, noisy, strict=True):
                curve = {f"normalised_{key}": normalised[key] for key in Score._fields}
                rows.append(row | curve | {"noise": level})
        return Scores(rows, plain.outcomes)


def _noisy(level: float, rng: np.random.Generator, tokens: np.ndarray) -> np.ndarray:
    return np.asarray(jax.jit(normalise)(tokens)) + level * rng.standard_normal(tokens.shape, "f")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageAttention(TokenProbe):
    """Kakati's attention probe, with one query that sees the whole image.

    Each factor has its own fit, to the squared error of the standardised number or one-hot class.
    """

    name: ClassVar[str] = "attention"
    steps: int = 10_000
    patience: int = 1000

    def __post_init__(self) -> None:
        super().__post_init__()
        ProbeConfig(self.steps, patience=self.patience)

    def check(self, factors: Factors, rows: int) -> None:
        Ridge().check(factors, rows)

    def predict(
        self, features: np.ndarray, factors: Factors, splits: Splits
    ) -> dict[str, Prediction]:
        tokens, predictions = scaled(features, 0, False), {}
        for name, y in factors.items():
            known = y[splits.train]
            if is_class(y):
                shares = self._fit(tokens, np.eye(y.max() + 1)[y], splits)
                predictions[name] = Prediction.of_shares(shares.clip(1e-6), known)
            else:
                mean, spread = known.mean(), known.std() or 1
                fit = self._fit(tokens, (y[:, None] - mean) / spread, splits)
                predictions[name] = Prediction(fit[:, 0] * spread + mean)
        return predictions

    def _fit(self, tokens: np.ndarray, targets: np.ndarray, splits: Splits) -> np.ndarray:
        y = targets[:, None].astype(np.float32)
        labels = Labels(np.ones((len(y), 1), bool), np.zeros((len(y), 1, 2), np.float32), y)
        network = AttentionNetwork(targets.shape[1], reach=np.inf)
        config = ProbeConfig(self.steps, (0,), self.patience)

        def judge(predictions: np.ndarray) -> np.ndarray:
            return np.square(predictions - y[splits.validation]).mean((1, 2, 3))

        best = best_fits(network, tokens, labels, splits, judge, config, plan=self.plan)
        return best.predictions[0, :, 0]
