"""A small convolutional encoder, for the objectives that don't mask."""

import functools

import flax.linen as nn
import jax

from jepa_readability.runtime.errors import require


class CNN(nn.Module):
    """3 × 3 convolutions with batch norm and ReLU, from images to a map (batch, y, x, width).

    Attributes:
      channels: of each convolution.
      strides: of each convolution.
      stem: multiplies the first one's kernel and stride, to suit images of over 32 pixels.
    """

    channels: tuple[int, ...] = (48, 96, 192, 256)
    strides: tuple[int, ...] = (2, 2, 2, 1)
    stem: int = 1

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        sized = len(self.channels) == len(self.strides) > 0
        require(sized, "encoder.channels and encoder.strides must be equally long.")
        norm = functools.partial(nn.BatchNorm, not train, momentum=0.9)
        for i, (width, stride) in enumerate(zip(self.channels, self.strides, strict=True)):
            scale = 1 if i else self.stem
            x = nn.Conv(width, (3 * scale,) * 2, stride * scale, use_bias=False)(x)
            x = nn.relu(norm()(x))
        # Centred, so that cosines are not those of the shared mean that a ReLU leaves.
        return norm(use_bias=False, use_scale=False)(x)
