"""The vision Transformer that every objective trains."""

import math

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from jepa_readability.models.transformer import Transformer, linear, positions
from jepa_readability.runtime.errors import require, require_range


def patchify(images: jax.Array, patch: int) -> jax.Array:
    """(batch, x, y, layer) to (batch, tokens, values), in row-major order.

    The grid is square, so an oblong image has oblong patches. Zeros fill the last ones.
    """
    chex.assert_rank(images, 4)
    batch, height, width, layers = images.shape
    grid = -(-height // patch)
    if height % patch or width % grid:
        images = jnp.pad(images, [(0, 0), (0, -height % patch), (0, -width % grid), (0, 0)])
    patches = images.reshape(batch, grid, patch, grid, -1, layers).swapaxes(2, 3)
    return patches.reshape(batch, grid**2, -1)


def take_tokens(tokens: jax.Array, index: jax.Array) -> jax.Array:
    """Each image's `tokens[index]`, from (batch, tokens, width) and (batch, ...)."""
    return jax.vmap(lambda t, i: t[i])(tokens, index)


def check_size(name: str, width: int, depth: int, heads: int) -> None:
    """Refuses a Transformer that can't be built; `name` is the prefix of its config keys."""
    require_range(f"{name}width", width, 4, 4096)
    require_range(f"{name}depth", depth, 1, 64)
    require_range("encoder.heads", heads, 1, 64)
    require(
        width % 4 == 0 and width % heads == 0,
        f"{name}width ({width}) must be a multiple of 4 and of encoder.heads ({heads}).",
    )


class Encoder(nn.Module):
    """Images (batch, x, y, layer) to tokens (batch, tokens, width). The defaults are Kakati's.

    With `index` (batch, n), it sees only those tokens; `valid` (n,) is false on their padding.

    Attributes:
      patch: the side of a token's patch, in pixels. Tokens are in row-major order.
      width: of a token.
      depth: the number of Transformer blocks.
      heads: of attention.
      mlp_ratio: an MLP's hidden width over `width`.
      embed_gain: the size of a standardised patch's first token. At 0 its weights start at 0.02.

    Examples:
      >>> encoder, images = jr.models.Encoder(width=12, depth=1), jnp.ones((2, 8, 8, 1))
      >>> encoder.apply(encoder.init(jax.random.key(0), images), images).shape
      (2, 4, 12)
    """

    patch: int = 4
    width: int = 96
    depth: int = 6
    heads: int = 3
    mlp_ratio: int = 4
    embed_gain: float = 0.0

    def __post_init__(self) -> None:
        check_size("encoder.", self.width, self.depth, self.heads)
        require_range("encoder.patch", self.patch, 1, 64)
        require_range("encoder.mlp_ratio", self.mlp_ratio, 1, 16)
        require_range("encoder.embed_gain", self.embed_gain, 0, 100)
        super().__post_init__()

    @nn.compact
    def __call__(
        self, images: jax.Array, index: jax.Array | None = None, valid: jax.Array | None = None
    ) -> jax.Array:
        patches = patchify(images, self.patch)
        codes = positions(self.grid(images.shape[1]), self.width)
        if index is not None:
            patches, codes = take_tokens(patches, index), codes[index]
        init = nn.initializers.normal(self.embed_gain / math.sqrt(patches.shape[-1]) or 0.02)
        x = linear(self.width, "embed", init)(patches) + codes
        return Transformer(self.depth, self.heads, self.mlp_ratio, name="transformer")(x, valid)

    @nn.nowrap
    def grid(self, cells: int) -> int:
        """Tokens along one side of an image."""
        grid = -(-cells // self.patch)
        require(
            2 <= grid <= 64,
            f"An image's side ({cells}) must be encoder.patch ({self.patch}) times 2 to 64.",
        )
        return grid


def untrained(encoder: nn.Module, key: jax.Array, image_shape: tuple[int, ...]) -> dict:
    """New variables. As in Kakati's reference, block l has its output projections over √(2l)."""
    variables = jax.jit(encoder.init)(key, jnp.zeros((1, *image_shape)))
    for layer in range(encoder.depth if isinstance(encoder, Encoder) else 0):
        for name in ("proj", "fc2"):
            variables["params"]["transformer"][f"block{layer}"][name]["kernel"] /= math.sqrt(
                2 * (layer + 1)
            )
    return variables
