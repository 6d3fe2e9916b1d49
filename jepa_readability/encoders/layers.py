"""Every layer of an encoder, from one forward pass."""

import dataclasses
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from jepa_readability.encoders.pooling import MOST_FEATURES, pool
from jepa_readability.encoders.tokens import CHUNK, TokenFunction, check_shape, frozen
from jepa_readability.models import Encoder
from jepa_readability.runtime.errors import require, require_range
from jepa_readability.runtime.plan import Plan

Selection = Sequence[int] | str | None  # Layers from 1, or `all`, or None for the last.


class Output(NamedTuple):
    """Of one layer: a vector, tokens (tokens, width) or a map (y, x, width) for each image."""

    values: Any
    prefix: int = 0  # How many class and register tokens come before the grid.
    name: str = ""

    def array(self) -> np.ndarray:
        return as_float32(self.values)

    def vectors(self, pooling: str) -> np.ndarray:
        array = self.array()
        vectors = array if array.ndim == 2 else pool(array, pooling, self.prefix)
        require_range("The number of features", vectors.shape[1], 1, 2 * MOST_FEATURES)
        return vectors

    def tokens(self) -> np.ndarray:
        """Without class and register tokens, and with a square map as tokens."""
        array = self.array()
        if array.ndim == 4 and array.shape[1] == array.shape[2]:
            return array.reshape(len(array), -1, array.shape[-1])
        return array[:, self.prefix :] if array.ndim == 3 else array


class Network(NamedTuple):
    """A frozen encoder, from `batch` images at most to the outputs of its layers, in order."""

    outputs: Callable[[np.ndarray], list[Output]]
    batch: int = CHUNK

    @classmethod
    def of(cls, function: TokenFunction, prefix: int = 0, listed: bool = False) -> "Network":
        """If `listed`, a list or a tuple from `function` has one entry for each layer."""

        def outputs(images: np.ndarray) -> list[Output]:
            result = function(images)
            several = listed and isinstance(result, list | tuple)
            square = np.ndim(images) == 4 and images.shape[1] == images.shape[2]
            layers = [channels_last(x, square) for x in (result if several else states(result))]
            require(
                not prefix or any(np.ndim(x) == 3 for x in layers),
                "--drop_tokens has no effect, since there is no axis of tokens. Leave it out.",
            )
            return [Output(x, prefix * (np.ndim(x) == 3)) for x in layers]

        return cls(outputs)

    def last(self, images: np.ndarray) -> np.ndarray:
        """The last layer's tokens."""
        batches = (images[i : i + self.batch] for i in range(0, len(images), self.batch))
        return np.concatenate([self.outputs(batch)[-1].tokens() for batch in batches])


def states(result: Any) -> list:
    """The layers in what a model returns. Of `hidden_states`, the first is no layer's output."""
    fields = result if isinstance(result, Mapping) else getattr(result, "__dict__", {})
    if "last_hidden_state" in fields:
        return [*(fields.get("hidden_states") or ())[1:-1], fields["last_hidden_state"]]
    require(
        not isinstance(result, Mapping),
        f"The encoder returns a dict of {', '.join(map(str, fields))}. Return one of them.",
    )
    return [result]


def channels_last(x: Any, square: bool) -> Any:
    """A `square` image's map shows its order by two equal axes. PyTorch's has channels first."""
    if getattr(x, "ndim", 0) != 4:
        return x
    tensor, (_, a, b, c) = hasattr(x, "permute"), x.shape
    if not (b == c if square and (a == b) != (b == c) else tensor):
        return x
    return x.permute(0, 2, 3, 1) if tensor else x.transpose(0, 2, 3, 1)


def as_float32(values: Any) -> np.ndarray:
    array = np.asarray(values.detach().float().cpu() if hasattr(values, "detach") else values)
    require(
        np.can_cast(array.dtype, np.float64), f"Tokens must be real numbers, not {array.dtype}."
    )
    with np.errstate(over="ignore"):
        return array.astype(np.float32, copy=False)


@dataclasses.dataclass(frozen=True)
class _Stacked:
    """An encoder whose result is (images, layers, tokens, width)."""

    encoder: Encoder

    def apply(self, variables: dict, images: jax.Array) -> jax.Array:
        last, kept = self.encoder.apply(variables, images, mutable="intermediates")
        return jnp.stack([*kept["intermediates"]["transformer"]["blocks"][:-1], last], 1)


def frozen_layers(encoder: nn.Module, variables: dict, plan: Plan | None = None) -> TokenFunction:
    """Like `frozen`, but gives a list: each block's tokens, the last after the final norm."""
    if not isinstance(encoder, Encoder):
        return frozen(encoder, variables, plan)
    stacked = frozen(_Stacked(encoder), variables, plan)  # type: ignore[arg-type]
    return lambda images: list(stacked(images).swapaxes(0, 1))


class Layer(NamedTuple):
    number: int
    name: str
    features: np.ndarray  # What a probe reads.
    vectors: np.ndarray  # The mean token, or the class token if that is what the probe reads.


def read_layers(
    network: Network, images: Any, selection: Selection, pooling: str | None
) -> Iterator[Layer]:
    """Each chosen layer's pooled vectors, or with no `pooling` its tokens, mapped from disk."""
    with ExitStack() as stack:
        files: dict[int, Any] = {}
        vectors: dict[int, list] = {}
        for start in tqdm(range(0, len(images), network.batch), "encoding", leave=False, delay=2):
            batch = images[start : start + network.batch]
            outputs = _chosen(network.outputs(batch), selection, len(batch), start)
            parts = {n: x.vectors(pooling) if pooling else x.tokens() for n, x in outputs.items()}
            if not files:
                for part in () if pooling else parts.values():
                    check_shape(part.shape, len(batch))
                require(
                    pooling in (None, "mean") or any(x.values.ndim > 2 for x in outputs.values()),
                    "probe.pooling has no effect on one vector for each row. Leave it out.",
                )
                _require_disk(len(images) * sum(part[0].nbytes for part in parts.values()))
                files = {n: stack.enter_context(tempfile.TemporaryFile()) for n in parts}
            for n, part in parts.items():
                files[n].write(np.ascontiguousarray(part).data)
                if pooling in (None, "grid"):
                    vectors.setdefault(n, []).append(outputs[n].vectors("mean"))
        for n, file in files.items():
            file.flush()
            shape = (len(images), *parts[n].shape[1:])
            whole = file.tell() == 4 * math.prod(shape)
            require(whole, f"The shape of layer {n} changes from one batch of images to the next.")
            features = np.asarray(np.memmap(file, np.float32, "r", shape=shape))
            means = np.concatenate(vectors[n]) if vectors else features
            yield Layer(n, outputs[n].name, features, means)


def _chosen(outputs: list[Output], selection: Selection, rows: int, start: int) -> dict:
    depth = len(outputs)
    numbers: Any = range(1, depth + 1) if selection == "all" else selection or [depth]
    has = f"the layers 1 to {depth}" if depth > 1 else "one layer, its output"
    require(depth and max(numbers) <= depth, f"This encoder has {has}. Change --layers.")
    chosen = {n: outputs[n - 1]._replace(values=outputs[n - 1].array()) for n in numbers}
    for n, (values, _, _) in chosen.items():
        require(
            2 <= values.ndim <= 4 and len(values) == rows and values.size,
            f"Layer {n} gives {values.shape} for {rows} images. It must give a vector, tokens or a "
            "map for each image.",
        )
        finite = np.isfinite(values).reshape(rows, -1).all(1)
        require(
            finite.all(),
            f"Layer {n} gives NaN or infinity for image {start + finite.argmin()}. Check the "
            "encoder, and that it didn't overflow float16.",
        )
    return chosen


def _require_disk(size: int) -> None:
    folder = tempfile.gettempdir()
    free = shutil.disk_usage(folder).free
    require(
        size < free,
        f"These layers need {size / 2**30:,.1f} GiB in {folder}, which has {free / 2**30:,.1f}. "
        "Take fewer --layers or --events, or a smaller --image_size, or set TMPDIR.",
    )
