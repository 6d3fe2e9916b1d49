"""The pre-norm Transformer that every model here is built from."""

import functools
from collections.abc import Callable

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jepa_readability.models.kernels import add, attend, dense, permute, project, standardise
from jepa_readability.runtime.plan import arithmetic

_EPSILON = 1e-6
weight_init = nn.initializers.normal(0.02)


def linear(width: int, name: str, init: Callable = weight_init) -> nn.Dense:
    return nn.Dense(width, kernel_init=init, dot_general=project, name=name)


def layer_norm(name: str) -> nn.LayerNorm:
    return nn.LayerNorm(epsilon=_EPSILON, name=name)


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


class Affine(nn.Module):
    """The scale and bias of a LayerNorm, which the caller may fold into something else."""

    @nn.compact
    def __call__(self, width: int) -> tuple[jax.Array, jax.Array]:
        return (
            self.param("scale", nn.initializers.ones, (width,)),
            self.param("bias", nn.initializers.zeros, (width,)),
        )


class _Linear(nn.Module):
    """`linear`, but its result may be in a narrow type."""

    width: int

    @nn.compact
    def __call__(self, x: jax.Array, norm: Affine | None = None) -> jax.Array:
        kernel = self.param("kernel", weight_init, (x.shape[-1], self.width))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        if norm:
            # A LayerNorm first. Its scale and bias act on the weights, which are far fewer than x.
            scale, shift = norm(x.shape[-1])
            bias += (shift[:, None] * kernel).sum(0)
            x, kernel = standardise(x, _EPSILON), scale[:, None] * kernel
        return dense(x, kernel, bias)


class Block(nn.Module):
    """Self-attention to the `valid` tokens, and an MLP. Returns the first `outputs` tokens."""

    heads: int
    mlp_ratio: int = 4
    outputs: int | None = None

    @nn.compact
    def __call__(self, x: jax.Array, valid: jax.Array | None = None) -> jax.Array:
        chex.assert_rank(x, 3)
        batch, tokens, width = x.shape
        qkv = _Linear(3 * width, name="qkv")(x, Affine(name="norm1"))
        q, k, v = (part.reshape(batch, tokens, self.heads, -1) for part in jnp.split(qkv, 3, -1))
        x, q = x[:, : self.outputs], q[:, : self.outputs]
        x = add(x, _Linear(width, name="proj")(attend(q, k, v, valid).reshape(x.shape)))
        hidden = _Linear(self.mlp_ratio * width, name="fc1")(x, Affine(name="norm2"))
        return add(x, _Linear(width, name="fc2")(gelu(hidden)))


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
        # Attention ignores order. The wanted tokens go first, and the padding last for cuDNN.
        _, tokens, width = x.shape
        back = None
        if valid is not None and arithmetic.value.fused:
            order = jnp.argsort(jnp.where(valid, jnp.arange(tokens) < skip, 2))
            back = jnp.argsort(jnp.argsort(jnp.logical_not(valid[skip:])))
            x, valid = permute(x, order), jnp.arange(tokens) < valid.sum()
        elif skip:
            x, valid = jnp.roll(x, -skip, axis=1), None if valid is None else jnp.roll(valid, -skip)
        block = Block(self.heads, self.mlp_ratio, parent=None)
        for layer in range(self.depth):
            params = self.param(f"block{layer}", functools.partial(_init_block, block, width))
            outputs = tokens - skip if skip and layer == self.depth - 1 else None
            x = _apply_block(block.clone(outputs=outputs), params, x, valid)
            self.sow("intermediates", "blocks", x)  # Nothing, unless a caller asks for them.
        return layer_norm("norm")(x if back is None else permute(x, back))
