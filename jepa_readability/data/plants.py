"""Planted factors: a known number, written into any images at a chosen amplitude."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jepa_readability.data.pixels import Scale, image_shape
from jepa_readability.data.simulated import example_keys, require_pure
from jepa_readability.data.source import (
    BatchFunction,
    Labelled,
    ProbeSet,
    Source,
    Stream,
    Views,
    as_argument,
)
from jepa_readability.data.stored import StoredImages
from jepa_readability.runtime.config import coerce
from jepa_readability.runtime.devices import WHOLE, Share
from jepa_readability.runtime.errors import blaming, require, require_choice, require_range
from jepa_readability.runtime.plan import Plan
from jepa_readability.runtime.user_code import is_custom, load_class

PLANTED = "planted"  # The factor's name.
_VALUES, _NOISE, _REDRAWN = 3, 4, 5  # Purposes of keys, after a simulator's.
_BANDWIDTH = 0.25  # Of the texture, as a share of its frequency.


def _frequency(shape: tuple[int, ...]) -> float:
    """In cycles per pixel. Eight across an image survive a model's resizing, whatever its size."""
    return min(8 / min(shape[:2]), 1 / 4)


@dataclasses.dataclass(frozen=True)
class Plant:
    """Two pure functions on one example. A subclass defines `render`."""

    amplitude: float

    def sample(self, key: jax.Array) -> jax.Array:
        """The factor's value, which is one number."""
        return jax.random.uniform(key, minval=-1)

    def render(self, key: jax.Array, image: jax.Array, value: jax.Array) -> jax.Array:
        """The standardised image (y, x, channels) with `value` in it. It may gain channels."""
        raise NotImplementedError(f"{type(self).__name__} must define render(key, image, value).")


class Pattern(Plant):
    """The value scales fixed diagonal stripes, so a linear probe of the pixels can read it."""

    @staticmethod
    def stripes(shape: tuple[int, ...]) -> np.ndarray:
        """Of zero mean and unit mean square."""
        rows, columns, _ = np.indices(shape)
        wave = np.cos(2 * np.pi * _frequency(shape) * (rows + columns + 0.5))
        return ((wave - wave.mean()) / wave.std()).astype(np.float32)

    def render(self, key: jax.Array, image: jax.Array, value: jax.Array) -> jax.Array:
        return image + self.amplitude * value * self.stripes(image.shape)


class Texture(Plant):
    """The value turns a streaky noise from 0° to 90°. Only the pixels' covariance shows it."""

    def render(self, key: jax.Array, image: jax.Array, value: jax.Array) -> jax.Array:
        sides, angle = image.shape[:2], (value + 1) * jnp.pi / 4
        grid = np.stack(np.meshgrid(*map(np.fft.fftfreq, sides), indexing="ij"), -1)
        offsets = grid / _frequency(sides) - jnp.array([jnp.sin(angle), jnp.cos(angle)])
        band = jax.nn.softmax(-jnp.square(offsets / _BANDWIDTH).sum(-1), (0, 1))
        real, imaginary = jax.random.normal(key, (2, *sides)) * jnp.sqrt(band)
        noise = jnp.fft.fft2(real + 1j * imaginary).real  # Of unit variance, as `band` sums to 1.
        return image + self.amplitude * noise[..., None]


class Bits(Plant):
    """The value's first binary digits, as channels of ±1 (Chen, Luo and Li, 2021)."""

    def render(self, key: jax.Array, image: jax.Array, value: jax.Array) -> jax.Array:
        digits = jnp.floor((value + 1) * 2.0 ** np.arange(int(self.amplitude))) % 2
        return jnp.dstack(
            [image, jnp.broadcast_to(2 * digits - 1, (*image.shape[:2], len(digits)))]
        )


PLANTS: dict[str, type[Plant]] = {"pattern": Pattern, "texture": Texture, "bits": Bits}


def parse_plant(text: str) -> tuple[str, tuple[float, ...]]:
    """The kind in `--plant`, and its amplitudes from the greatest down."""
    kind, _, numbers = text.rpartition(":")
    require(
        kind.strip() and numbers.strip() and not kind.endswith(".py"),
        f"--plant must be KIND:AMPLITUDE[,AMPLITUDE...], such as pattern:0.03,0.1, not {text!r}.",
    )
    amplitudes = set(coerce("An amplitude of --plant", numbers, (0.0,)))
    require_range("The number of amplitudes", len(amplitudes), 1, 32)
    for amplitude in amplitudes:
        _check_amplitude(kind.strip(), amplitude)
    return kind.strip(), tuple(sorted(amplitudes, reverse=True))


def _check_amplitude(kind: str, amplitude: float) -> None:
    require_range(f"The amplitude of {kind}", amplitude, 0, 16 if kind == "bits" else 1000)
    require(kind != "bits" or amplitude % 1 == 0, "The amplitude of bits is their whole number.")


@dataclasses.dataclass(frozen=True, eq=False)
class CheckedPlant:
    """A plant that has been seen to work, on batches of images in their own unit."""

    plant: Plant
    scale: Scale  # Of the images, whose deviation is the amplitude's unit.
    shape: tuple[int, ...]  # Of a planted image.

    def sample(self, keys: jax.Array) -> jax.Array:
        return jax.vmap(self.plant.sample)(keys).astype(jnp.float32)

    def render(self, keys: jax.Array, images: jax.Array, values: jax.Array) -> jax.Array:
        planted = jax.vmap(self.plant.render)(keys, self.scale(images), values)
        return self.scale.sized(self.shape[-1]).undo(planted)

    @functools.cached_property
    def median(self) -> np.ndarray:
        return np.sort(self.values(np.arange(1001)))[500]

    def values(self, numbers: np.ndarray, purpose: int = _VALUES) -> np.ndarray:
        """Those of the fixed examples with these numbers."""
        values = np.asarray(self.sample(example_keys(purpose, numbers)))
        require(np.isfinite(values).all(), "The plant's `sample` gives NaN or infinity. Fix it.")
        return values

    def into(self, images: np.ndarray, numbers: np.ndarray, values: np.ndarray) -> np.ndarray:
        planted = np.asarray(self._compiled(images, numbers, values))
        require(np.isfinite(planted).all(), "The plant's `render` gives NaN or infinity. Fix it.")
        return planted

    @functools.cached_property
    def _compiled(self) -> Any:
        return jax.jit(lambda x, n, values: self.render(example_keys(_NOISE, n), x, values))


def make_plant(kind: str, amplitude: float, scale: Scale, shape: tuple[int, ...]) -> CheckedPlant:
    """A built-in plant or the user's `FILE.py:Class`, for images of this scale and shape."""
    if not is_custom(kind):
        require_choice("The kind of plant", kind, (*PLANTS, "FILE.py:Class"))
    _check_amplitude(kind, amplitude)
    cls: type = PLANTS.get(kind) or load_class(kind, Plant)
    return _checked(cls, amplitude, scale, shape)


@functools.lru_cache(maxsize=64)
def _checked(cls: type, amplitude: float, scale: Scale, shape: tuple[int, ...]) -> CheckedPlant:
    with blaming(f"{cls.__name__}({amplitude:g}) failed"):
        plant = cls(amplitude)

    def example(key: jax.Array) -> tuple:
        value = jnp.asarray(plant.sample(key), jnp.float32)
        return value, plant.render(key, jnp.zeros(shape), value)

    value, image = require_pure(example, cls.__name__)
    require(not value.shape, f"{cls.__name__}.sample must return one number, not {value.shape}.")
    require(
        len(image.shape) == 3 and image.shape[:2] == shape[:2] and image.shape[2] >= shape[2],
        f"{cls.__name__}.render must return an image of {shape}, or with more channels.",
    )
    return CheckedPlant(plant, scale, image_shape(image.shape, cls.__name__))


@dataclasses.dataclass(frozen=True)
class PlantedRows:
    """Images that are planted only when they are sliced, each always in the same way."""

    images: Any
    plant: CheckedPlant
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, which: Any) -> np.ndarray:
        return self.plant.into(self.images[which], np.arange(len(self))[which], self.values[which])


@dataclasses.dataclass(frozen=True)
class Planted(Source):
    """Another source, with a factor planted after its augmentations.

    Attributes:
      scale: standardises a planted image for the encoder.
      condition: how the views relate to the planted value.
      labelled: whether batches also hold that value, for the supervised reference.
    """

    base: Any  # A source that has a `scale`, and says whether its view is `single`.
    plant: CheckedPlant
    scale: Scale
    condition: str = "shared"
    labelled: bool = False

    @property
    def identity(self) -> Mapping[str, Any]:
        return {**self.base.identity, "data.shape": self.plant.shape}

    @property
    def sparse(self) -> bool:  # type: ignore[override]
        return self.base.sparse

    @property
    def probe_key(self) -> str:
        return f"{self.base.probe_key} {id(self.plant)}"

    def stream(self, size: int, plan: Plan) -> Stream | None:
        return self.base.stream(size, plan)

    def batches(self, size: int, plan: Plan) -> BatchFunction:
        constant = self.plant.median if self.condition == "constant" else None
        views = functools.partial(self._views, size, constant)
        return Partial(views, as_argument(self.base.batches(size, plan)))

    def _views(
        self,
        size: int,
        constant: Any,
        draw: Partial,
        key: jax.Array,
        share: Share = WHOLE,
        **rows: Any,
    ) -> Views | Labelled:
        clean = [self.base.scale.undo(view) for view in share.own(draw(key, share, **rows))]
        keys = share.own(list(jax.random.split(jax.random.fold_in(key, 2**31), (4, size))))
        values = (
            self.plant.sample(keys[0]) if constant is None else jnp.full(len(keys[0]), constant)
        )
        others = self.plant.sample(keys[1]) if self.condition == "redrawn" else values
        first = self.scale(self.plant.render(keys[2], clean[0], values))
        second = self.scale(self.plant.render(keys[3], clean[1], others))
        views = Views(first, first if self.base.single else second)
        return share.whole(Labelled(*views, values) if self.labelled else views)

    def make_probe_set(self, size: int, plan: Plan) -> ProbeSet:
        clean = self.base.probe_set(size, plan)
        values = self.plant.values(np.arange(len(clean.inputs)))
        factors = {PLANTED: values.astype(float), **clean.factors}
        return clean._replace(inputs=PlantedRows(clean.inputs, self.plant, values), factors=factors)

    def replicas(self, events: int, replicas: int, plan: Plan) -> Iterator[tuple[str, np.ndarray]]:
        numbers = np.arange(events).repeat(replicas)
        # The test rows come last.
        inputs = self.base.make_probe_set(6 * events, plan).inputs
        redrawn = self.plant.values(np.arange(len(numbers)), _REDRAWN)
        yield PLANTED, self.plant.into(inputs[-1 - numbers % len(inputs)], numbers, redrawn)
        if not isinstance(self.base, StoredImages):
            for name, images in self.base.replicas(events, replicas, plan):
                yield name, self.plant.into(images, numbers, self.plant.values(numbers))
