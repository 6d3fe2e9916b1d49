"""Linear layers that start as PyTorch's do, which both Graph-JEPAs were published with."""

from collections.abc import Callable

import flax.linen as nn
import jax

from jepa_readability.models.kernels import project
from jepa_readability.models.transformer import gelu


def init_layers(key: jax.Array, count: int, fan_in: int, width: int) -> dict:
    """Weights and biases, uniform in ±1/√fan_in, from one draw since each is slow to compile.

    On unit-length inputs such biases outweigh the signal, so the collapse is there from step 0.
    """
    drawn = jax.random.uniform(key, (count, fan_in + 1, width), minval=-1) * fan_in**-0.5
    return {str(i): {"kernel": drawn[i, :-1], "bias": drawn[i, -1]} for i in range(count)}


def affine(layer: dict, x: jax.Array) -> jax.Array:
    return project(x, layer["kernel"]) + layer["bias"]


class Linear(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return affine(self.param("layers", init_layers, 1, x.shape[-1], self.width)["0"], x)


class MLP(nn.Module):
    widths: tuple[int, ...]
    activation: Callable = gelu

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for i, width in enumerate(self.widths):
            x = Linear(width, name=f"linear{i}")(self.activation(x) if i else x)
        return x
