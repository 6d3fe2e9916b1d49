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
from jepa_readability.data.pixels import Scale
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
_OTHER_UNITS = 10  # Times larger or smaller than in training.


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
      scale: of the pixels that it was trained on, if that is known.
    """

    module: nn.Module = dataclasses.field(repr=False)
    variables: dict = dataclasses.field(repr=False)
    prepare: Callable = dataclasses.field(default=unchanged, repr=False)
    image_shape: tuple[int, ...] = ()
    copy: str = "none"
    step: int | None = None
    exposure: Exposure | None = dataclasses.field(default=None, repr=False)
    scale: Scale | None = dataclasses.field(default=None, repr=False)

    def __call__(self, images: Any) -> Any:
        """Traced images go through at once. Others go in batches, and give a NumPy array."""
        if not isinstance(images, jax.core.Tracer):
            array = to_numpy("`images`", images)
            is_batch = array.ndim >= 3 and len(array) and np.can_cast(array.dtype, np.float64)
            require(
                is_batch, f"The encoder takes a batch of images, not {array.dtype} {array.shape}."
            )
            self.require_units(array[:256])
            return self.model()(array)
        with jax.default_matmul_precision("highest"):
            tokens: Any = self.module.apply(self.variables, self.prepare(images).astype("float32"))
        return _with_oblong_sides(self.module, tokens)

    def require_units(self, images: np.ndarray) -> None:
        """Refuses images in 0 to 1 where it trained on 0 to 255, and the like."""
        if self.scale is None or self.scale == Scale((0.0,), (1.0,)).sized(len(self.scale.std)):
            return
        trained = max(abs(mean) + std for mean, std in zip(*self.scale, strict=True))
        given = float(np.abs(images, dtype=float).max())
        is_smaller = given < trained / _OTHER_UNITS and images.min() < images.max()
        is_larger = np.abs(images, dtype=float).mean() > trained * _OTHER_UNITS
        require(
            not (is_smaller or is_larger),
            f"This encoder was trained on pixels of about {self.scale.mean[0]:.3g} ± "
            f"{self.scale.std[0]:.3g}, but these are from {float(images.min()):.3g} to "
            f"{float(images.max()):.3g}. Give them in the same units.",
        )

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
