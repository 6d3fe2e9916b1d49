"""The pre-norm Transformer that every model here is built from."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jepa_readability.models.kernels import attend, project

weight_init = nn.initializers.normal(0.02)


def linear(width: int, name: str) -> nn.Dense:
    return nn.Dense(width, kernel_init=weight_init, dot_general=project, name=name)


def layer_norm(name: str) -> nn.LayerNorm:
    return nn.LayerNorm(epsilon=1e-6, name=name)


def gelu(x: jax.Array) -> jax.Array:
    """The exact GELU. `jax.nn.gelu` writes it with erfc, which is several times slower."""
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


def normalise(x: jax.Array, epsilon: float = 1e-5) -> jax.Array:
    """Zero mean and unit variance over the last axis: a LayerNorm with no scale or bias."""
    x = x - x.mean(-1, keepdims=True)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)


def positions(grid: int, width: int) -> jax.Array:
    """Fixed codes (grid², width): sine and cosine of the column, then of the row."""
    quarter = width // 4
    row, column = np.divmod(np.arange(grid**2), grid)
    frequency = 10000.0 ** (-np.arange(quarter) / quarter)
    waves = [f(np.outer(index, frequency)) for index in (column, row) for f in (np.sin, np.cos)]
    return jnp.asarray(np.concatenate(waves, axis=1), jnp.float32)


class Block(nn.Module):
    """Self-attention and an MLP. Tokens before `skip` are attended to, but not returned."""

    heads: int
    mlp_ratio: int = 4
    skip: int = 0

    @nn.compact
    def __call__(self, x: jax.Array, valid: jax.Array | None = None) -> jax.Array:
        chex.assert_rank(x, 3)
        batch, tokens, width = x.shape
        qkv = linear(3 * width, "qkv")(layer_norm("norm1")(x))
        q, k, v = jnp.unstack(qkv.reshape(batch, tokens, 3, self.heads, -1), axis=2)
        x, q = x[:, self.skip :], q[:, self.skip :]
        x = x + linear(width, "proj")(attend(q, k, v, valid).reshape(x.shape))
        hidden = gelu(linear(self.mlp_ratio * width, "fc1")(layer_norm("norm2")(x)))
        return x + linear(width, "fc2")(hidden)


# Every block of a shape is then traced once, which takes seconds off each start.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _init_block(block: Block, width: int, key: jax.Array) -> dict:
    return block.init(key, jnp.zeros((1, 1, width)))["params"]


@functools.partial(jax.jit, static_argnums=0)
def _apply_block(block: Block, params: dict, x: jax.Array, valid: jax.Array | None) -> jax.Array:
    return block.apply({"params": params}, x, valid)  # type: ignore[return-value]


class Transformer(nn.Module):
    """Blocks and a final LayerNorm, from (batch, tokens, width) to the tokens from `skip` on.

    `valid` (tokens,) is false on padding, which then changes no other token.
    """

    depth: int
    heads: int
    mlp_ratio: int = 4

    @nn.compact
    def __call__(self, x: jax.Array, valid: jax.Array | None = None, skip: int = 0) -> jax.Array:
        block = Block(self.heads, self.mlp_ratio, parent=None)
        for layer in range(self.depth):
            params = self.param(f"block{layer}", functools.partial(_init_block, block, x.shape[-1]))
            last = layer == self.depth - 1
            x = _apply_block(block.clone(skip=skip * last), params, x, valid)
        return layer_norm("norm")(x)
