"""A Flax module with its weights, as a function and as a `Model`; and the untrained twin."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from jepa_readability.data.arrays import to_numpy
from jepa_readability.data.exposure import Exposure
from jepa_readability.data.source import ImageSource
from jepa_readability.encoders.layers import Output
from jepa_readability.encoders.model import CHUNK, Model
from jepa_readability.encoders.tokens import pixels
from jepa_readability.models import Encoder
from jepa_readability.models.adapter import calibrated
from jepa_readability.models.encoder import patchify, untrained
from jepa_readability.runtime.devices import across_devices
from jepa_readability.runtime.errors import require
from jepa_readability.runtime.plan import Plan, default_plan

_CALIBRATION_IMAGES = 256


def unchanged(images: Any) -> Any:
    return images


@dataclasses.dataclass(frozen=True, eq=False)
class FlaxEncoder:
    """A trained encoder, as a function from images to tokens. It works under `jit` and `grad`.

    Attributes:
      module: the Flax module.
      variables: its weights, for `module.apply`.
      prepare: checks images, and scales them as training did.
      image_shape: of the images that it was trained on, or () if that is unknown.
      copy: `ema`, `online`, or `none` if it comes from no run.
      step: of training, if it is known.
      exposure: to stored images in training, if it had any.
    """

    module: nn.Module = dataclasses.field(repr=False)
    variables: dict = dataclasses.field(repr=False)
    prepare: Callable = dataclasses.field(default=unchanged, repr=False)
    image_shape: tuple[int, ...] = ()
    copy: str = "none"
    step: int | None = None
    exposure: Exposure | None = dataclasses.field(default=None, repr=False)

    def __call__(self, images: Any) -> Any:
        """Traced images go through at once. Others go in batches, and give a NumPy array."""
        if not isinstance(images, jax.core.Tracer):
            array = to_numpy("`images`", images)
            is_batch = array.ndim >= 3 and len(array) and np.can_cast(array.dtype, np.float64)
            require(
                is_batch, f"The encoder takes a batch of images, not {array.dtype} {array.shape}."
            )
            return self.model()(array)
        with jax.default_matmul_precision("highest"):
            tokens: Any = self.module.apply(self.variables, self.prepare(images).astype("float32"))
        return _with_oblong_sides(self.module, tokens)

    def model(self, plan: Plan | None = None, all_layers: bool = False) -> Model:
        return frozen(self.module, self.variables, plan, all_layers).after(self.prepare)


def untrained_encoder(
    module: nn.Module, prepare: Callable, seed: int, source: ImageSource, events: int, plan: Plan
) -> FlaxEncoder:
    """With new weights, and any batch norm set on the probes' training images."""
    variables = untrained(module, jax.random.key(seed), source.image_shape)
    if "batch_stats" in variables:
        examples = source.probe_set(events, plan)
        count = min(examples.splits.train.stop, _CALIBRATION_IMAGES)
        variables = calibrated(module, variables, prepare(examples.inputs[:count]))
    return FlaxEncoder(module, variables, prepare, step=0)


def raw_model(patch: int) -> Model:
    """The reference that keeps everything: its tokens are patches, and its features the pixels."""
    return dataclasses.replace(Model.of(functools.partial(patchify, patch=patch)), unpooled=pixels)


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
        by_image = (np.asarray(x).reshape(-1, *x.shape[3:])[: len(images)] for x in layers)
        return [Output(_with_oblong_sides(encoder, x)) for x in by_image]

    return Model(outputs)


def _with_oblong_sides(encoder: nn.Module, tokens: Any) -> Any:
    """An oblong map keeps its sides, which a count of tokens wouldn't show."""
    sides = getattr(encoder, "oblong", ())
    return tokens.reshape(len(tokens), *sides, -1) if sides else tokens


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
