"""The vision Transformer that every objective trains."""

import math

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from jepa_readability.models.transformer import Transformer, linear, positions
from jepa_readability.runtime.errors import require, require_range


def patchify(images: jax.Array, patch: int) -> jax.Array:
    """(batch, x, y, layer) to (batch, tokens, patch² · layers), in row-major order."""
    chex.assert_rank(images, 4)
    batch, cells, _, layers = images.shape
    grid = cells // patch
    patches = images.reshape(batch, grid, patch, grid, patch, layers).swapaxes(2, 3)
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
    """

    patch: int = 4
    width: int = 96
    depth: int = 6
    heads: int = 3
    mlp_ratio: int = 4

    def __post_init__(self) -> None:
        check_size("encoder.", self.width, self.depth, self.heads)
        require_range("encoder.patch", self.patch, 1, 64)
        require_range("encoder.mlp_ratio", self.mlp_ratio, 1, 16)
        super().__post_init__()

    @nn.compact
    def __call__(
        self, images: jax.Array, index: jax.Array | None = None, valid: jax.Array | None = None
    ) -> jax.Array:
        patches = patchify(images, self.patch)
        codes = positions(self.grid(images.shape[1]), self.width)
        if index is not None:
            patches, codes = take_tokens(patches, index), codes[index]
        x = linear(self.width, "embed")(patches) + codes
        return Transformer(self.depth, self.heads, self.mlp_ratio, name="transformer")(x, valid)

    @nn.nowrap
    def grid(self, cells: int) -> int:
        """Tokens along one side of an image."""
        require(
            cells % self.patch == 0 and 2 <= cells // self.patch <= 64,
            f"world.cells ({cells}) must be encoder.patch ({self.patch}) times 2 to 64.",
        )
        return cells // self.patch


def untrained_params(encoder: Encoder, key: jax.Array, image_shape: tuple[int, ...]) -> dict:
    """Kakati's untrained reference, whose block l has its output projections over √(2l)."""
    params = jax.jit(encoder.init)(key, jnp.zeros((1, *image_shape)))["params"]
    for layer in range(encoder.depth):
        for name in ("proj", "fc2"):
            params["transformer"][f"block{layer}"][name]["kernel"] /= math.sqrt(2 * (layer + 1))
    return params
