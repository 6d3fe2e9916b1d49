"""Standardising or whitening the frozen features, for each node type on its own."""

import dataclasses

import numpy as np

from jepa_readability.audit.blocks import spans
from jepa_readability.graph.papers.graphs import Graphs
from jepa_readability.runtime.errors import require_choice

INPUTS = ("raw", "standardised", "whitened")
_ZCA_EPSILON = 1e-3
_BLOCK = 8192


@dataclasses.dataclass(frozen=True)
class Scaling:
    """By node type, a mean and then a vector of scales or a matrix. Other types pass unchanged."""

    maps: dict[str, tuple[np.ndarray, np.ndarray]]

    def __call__(self, graphs: Graphs) -> Graphs:
        features = dict(graphs.features)
        for kind, (mean, scale) in self.maps.items():
            x, features[kind] = features[kind], np.empty_like(features[kind])
            for span in spans(len(x), _BLOCK):
                block = x[span] - mean
                features[kind][span] = block @ scale if scale.ndim == 2 else block * scale
        return graphs._replace(features=features)


def fit_scaling(graphs: Graphs, papers: np.ndarray, inputs: str) -> Scaling:
    """The scaling that these papers' nodes call for. No other paper has a say."""
    require_choice("inputs", inputs, INPUTS)
    chosen, maps = np.isin(np.arange(graphs.papers), papers), {}
    for kind, x in graphs.features.items():
        ragged = kind in graphs.starts
        rows = np.flatnonzero(np.repeat(chosen, np.diff(graphs.starts[kind]) if ragged else 1))
        if inputs == "raw" or len(rows) < 2:
            continue
        blocks = np.array_split(rows, 1 + len(rows) // _BLOCK)
        mean = sum(x[block].sum(0, np.float64) for block in blocks) / len(rows)
        centred = (x[block] - mean for block in blocks)
        if inputs == "whitened":
            values, vectors = np.linalg.eigh(sum(c.T @ c for c in centred) / len(rows))
            scale = vectors / np.sqrt(np.maximum(values, 0) + _ZCA_EPSILON) @ vectors.T
        else:
            spread = np.sqrt(sum(np.square(c).sum(0) for c in centred) / len(rows))
            # A constant coordinate keeps its scale, or its rounding noise would become signal.
            scale = 1 / np.where(spread > 1e-6 * np.abs(mean).max(), spread, 1)
        maps[kind] = np.asarray(mean, np.float32), np.asarray(scale, np.float32)
    return Scaling(maps)
