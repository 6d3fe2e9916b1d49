"""The pre-norm Transformer that every model here is built from."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jepa_readability.models.kernels import attend, dense, permute, project

weight_init = nn.initializers.normal(0.02)


def linear(width: int, name: str) -> nn.Dense:
    return nn.Dense(width, kernel_init=weight_init, dot_general=project, name=name)


def layer_norm(name: str) -> nn.LayerNorm:
    return nn.LayerNorm(epsilon=1e-6, name=name)


def gelu(x: jax.Array) -> jax.Array:
    """The exact GELU. `jax.nn.gelu` writes it with erfc, which is several times slower."""
    wide = x.astype(jnp.float32)
    return (0.5 * wide * (1 + jax.lax.erf(wide * 0.5**0.5))).astype(x.dtype)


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


class _Linear(nn.Module):
    """`parts` linear layers on one input, whose results may be in a narrow type."""

    width: int
    parts: int = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> list[jax.Array]:
        kernel = self.param("kernel", weight_init, (x.shape[-1], self.parts * self.width))
        bias = self.param("bias", nn.initializers.zeros, (self.parts * self.width,))
        return dense(x, kernel, bias, self.parts)


class Block(nn.Module):
    """Self-attention to the first `keys` tokens, and an MLP. Returns the first `outputs` tokens."""

    heads: int
    mlp_ratio: int = 4
    outputs: int | None = None

    @nn.compact
    def __call__(self, x: jax.Array, keys: jax.Array | None = None) -> jax.Array:
        chex.assert_rank(x, 3)
        batch, tokens, width = x.shape
        qkv = _Linear(width, 3, name="qkv")(layer_norm("norm1")(x))
        q, k, v = (part.reshape(batch, tokens, self.heads, -1) for part in qkv)
        x, q = x[:, : self.outputs], q[:, : self.outputs]
        x += _Linear(width, name="proj")(attend(q, k, v, keys).reshape(x.shape))[0]
        hidden = _Linear(self.mlp_ratio * width, name="fc1")(layer_norm("norm2")(x))[0]
        return x + _Linear(width, name="fc2")(gelu(hidden))[0]


# Every block of a shape is then traced once, which takes seconds off each start.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _init_block(block: Block, width: int, key: jax.Array) -> dict:
    return block.init(key, jnp.zeros((1, 1, width)))["params"]


@functools.partial(jax.jit, static_argnums=0)
def _apply_block(block: Block, params: dict, x: jax.Array, keys: jax.Array | None) -> jax.Array:
    return block.apply({"params": params}, x, keys)  # type: ignore[return-value]


class Transformer(nn.Module):
    """Blocks and a final LayerNorm, from (batch, tokens, width) to the tokens from `skip` on.

    `valid` (tokens,) is false on padding, which then changes no other token.
    """

    depth: int
    heads: int
    mlp_ratio: int = 4

    @nn.compact
    def __call__(self, x: jax.Array, valid: jax.Array | None = None, skip: int = 0) -> jax.Array:
        # Attention ignores order. The wanted tokens go first, and the padding last for cuDNN.
        _, tokens, width = x.shape
        if valid is None:
            x, keys = jnp.roll(x, -skip, axis=1), None
        else:
            rank = jnp.where(valid, jnp.arange(tokens) < skip, 2)
            x, keys = permute(x, jnp.argsort(rank)), valid.sum()
        block = Block(self.heads, self.mlp_ratio, parent=None)
        for layer in range(self.depth):
            params = self.param(f"block{layer}", functools.partial(_init_block, block, width))
            outputs = tokens - skip if skip and layer == self.depth - 1 else None
            x = _apply_block(block.clone(outputs=outputs), params, x, keys)
        if valid is not None:
            x = permute(x, jnp.argsort(jnp.argsort(jnp.logical_not(valid[skip:]))))
        return layer_norm("norm")(x)
