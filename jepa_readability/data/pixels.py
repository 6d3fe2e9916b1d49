"""What is done to a user's images before an encoder sees them: scaling, and augmentations."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jepa_readability.runtime.errors import blaming, require, require_range

SIDES = (4, 1024)
MOST_CHANNELS = 64
_ASPECT = 4 / 3
_NODATA = (-999, -9999, -32767, -32768, 9999, 32767, 65535)


def image_shape(shape: tuple[int, ...], what: str) -> tuple[int, int, int]:
    """(height, width, channels) of one image, if it is usable."""
    full = (*shape, 1)[:3]
    require(
        len(shape) in (2, 3)
        and all(SIDES[0] <= side <= SIDES[1] for side in full[:2])
        and 1 <= full[2] <= MOST_CHANNELS,
        f"An image of {what} has the shape {shape}. It must be (height, width) or (height, width, "
        f"channels), with sides of {SIDES[0]} to {SIDES[1]:,} and up to {MOST_CHANNELS} channels.",
    )
    return full  # type: ignore[return-value]


def has_channels_first(shape: tuple[int, ...], axis: int, strict: bool, what: str) -> bool:
    """Whether one image of this shape is (channels, height, width). `axis` is the user's word."""
    require(axis in (0, 1, -1, 3), "data.channel_axis must be 1 or -1.")
    if axis or len(shape) != 3:
        return len(shape) == 3 and axis == 1
    a, b, c = shape
    if c <= 4 or not strict:
        return a in (1, 3, 4) and min(b, c) > 4
    first, last = a <= 4 or a != b == c, a == b != c
    require(
        first or last or min(a, c) > MOST_CHANNELS,
        f"An image of {what} has the shape {shape}, which doesn't show where its channels are. "
        "Give --config.data.channel_axis=1 if they come first, or -1 if last.",
    )
    return first


def filled(images: np.ndarray, nodata: str) -> np.ndarray:
    """Pixels of the value `nodata` take the mean of the rest of their image and channel."""
    if nodata in ("", "none"):
        return images
    with blaming(f"data.nodata must be a number, nan or none, not {nodata!r}"):
        value = float(nodata)
    valid = ~np.isclose(images, value, rtol=1e-7, atol=0, equal_nan=True)
    sums, counts = images.sum((1, 2), float, where=valid), valid.sum((1, 2))
    means = np.where(counts, sums / counts.clip(1), sums.sum(0) / counts.sum(0).clip(1))
    return np.where(valid, images, means[:, None, None])


def refuse_nodata(sample: np.ndarray, span: tuple[float, float], what: str) -> None:
    """Refuses a least or greatest pixel that lies so far from the rest that it must be a mark."""
    for value in span:
        rest = sample[sample != value]
        low, high = (float(rest.min()), float(rest.max())) if rest.size else (0, 0)
        gap, usual = max(low - value, value - high), value in _NODATA or abs(value) > 1e19
        require(
            low == high or not value or gap <= (high - low) * (0.5 if usual else 100),
            f"{what} has pixels of {value:g}, and others from {low:g} to {high:g}. If that marks "
            f"missing data, give --config.data.nodata={value:.9g}, and otherwise =none.",
        )


class Scale(NamedTuple):
    """Each channel's mean and standard deviation."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, images: np.ndarray) -> "Scale":
        """To two digits of the spread, so that every device finds the same values."""
        channels = images.reshape(-1, images.shape[-1]).T
        moments = [(x.mean(dtype=float), x.std(dtype=float) if np.ptp(x) else 1) for x in channels]
        digits = [1 - math.floor(math.log10(std)) for _, std in moments]
        rounded = [
            [round(float(x), d) for x in pair] for pair, d in zip(moments, digits, strict=True)
        ]
        return cls(*zip(*rounded, strict=True))

    def __call__(self, images: Any) -> Any:
        mean, std = (np.array(values, np.float32) for values in self)
        return (images.astype(np.float32) - mean) / std

    def for_shape(self, shape: tuple[int, ...]) -> Callable[[np.ndarray], np.ndarray]:
        """This scaling, for images as the user has them, which must be of `shape`."""

        def scale(images: np.ndarray) -> np.ndarray:
            images = np.asarray(images)[..., None] if np.ndim(images) == 3 else np.asarray(images)
            same = images.shape[1:] == tuple(shape)
            require(same, f"This encoder is for images of {tuple(shape)}, not {images.shape[1:]}.")
            return self(images)

        return scale


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """Random changes to a standardised image. Each teaches an encoder to ignore something.

    Attributes:
      crop: the least share of the area that a crop keeps before it is resized; 1 turns it off.
      flip: mirrors left and right, half the time.
      brightness: the largest shift, in standard deviations of the data.
      contrast: the largest relative change of the spread about the image's mean.
      noise: the standard deviation of noise per pixel, in the same unit.
    """

    crop: float = 0.6
    flip: bool = False
    brightness: float = 0.2
    contrast: float = 0.2
    noise: float = 0.0

    def __post_init__(self) -> None:
        require_range("augment.crop", self.crop, 0.01, 1)
        require_range("augment.contrast", self.contrast, 0, 1)
        for name in ("brightness", "noise"):
            require_range(f"augment.{name}", getattr(self, name), 0, 100)

    def effects(self) -> list[str]:
        """What these augmentations change, in words."""
        effects = {
            "a crop changes position, size and aspect": self.crop < 1,
            "a flip changes orientation and horizontal position": self.flip,
            "brightness and contrast change intensity": self.brightness or self.contrast,
            "noise hides fine texture": self.noise,
        }
        return [text for text, active in effects.items() if active]

    def __call__(self, geometry: jax.Array, key: jax.Array, image: jax.Array) -> jax.Array:
        """One image (height, width, channels). Equal `geometry` keys give one crop and flip."""
        area, aspect, top, left, side = jax.random.uniform(geometry, (5,))
        if self.crop < 1:
            stretch = _ASPECT ** ((aspect - 0.5) * jnp.array([1, -1]))
            kept = jnp.minimum(jnp.sqrt(self.crop + (1 - self.crop) * area) * stretch, 1)
            corner = jnp.array([top, left]) * (1 - kept) * np.array(image.shape[:2])
            image = jax.image.scale_and_translate(
                image, image.shape, (0, 1), 1 / kept, -corner / kept, "linear", antialias=False
            )
        if self.flip:
            image = jnp.where(side < 0.5, image[:, ::-1], image)
        tone, grain = jax.random.split(key)
        shift, gain = jax.random.uniform(tone, (2,), minval=-1)
        image += self.brightness * shift + self.contrast * gain * (image - image.mean())
        return image + self.noise * jax.random.normal(grain, image.shape) if self.noise else image


NO_AUGMENTATION = Augmentation(1.0, False, 0.0, 0.0, 0.0)
