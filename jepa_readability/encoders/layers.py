"""A layer's outputs, and gathering them batch by batch as the features that a probe reads."""

import contextlib
import io
import math
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from jepa_readability.data.rows import IN_MEMORY_BYTES
from jepa_readability.encoders.tokens import (
    GRID_SIDES,
    MOST_FEATURES,
    UNPOOLED,
    as_float32,
    check_shape,
    is_square,
    pool,
)
from jepa_readability.runtime.errors import require, require_range
from jepa_readability.runtime.options import option

_SUMMARY = "summary"

Pooled = dict[str, np.ndarray]  # Features by their pooling. Tokens are under `UNPOOLED`.


class Output(NamedTuple):
    """Of one layer: a vector, tokens (tokens, width) or a map (y, x, width) for each image."""

    values: Any
    prefix: int = 0  # How many class and register tokens come before the grid.
    name: str = ""
    pooler: Any = None  # The model's own embedding of each image, such as CLIP's.
    more: Mapping[str, np.ndarray] = {}  # Features that are gathered beside the poolings.

    def poolings(self, pooling: str) -> list[str]:
        """What `pooling` stands for here. `auto` leaves out grids that would be slow to probe."""
        if self.values.ndim == 2:
            return [UNPOOLED]
        if pooling != "auto":
            return [pooling]
        *sides, width = self.values.shape[1:]
        if len(sides) == 2:
            side = max(sides)
        else:
            patches = sides[0] - self.prefix
            side = math.isqrt(patches) if patches > 0 and is_square(patches) else 0
        offered = {
            "mean": True,
            "class": self.prefix > 0,
            "pooler": self.pooler is not None,
            "grid2": side > 1 and width <= 1024,
            "grid": side > 2 and width <= 128,
        }
        return [name for name in offered if offered[name]]

    def vectors(self, pooling: str) -> np.ndarray:
        missing = pooling == "pooler" and self.pooler is None
        require(
            not missing,
            f"Only a pretrained model's last layer has {option('probe.pooling', 'pooler')}.",
        )
        array = as_float32(self.pooler if pooling == "pooler" else self.values)
        vectors = array if array.ndim == 2 else pool(array, pooling, self.prefix)
        require_range("The number of features", vectors.shape[1], 1, 2 * MOST_FEATURES)
        return vectors

    def tokens(self) -> np.ndarray:
        """Without class and register tokens, and with a square map as tokens."""
        array = as_float32(self.values)
        if array.ndim == 4 and array.shape[1] == array.shape[2]:
            return array.reshape(len(array), -1, array.shape[-1])
        return array[:, self.prefix :] if array.ndim == 3 else array


class Layer(NamedTuple):
    """One layer's features of all the examples."""

    number: int
    name: str
    features: Pooled
    vectors: np.ndarray  # The mean token, or the class token if that is what is probed.


def check_prefix(prefix: int, layers: Sequence[Any]) -> None:
    require(
        not prefix or any(np.ndim(values) == 3 for values in layers),
        f"{option('drop_tokens')} has no effect, since there is no axis of tokens. Leave it out.",
    )


def gather(batches: Iterable[Mapping[int, Output]], count: int, pooling: str | None) -> list[Layer]:
    """Pools each batch's outputs by layer, or with no `pooling` keeps their tokens.

    Large features wait in temporary files, from which they are mapped.
    """
    with contextlib.ExitStack() as stack:
        buffers: dict[tuple[int, str], IO[bytes]] = {}
        for outputs in batches:
            parts = {
                (number, key): part
                for number, output in outputs.items()
                for key, part in _parts(output, pooling).items()
            }
            found = {key: (count, *part.shape[1:]) for key, part in parts.items()}
            if not buffers:
                _check_pooling(pooling, outputs.values())
                shapes = found
                buffers = _buffers(shapes, stack)
            require(found == shapes, "The shape of a layer changes from one batch to the next.")
            for key, part in parts.items():
                buffers[key].write(np.ascontiguousarray(part).data)
        arrays = {key: _as_array(buffer, shapes[key]) for key, buffer in buffers.items()}

    layers = []
    for number, output in outputs.items():
        features = {key: array for (own, key), array in arrays.items() if own == number}
        vectors = features.pop(_SUMMARY, next(iter(features.values())))
        layers.append(Layer(number, output.name, features, vectors))
    return layers


def _parts(output: Output, pooling: str | None) -> Pooled:
    """What is kept of a batch. Beside tokens or a grid, their mean is kept for the audit."""
    if pooling is None:
        check_shape(output.tokens().shape, len(output.values))
        return {UNPOOLED: output.tokens(), _SUMMARY: output.vectors("mean")}
    parts = {name: output.vectors(name) for name in output.poolings(pooling)}
    parts |= output.more
    return parts | ({_SUMMARY: output.vectors("mean")} if pooling in GRID_SIDES else {})


def _check_pooling(pooling: str | None, outputs: Iterable[Output]) -> None:
    require(
        pooling in (None, "auto", "mean") or any(output.values.ndim > 2 for output in outputs),
        f"{option('probe.pooling')} has no effect on one vector for each row. Leave it out.",
    )


def _buffers(shapes: Mapping[Any, tuple[int, ...]], stack: contextlib.ExitStack) -> dict:
    size = 4 * sum(map(math.prod, shapes.values()))
    if size <= IN_MEMORY_BYTES:
        return {key: io.BytesIO() for key in shapes}
    folder = tempfile.gettempdir()
    free = shutil.disk_usage(folder).free
    require(
        size < free,
        f"The tokens need {size / 2**30:,.1f} GiB in {folder}, which has {free / 2**30:,.1f}. "
        "Take fewer layers or examples, or smaller images, or set TMPDIR.",
    )
    return {key: stack.enter_context(tempfile.TemporaryFile()) for key in shapes}


def _as_array(buffer: IO[bytes], shape: tuple[int, ...]) -> np.ndarray:
    if isinstance(buffer, io.BytesIO):
        return np.frombuffer(buffer.getbuffer(), np.float32).reshape(shape)
    buffer.flush()
    return np.asarray(np.memmap(buffer, np.float32, "c", shape=shape))
