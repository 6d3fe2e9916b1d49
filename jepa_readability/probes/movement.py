"""How far tokens move when only one factor changes, and the rule for a collapsed encoder."""

import math
from typing import NamedTuple

import numpy as np

from jepa_readability.data.source import Source
from jepa_readability.data.statistics import Score
from jepa_readability.encoders.model import Model
from jepa_readability.encoders.tokens import event_spans, spool, usable_block
from jepa_readability.probes.protocol import Evaluator

EVENTS, REPLICAS = 64, 8

# Rounding to float16, in which the attention probe holds tokens, alone gives about 1e-7.
COLLAPSED_BELOW = 1e-6
_ROUNDING = 1e-13  # The cosine distance that float32 arithmetic alone can make.


class Distances(NamedTuple):
    """The median and quartiles over positions, and the same ratio for mean-pooled tokens."""

    median: float
    lower_quartile: float
    upper_quartile: float
    pooled: float


def _distance(tokens: np.ndarray) -> np.ndarray:
    """The mean cosine distance between different members of the first axis."""
    x = np.asarray(tokens, np.float64)
    x = x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-300)
    # For unit vectors 1 − cos is half the squared distance, whose mean over pairs is the variance.
    return x.var(0, ddof=1).sum(-1)


def event_distance(tokens: np.ndarray, sparse: bool = False) -> float:
    """The median over positions of the mean cosine distance between the first few events.

    For `sparse` images, which may be mostly a background that never changes, it is the maximum.
    """
    return float((np.max if sparse else np.median)(_distance(tokens[:EVENTS])))


def movement(tokens: np.ndarray, sparse: bool = False) -> Distances:
    """From tokens (events, replicas, positions, width). All NaN if the encoder has collapsed."""
    if event_distance(tokens[:, 0], sparse) < COLLAPSED_BELOW:
        return Distances(*[np.nan] * 4)

    def ratio(tokens: np.ndarray) -> np.ndarray:
        within, between = np.mean([_distance(t) for t in tokens], axis=0), _distance(tokens[:, 0])
        return np.where(within > _ROUNDING, within, 0) / np.where(between > 1e-24, between, np.nan)

    quartiles = np.nanquantile(ratio(tokens), [0.5, 0.25, 0.75])
    return Distances(*map(float, quartiles), float(ratio(tokens.mean(2, np.float64))))  # type: ignore[call-arg]


def collapse_columns(tokens: np.ndarray, sparse: bool = False) -> dict:
    distance = event_distance(tokens, sparse)
    return {"event_distance": distance, "collapsed": distance < COLLAPSED_BELOW}


class Movement(Evaluator):
    """`low` and `high` are the quartiles over positions. A collapsed encoder's values are None."""

    name = "movement"

    def rows(self, model: Model, source: Source) -> list[dict]:
        rows = []
        for factor, images in source.replicas(EVENTS, REPLICAS, self.plan):
            tokens = spool(map(model, model.batches(images)))
            tokens = tokens.reshape(len(tokens), -1, tokens.shape[-1])
            for span in event_spans(tokens):
                usable_block(tokens, span)
            tokens = tokens.reshape(EVENTS, REPLICAS, *tokens.shape[1:])
            values = [None if math.isnan(x) else x for x in movement(tokens, source.sparse)]
            collapse = collapse_columns(tokens[:, 0], source.sparse)
            for metric, score in (("movement", values[:3]), ("movement_pooled", values[3:])):
                row = {"target": factor or metric, **Score(*score)._asdict(), "metric": metric}
                rows.append(row | collapse)
        return rows
