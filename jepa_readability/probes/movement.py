"""How far tokens move when only shape changes, and the rule for a collapsed encoder."""

from typing import NamedTuple

import numpy as np

EVENTS, REPLICAS = 64, 8

# Rounding to float16, in which the attention probe holds tokens, alone gives about 1e-7.
COLLAPSED_BELOW = 1e-6


class Movement(NamedTuple):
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


def movement(tokens: np.ndarray, sparse: bool = False) -> Movement:
    """From tokens (events, replicas, positions, width). All NaN if the encoder has collapsed."""
    if event_distance(tokens[:, 0], sparse) < COLLAPSED_BELOW:
        return Movement(*[np.nan] * 4)

    def ratio(tokens: np.ndarray) -> np.ndarray:
        within, between = np.mean([_distance(t) for t in tokens], axis=0), _distance(tokens[:, 0])
        return within / np.where(between > 1e-24, between, np.nan)

    quartiles = np.nanquantile(ratio(tokens), [0.5, 0.25, 0.75])
    return Movement(*map(float, quartiles), float(ratio(tokens.mean(2, np.float64))))  # type: ignore[call-arg]
