"""Kakati's attention probes of particles, and the encoder that is trained through one."""

import dataclasses
from collections.abc import Iterable
from typing import ClassVar, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jepa_readability.data.source import Labelled, Labels
from jepa_readability.data.statistics import Score
from jepa_readability.encoders.tokens import check_shape
from jepa_readability.models.transformer import normalise
from jepa_readability.objectives.supervised import Supervised
from jepa_readability.probes.attention import Network, ProbeConfig, best_fits, scaled
from jepa_readability.probes.networks import AttentionNetwork, SmallNetwork
from jepa_readability.probes.protocol import ProbeCheckpoint
from jepa_readability.runtime.plan import Plan
from jepa_readability.showers.score import ParticleProbe, median_error, score_rows, scores_by_target

NETWORKS: dict[str, Network] = {
    "attention": AttentionNetwork(),
    "single": AttentionNetwork(outputs=1),
    "standardised": AttentionNetwork(token_norm=False),
    "small": SmallNetwork(),
}


class AttentionResult(NamedTuple):
    scores: dict[str, Score]  # On the test set, at the step that did best on the validation split.
    best_step: int


def masked_last(labels: Labels) -> Labels:
    order = np.argsort(~labels.mask, axis=1, kind="stable")
    return Labels(*(x[np.arange(len(x))[:, None], order] for x in labels))


def attention_probe(
    tokens: np.ndarray,
    labels: Labels,
    variant: str,
    config: ProbeConfig,
    file: ProbeCheckpoint | None = None,
    plan: Plan | None = None,
) -> dict[int, AttentionResult]:
    """Each probe seed's test scores of `tokens` (events, tokens, width), which may be mapped."""
    check_shape(tokens.shape, len(labels.mask))
    labels = masked_last(labels)
    train, validation, test = labels.splits

    def judge(predictions: np.ndarray) -> np.ndarray:
        return median_error(predictions, labels, validation).mean(1)

    tokens = scaled(tokens, train.stop, variant == "standardised")
    best = best_fits(NETWORKS[variant], tokens, labels, labels.splits, judge, config, file, plan)
    return {
        seed: AttentionResult(scores_by_target(predicted, labels, test), int(step))
        for seed, predicted, step in zip(config.seeds, best.predictions, best.step, strict=True)
    }


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionProbe(ProbeConfig, ParticleProbe):
    """Its `name` chooses its network."""

    name: ClassVar[str] = "attention"

    def __post_init__(self) -> None:
        ProbeConfig.__post_init__(self)
        ParticleProbe.__post_init__(self)

    def fit(self, tokens: np.ndarray, labels: Labels) -> Iterable[dict]:
        fits = attention_probe(tokens, labels, self.name, self, self.checkpoint, self.plan)
        for seed, fit in fits.items():
            yield from score_rows(fit.scores, probe_seed=seed, best_step=fit.best_step)


class SingleProbe(AttentionProbe):
    name = "single"


class StandardisedProbe(AttentionProbe):
    name = "standardised"


class SmallProbe(AttentionProbe):
    name = "small"


class SupervisedShowers(Supervised):
    """The encoder and the attention probe, trained together on each particle's shape."""

    @nn.compact
    def __call__(self, batch: Labelled, target: Self) -> jax.Array:
        mask, position, shapes = batch.values
        tokens = normalise(self.encoder(batch.first))
        errors = jnp.square(AttentionNetwork(2, name="head")(tokens, position) - shapes)
        return (errors.mean(-1) * mask).mean()
