"""Planted factors: a known number, written into any images at a chosen amplitude."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jepa_readability.data.pixels import Scale, as_shown, image_shape
from jepa_readability.data.simulated import behaviour_of, example_keys, require_pure
from jepa_readability.data.source import (
    BatchFunction,
    ImageSource,
    Labelled,
    ProbeSet,
    Stream,
    Views,
    as_argument,
)
from jepa_readability.data.stored import StoredImages
from jepa_readability.runtime.config import coerce
from jepa_readability.runtime.devices import WHOLE, Share
from jepa_readability.runtime.errors import (
    blaming,
    require,
    require_choice,
    require_range,
    type_name,
)
from jepa_readability.runtime.options import option
from jepa_readability.runtime.plan import Plan
from jepa_readability.runtime.user_code import is_custom, load_class

PLANTED = "planted"  # The factor's name.
STRENGTH = "planted_strength"  # Its size, without its sign.
BY_POSITION = "_by_position"  # Ends the name of either where it is read from the tokens.
TARGETS = (PLANTED, STRENGTH, PLANTED + BY_POSITION, STRENGTH + BY_POSITION)
LOST = 0.05  # A target is lost if no number of rows would take its R² past this.
SWEEP = "sweep"  # In place of plants: stripes of every frequency, at whatever amplitude they need.
_VALUES, _NOISE, _REDRAWN = 3, 4, 5  # Purposes of keys, after a simulator's.
_MOST_AMPLITUDES = 32
_BANDWIDTH = 0.25  # Of the texture, as a share of its frequency.


def _frequency(shape: tuple[int, ...]) -> float:
    """In cycles per pixel. Eight across an image survive a model's resizing, whatever its size."""
    return min(8 / min(shape[:2]), 1 / 4)


@dataclasses.dataclass(frozen=True)
class Plant:
    """A known number, the factor `planted`, that is written into each image.

    A subclass defines `render(key, image, value)` in pure JAX, on one standardised image, and
    perhaps `sample(key)`. The value is otherwise uniform in ±1.

    Attributes:
      amplitude: how strongly, in standard deviations of the pixels.

    Examples:
      >>> class Brighter(jr.Plant):
      ...     def render(self, key, image, value):
      ...         return image + self.amplitude * value
      >>> images = np.random.default_rng(0).random((120, 8, 8))
      >>> print(jr.evaluate("raw", images, plants=[Brighter(3.0)]).table.score[0].round(1))
      1.0
    """

    amplitude: float

    def sample(self, key: jax.Array) -> jax.Array:
        """The factor's value, which is one number."""
        return jax.random.uniform(key, minval=-1)

    def render(self, key: jax.Array, image: jax.Array, value: jax.Array) -> jax.Array:
        """The standardised image (y, x, channels) with `value` in it. It may gain channels."""
        raise NotImplementedError(f"{type(self).__name__} must define render(key, image, value).")


class Pattern(Plant):
    """The value scales fixed diagonal stripes, so a linear probe of the pixels can read it.

    Examples:
      >>> image = jr.Pattern(0.1).render(jax.random.key(0), jnp.zeros((32, 32, 1)), value=1.0)
      >>> print(f"{image.std():.2f}")
      0.10
    """

    @staticmethod
    def stripes(shape: tuple[int, ...], count: int | None = None) -> np.ndarray:
        """Of zero mean and unit mean square, with `count` of them along the shorter side."""
        rows, columns, _ = np.indices(shape)
        frequency = count / min(shape[:2]) if count else _frequency(shape)
        wave = np.cos(2 * np.pi * frequency * (rows + columns + 0.5))
        return ((wave - wave.mean()) / wave.std()).astype(np.float32)

    def render(self, key: jax.Array, image: jax.Array, value: jax.Array) -> jax.Array:
        return image + self.amplitude * value * self.stripes(image.shape)


class Texture(Plant):
    """The value turns a streaky noise from 0° to 90°. Only the pixels' covariance shows it.

    Examples:
      >>> image = jr.Texture(0.5).render(jax.random.key(0), jnp.zeros((256, 256, 1)), value=0.0)
      >>> image.shape
      (256, 256, 1)
    """

    def render(self, key: jax.Array, image: jax.Array, value: jax.Array) -> jax.Array:
        sides, angle = image.shape[:2], (value + 1) * jnp.pi / 4
        grid = np.stack(np.meshgrid(*map(np.fft.fftfreq, sides), indexing="ij"), -1)
        offsets = grid / _frequency(sides) - jnp.array([jnp.sin(angle), jnp.cos(angle)])
        band = jax.nn.softmax(-jnp.square(offsets / _BANDWIDTH).sum(-1), (0, 1))
        real, imaginary = jax.random.normal(key, (2, *sides)) * jnp.sqrt(band)
        noise = jnp.fft.fft2(real + 1j * imaginary).real  # Of unit variance, as `band` sums to 1.
        return image + self.amplitude * noise[..., None]


class Bits(Plant):
    """The value's first binary digits, as channels of ±1 (Chen, Luo and Li, 2021).

    Examples:
      >>> image = jr.Bits(2).render(jax.random.key(0), jnp.zeros((4, 4, 1)), value=0.25)
      >>> print(image[0, 0])  # The value lies in the third quarter of ±1.
      [ 0.  1. -1.]
    """

    def render(self, key: jax.Array, image: jax.Array, value: jax.Array) -> jax.Array:
        digits = jnp.floor((value + 1) * 2.0 ** np.arange(int(self.amplitude))) % 2
        return jnp.dstack(
            [image, jnp.broadcast_to(2 * digits - 1, (*image.shape[:2], len(digits)))]
        )


PLANTS: dict[str, type[Plant]] = {"pattern": Pattern, "texture": Texture, "bits": Bits}


def parse_plant(text: str) -> tuple[str, tuple[float, ...]]:
    """From `KIND:AMPLITUDE[,AMPLITUDE...]`, the kind, and its amplitudes from the greatest down."""
    require(text != SWEEP, f"{option('plant', SWEEP)} is for `probe` and `evaluate`.")
    kind, _, numbers = text.rpartition(":")
    require(
        kind.strip() and numbers.strip() and not kind.endswith(".py"),
        f"{option('plant')} must be KIND:AMPLITUDE[,AMPLITUDE...], such as pattern:0.03,0.1, not "
        f"{text!r}.",
    )
    amplitudes = set(coerce(f"An amplitude of {option('plant')}", numbers, (0.0,)))
    require_range("The number of amplitudes", len(amplitudes), 1, _MOST_AMPLITUDES)
    for amplitude in amplitudes:
        _check_amplitude(kind.strip(), amplitude)
    return kind.strip(), tuple(sorted(amplitudes, reverse=True))


def named_plant(kind: str, amplitude: float) -> Plant:
    """A built-in plant, or the user's `FILE.py:Class`."""
    if not is_custom(kind):
        require_choice("The kind of plant", kind, (*PLANTS, "FILE.py:Class"))
    _check_amplitude(kind, amplitude)
    cls: type = PLANTS.get(kind) or load_class(kind, Plant)
    with blaming(f"{cls.__name__}({amplitude:g}) failed"):
        return cls(amplitude)


def is_sweep(given: Any) -> bool:
    return isinstance(given, str) and given == SWEEP


def as_plants(given: Any) -> list[Plant]:
    """From text, a plant, or a list of one kind of plant, to plants from the faintest up."""
    if isinstance(given, str):
        kind, amplitudes = parse_plant(given)
        return [named_plant(kind, amplitude) for amplitude in reversed(amplitudes)]
    plants = list(given) if isinstance(given, list | tuple) else [given]
    for plant in plants:
        is_plant = isinstance(plant, Plant)
        require(is_plant, f"A plant must be such as Pattern(0.1), not {type_name(plant)}.")
        _check_amplitude(kind_of_plant(plant), plant.amplitude)
    require_range("The number of plants", len(plants), 1, _MOST_AMPLITUDES)
    one_kind = len(set(map(type, plants))) == 1
    distinct = len({plant.amplitude for plant in plants}) == len(plants)
    require(one_kind and distinct, "The plants must be of one kind, and differ in amplitude.")
    return sorted(plants, key=lambda plant: plant.amplitude)


def require_no_planted(factors: Mapping[str, Any]) -> None:
    for name in TARGETS:
        require(
            name not in factors,
            f"These data have a factor named {name}. Rename it, or leave it out of "
            f"{option('data.factors')}.",
        )


def kind_of_plant(plant: Plant) -> str:
    """A built-in plant's name, or else its class's."""
    names = {cls: name for name, cls in PLANTS.items()}
    return names.get(type(plant), type(plant).__name__)


def _check_amplitude(kind: str, amplitude: float) -> None:
    require_range(f"The amplitude of {kind}", amplitude, 0, 16 if kind == "bits" else 1000)
    require(kind != "bits" or amplitude % 1 == 0, "The amplitude of bits is their whole number.")


@dataclasses.dataclass(frozen=True, eq=False)
class CheckedPlant:
    """A plant that has been seen to work, on batches of images in their own unit."""

    plant: Plant
    scale: Scale  # Of the images, whose deviation is the amplitude's unit.
    clean_shape: tuple[int, ...]
    shape: tuple[int, ...]  # Of a planted image.

    def sample(self, keys: jax.Array) -> jax.Array:
        return jax.vmap(self.plant.sample)(keys).astype(jnp.float32)

    def render(self, keys: jax.Array, images: jax.Array, values: jax.Array) -> jax.Array:
        planted = jax.vmap(self.plant.render)(keys, self.scale(images), values)
        return self.scale.sized(self.shape[-1]).undo(planted)

    @functools.cached_property
    def behaviour(self) -> str:
        def examples(keys: jax.Array) -> tuple:
            images = jax.random.normal(keys[0], (len(keys), *self.clean_shape))
            values = self.sample(keys)
            planted = jax.vmap(self.plant.render)(keys, images, values)
            # The change alone, since the images would drown a faint one.
            return values, planted.at[..., : images.shape[-1]].subtract(images)

        return behaviour_of(examples)

    @functools.cached_property
    def median(self) -> np.ndarray:
        return np.sort(self.values(np.arange(1001)))[500]

    @functools.cached_property
    def is_random(self) -> bool:
        """Whether one value looks different from image to image."""
        blank = np.zeros((2, *self.clean_shape), np.float32)
        return not np.array_equal(*self.into(blank, np.arange(2), self.values(np.zeros(2, int))))

    @functools.cached_property
    def has_strength(self) -> bool:
        """Whether the value has a sign, and scales the plant, so that 0 plants nothing."""
        if self.shape != self.clean_shape or self.values(np.arange(1001)).min() >= 0:
            return False
        image = jax.random.normal(jax.random.key(0), self.shape)
        return bool(jnp.allclose(self.plant.render(jax.random.key(0), image, jnp.zeros(())), image))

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


def checked_plant(plant: Plant, scale: Scale, shape: tuple[int, ...]) -> CheckedPlant:
    """The plant for images of this scale and shape, once it has been seen to compile."""
    name = type(plant).__name__

    def example(key: jax.Array) -> tuple:
        value = jnp.asarray(plant.sample(key), jnp.float32)
        return value, plant.render(key, jnp.zeros(shape), value)

    value, image = require_pure(example, name)
    require(not value.shape, f"{name}.sample must return one number, not {value.shape}.")
    require(
        len(image.shape) == 3 and image.shape[:2] == shape[:2] and image.shape[2] >= shape[2],
        f"{name}.render must return an image of {shape}, or with more channels.",
    )
    return CheckedPlant(plant, scale, shape, image_shape(image.shape, name))


@dataclasses.dataclass(frozen=True)
class PlantedRows:
    """Images that are planted only when they are sliced, each always in the same way."""

    images: Any
    plant: CheckedPlant
    values: np.ndarray
    rows: np.ndarray  # Each one's place among the `images`.

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, which: Any) -> np.ndarray:
        rows = self.rows[which]
        return self.plant.into(self.images[rows], rows, self.values[which])

    def with_value(self, which: np.ndarray, value: Any) -> "PlantedRows":
        """Some of the images with another value, and otherwise the same."""
        values = np.full(len(which), value, np.float32)
        return dataclasses.replace(self, values=values, rows=self.rows[which])


@dataclasses.dataclass(frozen=True)
class Planted(ImageSource):
    """Another source, with a factor planted after its augmentations.

    Attributes:
      scale: standardises a planted image for the encoder.
      condition: how the views relate to the planted value.
      labelled: whether batches also hold that value, for the supervised reference.
    """

    base: ImageSource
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
        plant = self.plant.plant
        return f"{self.base.probe_key} {id(type(plant))} {plant.amplitude}"

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.plant.shape

    @property
    def pixel_scale(self) -> Scale:
        return self.base.pixel_scale

    def pixel_range(self, plan: Plan) -> tuple[float, float]:
        return self.base.pixel_range(plan)

    @property
    def clean(self) -> ImageSource:
        return self.base

    def example(self, events: int, plan: Plan) -> np.ndarray:
        """A test image as it is and with a large value planted, for a figure."""
        clean = self.base.probe_set(events, plan).inputs[-1:]
        value = self.plant.values(np.arange(100)).max(keepdims=True)
        pair = clean, self.plant.into(clean, np.arange(1), value)
        return np.concatenate([as_shown(image, self.pixel_range(plan)) for image in pair])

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
        require_no_planted(clean.factors)
        rows = np.arange(len(clean.inputs))
        values = self.plant.values(rows)
        factors = {PLANTED: values.astype(float), **clean.factors}
        inputs = PlantedRows(clean.inputs, self.plant, values, rows)
        return clean._replace(inputs=inputs, factors=factors)

    def replicas(self, events: int, replicas: int, plan: Plan) -> Iterator[tuple[str, np.ndarray]]:
        numbers = np.arange(events).repeat(replicas)
        # The test rows come last.
        inputs = self.base.make_probe_set(6 * events, plan).inputs
        redrawn = self.plant.values(np.arange(len(numbers)), _REDRAWN)
        yield PLANTED, self.plant.into(inputs[-1 - numbers % len(inputs)], numbers, redrawn)
        if not isinstance(self.base, StoredImages):
            for name, images in self.base.replicas(events, replicas, plan):
                yield name, self.plant.into(images, numbers, self.plant.values(numbers))
