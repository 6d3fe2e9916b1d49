"""One probe on the layers of an encoder, and on the references that give its scores a meaning."""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from jepa_readability.audit import collapse_figures
from jepa_readability.data.factors import is_class
from jepa_readability.data.source import Labels, ProbeSet
from jepa_readability.data.statistics import outvoted
from jepa_readability.encoders.layers import Layer, Network, Selection, read_layers
from jepa_readability.encoders.pooling import pixels
from jepa_readability.encoders.tokens import raw_patches
from jepa_readability.probes.per_image import ImageProbe, NearestNeighbours
from jepa_readability.probes.score import scores_by_target
from jepa_readability.report.layers import FIGURES
from jepa_readability.runtime.errors import warn

_WIDEST_AUDITED = 4096  # A wider covariance would cost more than the probes.


def compare(
    evaluator: Any,
    probe_set: ProbeSet,
    networks: Mapping[str, Callable[[], Network]],
    layers: Selection = None,
    patch: int | None = None,
) -> pd.DataFrame:
    """Rows by `setting`, `layer` and `target`, which end with a constant guess.

    Args:
      evaluator: a probe of images or of their objects.
      probe_set: what is encoded and probed.
      networks: by setting. Each is built only when its turn comes.
      layers: those to read of each network.
      patch: of the pixels, for a probe of objects. With None, the inputs are no images.
    """
    per_image = isinstance(evaluator, ImageProbe)
    pooling, inputs = evaluator.pooling if per_image else None, probe_set.inputs
    sizes = (len(range(len(inputs))[split]) for split in probe_set.splits)
    print("Rows: {:,} train, {:,} validate and {:,} test.".format(*sizes), file=sys.stderr)
    if isinstance(evaluator, NearestNeighbours):
        for name, y in probe_set.factors.items():
            if is_class(y):
                _, counts = np.unique(y[probe_set.splits.train], return_counts=True)
                warn(*outvoted(name, float(np.median(counts)), evaluator.neighbours))

    def read() -> Iterator[tuple[str, Layer]]:
        for setting, build in networks.items():
            yield from ((setting, layer) for layer in read_layers(build(), inputs, layers, pooling))
        if patch:
            raw = Network.of(pixels if per_image else raw_patches(patch))
            for layer in read_layers(raw, inputs, None, "mean" if per_image else None):
                yield "raw", layer._replace(number=0)

    def scores(features: np.ndarray) -> list[dict]:
        if per_image:
            return evaluator.score(features, dict(probe_set.factors), probe_set.splits)
        return evaluator.score(features, probe_set.objects)

    rows = []
    for setting, layer in tqdm(read(), "probing", unit=" layers", leave=False, delay=2):
        where = {"setting": setting, "layer": layer.number}
        details = _figures(layer.vectors, setting) | {"layer_name": layer.name}
        rows += [where | row | details for row in scores(layer.features)]
    if per_image:
        guesses = scores(np.ones((len(inputs), 1), np.float32))
    else:
        assert probe_set.objects is not None
        guesses = _median_guess(probe_set.objects, len({row["target"] for row in rows}))
    shared = {"probe": evaluator.name, "probe_seed": 0, "noise": 0.0, "collapsed": False}
    rows += [{"setting": "constant"} | row | shared for row in guesses]
    table = pd.DataFrame(rows).astype(
        {"layer": "Int64", "score": float, "low": float, "high": float}
    )
    if not table.layer_name.fillna("").any():
        del table["layer_name"]
    return table


def _figures(vectors: np.ndarray, setting: str) -> dict[str, Any]:
    if 2 <= vectors.shape[1] <= _WIDEST_AUDITED:
        figures = collapse_figures(vectors)
        kinds = ",".join(figures["collapse"]) or "none"
        return {key: figures[key] for key in FIGURES} | {"collapse": kinds}
    if setting != "raw":
        warn(
            f"Collapse figures are for widths of 2 to {_WIDEST_AUDITED:,}, not {vectors.shape[1]}."
        )
    return dict.fromkeys(FIGURES)


def _median_guess(labels: Labels, targets: int) -> list[dict]:
    train, _, test = labels.splits
    median = np.median(labels.targets[train][labels.mask[train]], axis=0)[:targets]
    guess = np.broadcast_to(median, (*labels.mask[test].shape, targets))
    scores = scores_by_target(guess, labels, test)
    return [{"target": name, **score._asdict(), "metric": "d"} for name, score in scores.items()]
