"""The networks of Kakati's attention probes.

Each maps `tokens` (events, tokens, width), already normalised or standardised, and `position`
(events, particles, 2) to (events, particles, outputs). No particle sees another, and a whole
image is one particle at its centre. Weights start as PyTorch's do.
"""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jepa_readability.models.kernels import project, softmax_pool
from jepa_readability.models.transformer import Affine, gelu

_WIDTH = 64
_HEADS = 4
_EPSILON = 1e-5
_ATTENTION_BOUND = math.sqrt(6 / (4 * _WIDTH))


def _uniform(bound: float) -> nn.initializers.Initializer:
    return lambda key, shape, *_: jax.random.uniform(key, shape, minval=-bound, maxval=bound)  # type: ignore[return-value]


class _Linear(nn.Module):
    """A linear layer's kernel and bias, which the caller may fold into something else."""

    inputs: int
    outputs: int
    bound: float | None = None
    zero_bias: bool = False

    def setup(self) -> None:
        usual = _uniform(self.inputs**-0.5)
        kernel = _uniform(self.bound) if self.bound else usual
        self.kernel = self.param("kernel", kernel, (self.inputs, self.outputs))
        bias = nn.initializers.zeros if self.zero_bias else usual
        self.bias = self.param("bias", bias, (self.outputs,))

    def __call__(self, x: jax.Array) -> jax.Array:
        return project(x, self.kernel) + self.bias


class _MLP(nn.Module):
    hidden: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = gelu(_Linear(x.shape[-1], self.hidden, name="fc1")(x))
        return _Linear(self.hidden, _WIDTH, name="fc2")(hidden)


def position_features(u: jax.Array, octaves: int) -> jax.Array:
    """u, and the sine and cosine of 2ᵏ π u for k below `octaves`."""
    angles = (u[..., None] * (np.pi * 2.0 ** np.arange(octaves))).reshape(*u.shape[:-1], -1)
    return jnp.concatenate([u, jnp.sin(angles), jnp.cos(angles)], axis=-1)


def token_centres(tokens: int) -> jax.Array:
    """(tokens, 2), in half-widths of the face."""
    grid = math.isqrt(tokens)
    cells = np.stack(np.divmod(np.arange(tokens), grid), axis=-1)
    return jnp.asarray((cells + 0.5) * 2 / grid - 1, jnp.float32)


class _CrossBlock(nn.Module):
    """Cross-attention to a normalised memory, which is never projected.

    The key projection and the memory's LayerNorm scale move onto the few queries, and the value
    projection comes after pooling. The key's bias shifts all logits alike, so it drops out.
    """

    @nn.compact
    def __call__(self, x: jax.Array, memory: jax.Array, distance: jax.Array) -> jax.Array:
        events, particles, _ = x.shape
        query, key, value = (
            _Linear(_WIDTH, _WIDTH, _ATTENTION_BOUND, zero_bias=True, name=name)
            for name in ("query", "key", "value")
        )
        scale, shift = Affine(name="memory_norm")(_WIDTH)
        q = query(nn.LayerNorm(_EPSILON, name="query_norm")(x)) * (_WIDTH / _HEADS) ** -0.5
        keys = (scale[:, None] * key.kernel).reshape(_WIDTH, _HEADS, -1)
        q = jnp.einsum("ephd,whd->ephw", q.reshape(events, particles, _HEADS, -1), keys)

        locality = self.param("locality", nn.initializers.ones, ())
        bias = (-locality * distance).repeat(_HEADS, axis=1)
        pooled = softmax_pool(q.reshape(events, -1, _WIDTH), memory, memory, bias, "float32")
        values = value.kernel.reshape(_WIDTH, _HEADS, -1)
        read = jnp.einsum("ephw,whd->ephd", pooled.reshape(q.shape) * scale + shift, values)

        out = _Linear(_WIDTH, _WIDTH, zero_bias=True, name="out")
        x = x + out(read.reshape(x.shape) + value.bias)
        return x + _MLP(2 * _WIDTH, name="mlp")(nn.LayerNorm(_EPSILON, name="mlp_norm")(x))


class AttentionNetwork(nn.Module):
    """The published probe. With `token_norm`, the tokens' LayerNorm has a scale and a bias.

    Attention starts within about `reach` of a particle.
    """

    outputs: int = 3
    token_norm: bool = True
    reach: float = 0.25

    @nn.compact
    def __call__(self, tokens: jax.Array, position: jax.Array) -> jax.Array:
        _, count, width = tokens.shape
        centres = token_centres(count)
        embed = _Linear(width, _WIDTH, name="embed")
        scale, shift = Affine(name="token_norm")(width) if self.token_norm else (1, np.zeros(width))
        kernel = (embed.kernel.T * scale).T
        offset = embed(shift) + _MLP(_WIDTH, name="places")(position_features(centres, 5))  # type: ignore[arg-type]
        # Both blocks normalise the same memory. Centring the weights centres it.
        kernel, offset = (a - a.mean(-1, keepdims=True) for a in (kernel, offset))
        memory = project(tokens, kernel) + offset
        memory *= jax.lax.rsqrt(jnp.square(memory).mean(-1, keepdims=True) + _EPSILON)

        dx, dy = (position[..., axis, None] - centres[:, axis] for axis in (0, 1))
        distance = (dx**2 + dy**2) / (2 * self.reach**2)
        x = _MLP(_WIDTH, name="queries")(position_features(position, 5))
        for layer in range(2):
            x = _CrossBlock(name=f"block{layer}")(x, memory, distance)
        return _Linear(_WIDTH, self.outputs, name="head")(nn.LayerNorm(_EPSILON, name="norm")(x))


class SmallNetwork(nn.Module):
    """One head that pools the tokens themselves, and a linear layer."""

    outputs: int = 3

    @nn.compact
    def __call__(self, tokens: jax.Array, position: jax.Array) -> jax.Array:
        _, count, width = tokens.shape
        scale, shift = Affine(name="token_norm")(width)
        places = _Linear(6, width, name="places")(position_features(token_centres(count), 1))
        memory = tokens * scale + shift + places
        q = _Linear(6, _WIDTH, name="query")(position_features(position, 1)) * _WIDTH**-0.5
        q = project(q, _Linear(width, _WIDTH, name="key").kernel.T)
        pooled = softmax_pool(q, memory, memory, None, "float32")
        return _Linear(width, self.outputs, name="head")(pooled)
