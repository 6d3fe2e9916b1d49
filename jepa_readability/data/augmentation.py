"""The random changes that make two views of a stored image."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jepa_readability.data.pixels import Scale
from jepa_readability.runtime.errors import blaming, require, require_range
from jepa_readability.runtime.user_code import is_custom, load_function

_ASPECT = 4 / 3
_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_BLUR = 2 / 224  # The largest deviation, as a share of the side: SimCLR's 2 pixels of 224.


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """Random changes to a standardised image. Each teaches an encoder to ignore something.

    Attributes:
      crop: the least share of the area that a crop keeps before it is resized; 1 turns it off.
      flip: mirrors left and right, half the time.
      brightness: the largest shift, in standard deviations of the data.
      contrast: the largest relative change of the spread about the image's mean.
      noise: the standard deviation of noise per pixel, in the same unit.
      saturation: its largest relative change, in an image of three channels.
      hue: its largest turn, as a share of the circle.
      greyscale: the chance of losing all colour.
      blur: the chance of a Gaussian blur.
      function: your own, as `FILE.py:name`, from a key and a standardised image to another. It
        comes last.
    """

    crop: float = 0.6
    flip: bool = False
    brightness: float = 0.2
    contrast: float = 0.2
    noise: float = 0.0
    saturation: float = 0.0
    hue: float = 0.0
    greyscale: float = 0.0
    blur: float = 0.0
    function: str = ""

    def __post_init__(self) -> None:
        require_range("augment.crop", self.crop, 0.01, 1)
        for name in ("contrast", "saturation", "hue", "greyscale", "blur"):
            require_range(f"augment.{name}", getattr(self, name), 0, 1)
        require(
            not self.function or is_custom(self.function), "augment.function must be FILE.py:name."
        )
        for name in ("brightness", "noise"):
            require_range(f"augment.{name}", getattr(self, name), 0, 100)

    def effects(self) -> list[str]:
        """What these augmentations change, in words."""
        effects = {
            "a crop changes position, size and aspect": self.crop < 1,
            "a flip changes orientation and horizontal position": self.flip,
            "brightness and contrast change intensity": self.brightness or self.contrast,
            "noise and blur hide fine texture": self.noise or self.blur,
            "jitter and greyscale change colour": self.saturation or self.hue or self.greyscale,
        }
        return [text for text, active in effects.items() if active]

    def __call__(
        self, geometry: jax.Array, key: jax.Array, image: jax.Array, scale: Scale | None = None
    ) -> jax.Array:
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
        colour, blur, own = jax.random.split(jax.random.fold_in(key, 2), 3)
        if image.shape[-1] == 3 and (self.saturation or self.hue or self.greyscale):
            mean, std = (np.array(x, np.float32) for x in scale or (0, 1))
            image = (self._recoloured(colour, image * std + mean) - mean) / std
        if self.blur:
            image = self._blurred(blur, image)
        if self.noise:
            image += self.noise * jax.random.normal(grain, image.shape)
        return self._own(own, image) if self.function else image

    def _recoloured(self, key: jax.Array, rgb: jax.Array) -> jax.Array:
        """Scales and turns the chroma of YIQ, which leaves the luma as it is."""
        gain, turn, grey = jax.random.uniform(key, (3,))
        gain = (1 + self.saturation * (2 * gain - 1)) * (grey >= self.greyscale)
        angle = 2 * jnp.pi * self.hue * (2 * turn - 1)
        cos, sin = gain * jnp.cos(angle), gain * jnp.sin(angle)
        change = jnp.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]])
        return rgb @ (np.linalg.inv(_YIQ) @ change @ _YIQ).T

    def _blurred(self, key: jax.Array, image: jax.Array) -> jax.Array:
        chance, size = jax.random.uniform(key, (2,))
        deviation = jnp.where(chance < self.blur, size * max(_BLUR * len(image), 1), 0) + 1e-3
        rows, columns = (
            jax.nn.softmax(-jnp.square((np.arange(n) - np.arange(n)[:, None]) / deviation) / 2)
            for n in image.shape[:2]
        )
        return jnp.einsum("ay,bx,yxc->abc", rows, columns, image)

    def _own(self, key: jax.Array, image: jax.Array) -> jax.Array:
        with blaming(
            f"{self.function} failed", "It must be pure JAX, from (key, image) to an image."
        ):
            changed = load_function(self.function)(key, image)
        same = jnp.shape(changed) == image.shape
        require(same, f"{self.function} must return an image of the same shape, {image.shape}.")
        return changed


NO_AUGMENTATION = Augmentation(crop=1.0, brightness=0.0, contrast=0.0)
