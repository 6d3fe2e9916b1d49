"""A frozen encoder from any framework, and every layer of it from one forward pass."""

import contextlib
import dataclasses
import functools
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple, Self

import flax.linen as nn
import jax
import numpy as np
from tqdm.auto import tqdm

from jepa_readability.encoders.tokens import (
    GRID_SIDES,
    MOST_FEATURES,
    UNPOOLED,
    as_float32,
    check_shape,
    pixels,
    pool,
)
from jepa_readability.models import Encoder
from jepa_readability.models.encoder import patchify
from jepa_readability.runtime.devices import across_devices
from jepa_readability.runtime.errors import require, require_range
from jepa_readability.runtime.plan import Plan, default_plan

CHUNK = 100
_SUMMARY = "summary"
NO_TOKENS = "--drop_tokens has no effect, since there is no axis of tokens. Leave it out."

Layers = Sequence[int] | str | None  # Numbers from 1, or `all`, or None for the last.
Pooled = dict[str, np.ndarray]  # Features by their pooling, or else the tokens alone.


class Output(NamedTuple):
    """Of one layer: a vector, tokens (tokens, width) or a map (y, x, width) for each image."""

    values: Any
    prefix: int = 0  # How many class and register tokens come before the grid.
    name: str = ""
    pooler: Any = None  # The model's own embedding of each image, such as CLIP's.

    def poolings(self, pooling: str) -> list[str]:
        """What `pooling` stands for here. `auto` leaves out grids that would be slow to probe."""
        if self.values.ndim == 2:
            return [UNPOOLED]
        if pooling != "auto":
            return [pooling]
        *sides, width = self.values.shape[1:]
        side = max(sides) if sides[1:] else math.sqrt(sides[0] - self.prefix)
        offered = {
            "mean": True,
            "class": self.prefix > 0,
            "pooler": self.pooler is not None,
            "grid2": side % 1 == 0 and side > 1 and width <= 1024,
            "grid": side % 1 == 0 and side > 2 and width <= 128,
        }
        return [name for name in offered if offered[name]]

    def vectors(self, pooling: str) -> np.ndarray:
        missing = pooling == "pooler" and self.pooler is None
        require(not missing, "Only a pretrained model's last layer has probe.pooling=pooler.")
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
    number: int
    name: str
    model: "Model"  # Its `tokens` or `features` are this layer's.
    vectors: np.ndarray  # The mean token, or the class token if that is what is probed.


@dataclasses.dataclass(frozen=True)
class Model:
    """A frozen encoder. It keeps its latest results, which several probes may ask for.

    Attributes:
      outputs: from `batch` images at most to the outputs of its layers, in order.
      unpooled: gives a reference's features from the images, in place of pooling its tokens.
    """

    outputs: Callable[[np.ndarray], list[Output]]
    batch: int = CHUNK
    unpooled: Callable[[np.ndarray], np.ndarray] | None = None
    known: dict[str | None, tuple[object, Pooled]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, function: Callable, prefix: int = 0, listed: bool = False) -> Self:
        """If `listed`, a list or a tuple from `function` has one entry for each layer."""

        def outputs(images: np.ndarray) -> list[Output]:
            result = function(images)
            several = listed and isinstance(result, list | tuple)
            square = np.ndim(images) == 4 and images.shape[1] == images.shape[2]
            layers = [as_map(x, square) for x in (result if several else states(result))]
            require(not prefix or any(np.ndim(x) == 3 for x in layers), NO_TOKENS)
            return [Output(x, prefix if np.ndim(x) == 3 else 0) for x in layers]

        return cls(outputs)

    def after(self, prepare: Callable[[np.ndarray], np.ndarray]) -> Self:
        return dataclasses.replace(self, outputs=lambda images: self.outputs(prepare(images)))

    def knowing(self, images: object, pooling: str | None, result: Pooled) -> Self:
        """A model with this result of `pooled` for these images."""
        return dataclasses.replace(self, known={pooling: (images, result)})

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """The last layer's tokens, of any shape."""
        return np.concatenate([self.outputs(x)[-1].tokens() for x in self.batches(images)])

    def batches(self, images: Any) -> Iterator[np.ndarray]:
        starts = tqdm(range(0, len(images), self.batch), "encoding", leave=False, delay=2)
        return (images[start : start + self.batch] for start in starts)

    def tokens(self, images: Any) -> np.ndarray:
        """(images, tokens, width) on a square row-major grid, mapped from disk."""
        return self.features(images, None)

    def features(self, images: Any, pooling: str | None = "mean") -> np.ndarray:
        """One vector for each image."""
        return next(iter(self.pooled(images, pooling).values()))

    def pooled(self, images: Any, pooling: str | None) -> Pooled:
        """The last layer under each pooling that `pooling` stands for, or with None its tokens."""
        if pooling not in self.known or self.known[pooling][0] is not images:
            (last,) = self.layers(images, None, pooling)
            self.known.update(last.model.known)
        return self.known[pooling][1]

    def layers(self, images: Any, chosen: Layers, pooling: str | None) -> Iterator[Layer]:
        """The chosen layers, which wait on disk, pooled or else as tokens."""
        if pooling and self.unpooled:
            features = Model.of(self.unpooled).features(images)
            yield Layer(1, "", self.knowing(images, pooling, {UNPOOLED: features}), features)
            return
        with contextlib.ExitStack() as stack:
            files: dict[tuple[int, str], IO[bytes]] = {}
            for index, batch in enumerate(self.batches(images)):
                outputs = _chosen(self.outputs(batch), chosen, len(batch), index * self.batch)
                parts = {(n, k): x for n in outputs for k, x in _parts(outputs[n], pooling).items()}
                if not files:
                    require(
                        pooling in (None, "auto", "mean")
                        or any(x.values.ndim > 2 for x in outputs.values()),
                        "probe.pooling has no effect on one vector for each row. Leave it out.",
                    )
                    _require_disk(len(images) * sum(part[0].nbytes for part in parts.values()))
                    files = {key: stack.enter_context(tempfile.TemporaryFile()) for key in parts}
                    shapes = {key: (len(images), *part.shape[1:]) for key, part in parts.items()}
                same = {k: x.shape[1:] for k, x in parts.items()} == {
                    k: s[1:] for k, s in shapes.items()
                }
                require(same, "The shape of a layer changes from one batch to the next.")
                for key, part in parts.items():
                    files[key].write(np.ascontiguousarray(part).data)
                    files[key].flush()
            for n, output in outputs.items():
                result = {
                    name: np.asarray(np.memmap(file, np.float32, "c", shape=shapes[n, name]))
                    for (layer, name), file in files.items()
                    if layer == n
                }
                vectors = result.pop(_SUMMARY, next(iter(result.values())))
                yield Layer(n, output.name, self.knowing(images, pooling, result), vectors)


def _parts(output: Output, pooling: str | None) -> Pooled:
    """What is kept of a batch. Beside tokens or a grid, their mean is kept for the audit."""
    if pooling is None:
        check_shape(output.tokens().shape, len(output.values))
        return {"tokens": output.tokens(), _SUMMARY: output.vectors("mean")}
    parts = {name: output.vectors(name) for name in output.poolings(pooling)}
    return parts | ({_SUMMARY: output.vectors("mean")} if pooling in GRID_SIDES else {})


def raw_model(patch: int) -> Model:
    """The reference that keeps everything: its tokens are patches, and its features the pixels."""
    return dataclasses.replace(Model.of(functools.partial(patchify, patch=patch)), unpooled=pixels)


def constant_model() -> Model:
    """The reference that keeps nothing."""
    return Model(
        lambda x: [Output(np.ones((len(x), 1, 1)))], unpooled=lambda x: np.ones((len(x), 1))
    )


def frozen(
    encoder: nn.Module, variables: dict, plan: Plan | None = None, all_layers: bool = False
) -> Model:
    """A Flax encoder in float32, on all local devices. Only ours can give `all_layers`."""
    devices = jax.local_device_count()
    microbatch = 2 if (plan or default_plan()).kernels == "cpu" else CHUNK
    encode = encode_microbatches(encoder, all_layers and isinstance(encoder, Encoder))

    def outputs(images: np.ndarray) -> list[Output]:
        images = np.asarray(images, np.float32)
        padded = np.pad(images, [(0, -len(images) % (devices * microbatch)), *[(0, 0)] * 3])
        layers = encode(variables, padded.reshape(devices, -1, microbatch, *images.shape[1:]))
        # An oblong map keeps its sides, which a count of tokens wouldn't show.
        *sides, width = layers[0].shape[3:]
        shape = (-1, *(getattr(encoder, "oblong", ()) or sides), width)
        return [Output(np.asarray(x).reshape(shape)[: len(images)]) for x in layers]

    return Model(outputs)


@functools.cache
def encode_microbatches(encoder: nn.Module, all_layers: bool = False) -> Callable:
    """Gives each block's tokens, the last after the final norm, or else just those."""

    def layers(variables: dict, images: jax.Array) -> list:
        if not all_layers:
            return [encoder.apply(variables, images)]
        last, kept = encoder.apply(variables, images, mutable="intermediates")
        return [*kept["intermediates"]["transformer"]["blocks"][:-1], last]

    def encode(variables: dict, microbatches: jax.Array) -> list:
        with jax.default_matmul_precision("highest"):
            return jax.lax.map(functools.partial(layers, variables), microbatches)

    return across_devices(encode, (None, 0))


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


def as_map(x: Any, square: bool) -> Any:
    """A `square` image's map shows its order by two equal axes. PyTorch's has channels first."""
    if getattr(x, "ndim", 0) != 4:
        return x
    tensor, (_, a, b, c) = hasattr(x, "permute"), x.shape
    if not (b == c if square and (a == b) != (b == c) else tensor):
        return x
    return x.permute(0, 2, 3, 1) if tensor else x.transpose(0, 2, 3, 1)


def _chosen(outputs: list[Output], selection: Layers, rows: int, start: int) -> dict[int, Output]:
    depth = len(outputs)
    numbers: Any = range(1, depth + 1) if selection == "all" else selection or [depth]
    has = f"the layers 1 to {depth}" if depth > 1 else "one layer, its output"
    require(depth and max(numbers) <= depth, f"This encoder has {has}. Change --layers.")
    chosen = {n: outputs[n - 1]._replace(values=as_float32(outputs[n - 1].values)) for n in numbers}
    for n, (values, *_) in chosen.items():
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
        f"The tokens need {size / 2**30:,.1f} GiB in {folder}, which has {free / 2**30:,.1f}. "
        "Take fewer --layers or --events, or a smaller --image_size, or set TMPDIR.",
    )
