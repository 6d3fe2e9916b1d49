"""What each probe finds, as rows of the results table."""

import math

import numpy as np

from jepa_readability.probes import movement
from jepa_readability.probes.attention import Budget, attention_probe
from jepa_readability.probes.events import Truth
from jepa_readability.probes.fit_file import FitFile
from jepa_readability.probes.linear import linear_probe
from jepa_readability.probes.score import Score
from jepa_readability.probes.tokens import TokenFunction, check_values, encode
from jepa_readability.simulator import World
from jepa_readability.study.catalogue import Config


def _collapse(tokens: np.ndarray) -> dict:
    distance = movement.event_distance(tokens)
    return {"event_distance": distance, "collapsed": distance < movement.COLLAPSED_BELOW}


def _normalised(score: Score) -> dict:
    return {f"normalised_{name}": value for name, value in score._asdict().items()}


def probe_rows(
    probe: str, tokens: np.ndarray, truth: Truth, method: Config, file: FitFile | None = None
) -> list[dict]:
    curve = {}
    if probe == "linear":
        reading = linear_probe(tokens, truth, method["noise"])
        curve = reading.curve
        found = [
            ({"probe_seed": 0, "noise": noise, "position_share": reading.position_share}, scores)
            for noise, scores in reading.scores.items()
        ]
    else:
        budget = Budget(method["steps"], method["seeds"], method["patience"])
        found = [
            ({"probe_seed": seed, "noise": 0.0, "best_step": fit.best_step}, fit.scores)
            for seed, fit in attention_probe(tokens, truth, probe, budget, file).items()
        ]
    collapse = _collapse(tokens)
    return [
        {"probe": probe, **labels, "target": target, **score._asdict(), **collapse}
        | (_normalised(curve[labels["noise"]][target]) if curve else {})
        for labels, scores in found
        for target, score in scores.items()
    ]


def movement_rows(encoder: TokenFunction, world: World, spots: int) -> list[dict]:
    """`low` and `high` are the quartiles over positions. A collapsed encoder's values are None."""
    tokens = encode(encoder, movement.replica_images(world, spots))
    check_values(tokens)
    tokens = tokens.reshape(movement.EVENTS, movement.REPLICAS, *tokens.shape[1:])
    median, low, high, pooled = (None if math.isnan(x) else x for x in movement.movement(tokens))
    labels, collapse = {"probe": "movement", "probe_seed": 0, "noise": 0.0}, _collapse(tokens[:, 0])
    return [
        {**labels, "target": "movement", "score": median, "low": low, "high": high, **collapse},
        {
            **labels,
            "target": "movement_pooled",
            "score": pooled,
            "low": None,
            "high": None,
            **collapse,
        },
    ]
