"""What an encoder sees, as pictures: a few images' nearest neighbours, and maps of their tokens."""

import math
from typing import Any

import numpy as np

from jepa_readability.data.pixels import as_shown
from jepa_readability.data.statistics import Splits, nearest_neighbours
from jepa_readability.encoders.model import Model
from jepa_readability.encoders.tokens import as_float32, is_square

_QUERIES = _NEIGHBOURS = 6


def look_inside(
    model: Model, images: Any, vectors: np.ndarray, splits: Splits, span: tuple[float, float]
) -> dict[str, np.ndarray]:
    """For the first test images: each before its nearest training images, and its `components`."""
    queries = np.arange(len(vectors))[splits.test][:_QUERIES]
    count = min(_NEIGHBOURS, splits.train.stop)
    near, _ = nearest_neighbours(np.asarray(vectors), splits.train, queries, count)
    arrays = {"neighbours": as_shown(np.stack([images[row] for row in np.c_[queries, near]]), span)}
    last = model.outputs(images[queries])[-1]
    maps = as_float32(last.values)
    if maps.ndim == 3 and is_square(maps.shape[1] - last.prefix):
        side = math.isqrt(maps.shape[1] - last.prefix)
        maps = maps[:, last.prefix :].reshape(len(maps), side, side, -1)
    return arrays | ({"components": _components(maps)} if maps.ndim == 4 else {})


def _components(maps: np.ndarray) -> np.ndarray:
    """The tokens' first three principal components as RGB, once each position's mean is out."""
    rows = (maps - maps.mean(0)).reshape(-1, maps.shape[-1])
    scores = np.linalg.svd(rows, full_matrices=False).U[:, :3]
    scores = np.pad(scores, [(0, 0), (0, 3 - scores.shape[1])]).reshape(*maps.shape[:-1], 3)
    reach = np.quantile(np.abs(scores), 0.98) or 1
    return as_shown(scores, (-reach, reach))
