"""Each probe as an evaluator, whose rows go to the results table."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import ClassVar

import numpy as np

from jepa_readability.data.showers import SHAPE
from jepa_readability.data.source import Labels, Source
from jepa_readability.data.statistics import Score
from jepa_readability.encoders.tokens import Model, checked, encode, spans
from jepa_readability.probes import movement
from jepa_readability.probes.attention import NETWORKS, ProbeConfig, attention_probe
from jepa_readability.probes.linear import NOISE, linear_probe
from jepa_readability.probes.per_image import NearestNeighbours, Ridge
from jepa_readability.probes.protocol import Evaluator


def _collapse(tokens: np.ndarray, sparse: bool = False) -> dict:
    distance = movement.event_distance(tokens, sparse)
    return {"event_distance": distance, "collapsed": distance < movement.COLLAPSED_BELOW}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ObjectProbe(Evaluator):
    """Reads the factors of each object in an image from the tokens."""

    events: int = 12_000

    def rows(self, model: Model, source: Source) -> list[dict]:
        probe_set = source.probe_set(self.events, self.plan)
        assert probe_set.objects is not None
        return self.score(model.tokens(probe_set.inputs), probe_set.objects)

    def score(self, tokens: np.ndarray, labels: Labels) -> list[dict]:
        fits, collapse = list(self.fit(tokens, labels)), _collapse(tokens)
        return [{"probe": self.name, **row, "metric": "d", **collapse} for row in fits]

    def fit(self, tokens: np.ndarray, labels: Labels) -> Iterable[dict]:
        raise NotImplementedError


def _by_target(scores: Mapping[str, Score], **columns: float) -> list[dict]:
    return [{**columns, "target": target, **score._asdict()} for target, score in scores.items()]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearProbe(ObjectProbe):
    name: ClassVar[str] = "linear"
    noise: tuple[float, ...] = NOISE

    def fit(self, tokens: np.ndarray, labels: Labels) -> Iterable[dict]:
        by_noise, share, curve = linear_probe(tokens, labels, self.noise)
        for noise, scores in by_noise.items():
            for row in _by_target(scores, probe_seed=0, noise=noise, position_share=share):
                normalised = curve[noise][row["target"]]._asdict() if curve else {}
                yield row | {f"normalised_{key}": value for key, value in normalised.items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionProbe(ProbeConfig, ObjectProbe):
    def fit(self, tokens: np.ndarray, labels: Labels) -> Iterable[dict]:
        fits = attention_probe(tokens, labels, self.name, self, self.checkpoint, self.plan)
        for seed, fit in fits.items():
            yield from _by_target(fit.scores, probe_seed=seed, noise=0.0, best_step=fit.best_step)


class Movement(Evaluator):
    """`low` and `high` are the quartiles over positions. A collapsed encoder's values are None."""

    name = "movement"

    def rows(self, model: Model, source: Source) -> list[dict]:
        shape, rows = (movement.EVENTS, movement.REPLICAS), []
        for factor, images in source.replicas(*shape, self.plan):
            showers = factor == SHAPE
            tokens = encode(model.function, images, grid=showers)
            tokens = tokens.reshape(len(tokens), -1, tokens.shape[-1])
            for span in spans(tokens):
                checked(tokens, span)
            tokens = tokens.reshape(*shape, *tokens.shape[1:])
            values = movement.movement(tokens, sparse=not showers)
            *tokenwise, pooled = (None if math.isnan(x) else x for x in values)
            scores = {"movement": Score(*tokenwise), "movement_pooled": Score(pooled, None, None)}  # type: ignore[arg-type]
            for row in _by_target(scores, probe_seed=0, noise=0.0):
                named = {"metric": row["target"]} | ({} if showers else {"target": factor})
                rows.append(
                    {"probe": self.name} | row | named | _collapse(tokens[:, 0], not showers)
                )
        return rows


EVALUATORS: dict[str, type[Evaluator]] = {
    "linear": LinearProbe,
    **{name: type(name, (AttentionProbe,), {"name": name}) for name in NETWORKS},
    "movement": Movement,
    "ridge": Ridge,
    "knn": NearestNeighbours,
}
