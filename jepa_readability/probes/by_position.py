"""Features of a layer's tokens that keep what their mean would average away."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jepa_readability.encoders.layers import Layer, Output, Pooled, gather
from jepa_readability.encoders.model import Layers, Model
from jepa_readability.encoders.tokens import GRID_SIDES, as_float32, average_to

POSITION = "position"
CALIBRATION = 32  # Images, each of which is encoded twice to show where a plant lands.
_WEIGHTINGS = 2  # Stripes need a sine and a cosine.
_MOST_WHOLE = 4096  # Values. A smaller layer is read whole.
_SPECTRUM_SIDE = 32

# From a layer's number and output to more features, or to None if it has no positions.
Reader = Callable[[int, Output], np.ndarray | None]


def weighted_tokens(model: Model, layers: Layers, high: np.ndarray, low: np.ndarray) -> Reader:
    """Sums of the tokens, weighted by where they differ between two versions of some images."""
    sums: dict[int, Any] = {}
    for sign, images in ((1, high), (-1, low)):
        for outputs in _plain(model).chosen(images, layers):
            for number, output in outputs.items():
                if output.values.ndim > 2:
                    sums[number] = sums.get(number, 0) + sign * _tokens(output).sum(0, float)
    weights = {number: _leading_weights(x) for number, x in sums.items() if x.size > _MOST_WHOLE}

    def read(number: int, output: Output) -> np.ndarray | None:
        if number not in sums:
            return None
        tokens = _tokens(output)
        return (weights[number] @ tokens if number in weights else tokens).reshape(len(tokens), -1)

    return read


def energies(image_shape: tuple[int, ...]) -> Reader:
    """For a plant that is drawn anew in each image: how much the tokens vary, and how finely."""

    def read(_: int, output: Output) -> np.ndarray | None:
        values = output.values
        if values.shape[1:] == (math.prod(image_shape),):  # It may be the pixels in a row.
            values = values.reshape(-1, *image_shape)
        elif values.ndim == 2:
            return None
        elif values.ndim == 3:
            values = output.tokens()
            side = math.isqrt(values.shape[1])
            rows = side if side**2 == values.shape[1] else 1
            values = values.reshape(len(values), rows, -1, values.shape[-1])
        centred = values - values.mean((1, 2), keepdims=True)
        power = np.square(np.abs(np.fft.rfft2(centred, axes=(1, 2), norm="ortho")))
        spectrum = average_to(power.mean(-1, keepdims=True), _SPECTRUM_SIDE, _SPECTRUM_SIDE // 2)
        return np.sqrt(np.hstack([power.mean((1, 2)), spectrum]), dtype=np.float32)

    return read


def encode(
    model: Model, images: Any, layers: Layers, pooling: str, readers: Mapping[str, Reader]
) -> list[Layer]:
    """As `model.layers`, with each reader's features beside the poolings, under its name."""
    batches = (
        {
            number: output._replace(
                more={k: x for k in readers if (x := readers[k](number, output)) is not None}
            )
            for number, output in outputs.items()
        }
        for outputs in _plain(model).chosen(images, layers)
    )
    return gather(batches, len(images), "mean" if model.unpooled else pooling)


def pooled_embedding(features: Pooled) -> tuple[str, np.ndarray]:
    """The poolings that hold no position, unless only a grid was asked for, and their name."""
    own = [key for key in features if not key.startswith(POSITION)]
    keys = [key for key in own if key not in GRID_SIDES] or own
    return "+".join(keys), np.hstack([features[key] for key in keys])


def _plain(model: Model) -> Model:
    return Model.of(model.unpooled) if model.unpooled else model


def _tokens(output: Output) -> np.ndarray:
    tokens = as_float32(output.tokens())
    return tokens.reshape(len(tokens), -1, tokens.shape[-1])


def _leading_weights(difference: np.ndarray) -> np.ndarray:
    """(weightings, tokens), from (tokens, width). Equal weights are left to the mean."""
    left = np.linalg.svd(difference - difference.mean(0), full_matrices=False).U
    return left[:, :_WEIGHTINGS].T.astype(np.float32)
