"""A user's own Flax encoder, in the form that objectives and probes expect."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jepa_readability.models.cnn import CNN
from jepa_readability.runtime.errors import InputError, blaming, require
from jepa_readability.runtime.options import option
from jepa_readability.runtime.user_code import is_custom, load_class

BUILT_IN = "cnn"
DEFAULT_HEADS = 2  # Of a predictor, if the encoder has no field `heads`.


class Adapter(nn.Module):
    """Wraps a module from images to a vector, to tokens, or to a map (batch, y, x, width).

    An argument `train`, `training`, `is_training` or `deterministic` is filled in. To serve an
    objective that masks, it must also take `index` and `valid`, as `Encoder` does.
    """

    module: nn.Module
    width: int = 0
    tokens: int = 0
    patch: int = 0
    heads: int = 0
    oblong: tuple[int, ...] = ()  # The sides of its map, if they differ.

    @classmethod
    def around(cls, module: nn.Module, image_shape: tuple[int, ...]) -> "Adapter":
        name, images = type(module).__name__, jnp.zeros((2, *image_shape))
        try:
            variables = jax.eval_shape(cls(module).init, jax.random.key(0), images)
            # As a frozen encoder, with no key and nothing to update.
            out = jax.eval_shape(
                functools.partial(cls(module).apply, method="output"), variables, images
            )
        except InputError:
            raise
        except Exception as error:  # The user's own code may raise anything.
            cause = f"{type(error).__name__}: {str(error).splitlines()[0]}"
            raise InputError(
                f"{name} fails on images of {images.shape} ({cause}). Batch norm and dropout need "
                "an argument `train`."
            ) from error
        _, *sides, width = out.shape
        tokens, oblong = math.prod(sides), tuple(sides) * (len(set(sides)) > 1)
        heads = getattr(module, "heads", DEFAULT_HEADS)
        return cls(module, width, tokens, -(-image_shape[0] // math.isqrt(tokens)), heads, oblong)

    def __call__(self, images: jax.Array, index: Any = None, valid: Any = None) -> jax.Array:
        x = self.output(images, index, valid)
        return x.reshape(len(x), -1, x.shape[-1]).astype(jnp.float32)

    def output(self, images: jax.Array, index: Any = None, valid: Any = None) -> jax.Array:
        training = self.has_rng("dropout")
        modes = dict.fromkeys(("train", "training", "is_training"), training) | {
            "deterministic": not training
        }
        options = {name: value for name, value in modes.items() if name in self._arguments()}
        x = self.module(
            images, **options, **({} if index is None else {"index": index, "valid": valid})
        )
        require(
            getattr(x, "ndim", 0) in (2, 3, 4) and len(x) == len(images),
            f"{type(self.module).__name__} must return one array: (batch, width), (batch, tokens, "
            "width) or (batch, y, x, width).",
        )
        return x

    @nn.nowrap
    def _arguments(self) -> set[str]:
        return set(inspect.signature(type(self.module).__call__).parameters)  # type: ignore[arg-type]

    @nn.nowrap
    def grid(self, cells: int) -> int:
        """Tokens along one side, which only objectives that mask ask for."""
        name, side = type(self.module).__name__, -(-cells // self.patch)
        require(
            {"index", "valid"} <= self._arguments(),
            f"{name} can't take a subset of tokens (it lacks the arguments `index` and `valid`), "
            f"which an objective that masks needs. Choose {option('settings')} among "
            "simclr_shared, byol_shared, lejepa_shared and dino_shared.",
        )
        square = side**2 == self.tokens and not self.oblong
        require(square, f"To be masked, {name} must give a square grid of tokens.")
        return side


def encoder_class(name: str) -> type[nn.Module]:
    require(
        name == BUILT_IN or is_custom(name), f"encoder must be cnn or FILE.py:Class, not {name!r}."
    )
    return CNN if name == BUILT_IN else load_class(name, nn.Module)


def calibrated(encoder: nn.Module, variables: dict, images: jax.Array) -> dict:
    """With the running statistics of its batch norm set to those of these images."""

    @jax.jit
    def updated(start: float) -> dict:
        old = jax.tree.map(lambda x: jnp.full_like(x, start), variables["batch_stats"])
        rngs = {"dropout": jax.random.key(0)}
        return encoder.apply(variables | {"batch_stats": old}, images, rngs=rngs, mutable=True)[1][
            "batch_stats"
        ]

    # An update gives m · old + (1 − m) · batch, so two starts reveal the batch's, whatever m is.
    def solve(old: jax.Array, zero: jax.Array, one: jax.Array) -> jax.Array:
        return jnp.where(one - zero < 1, zero / (1 - one + zero), old)

    stats = jax.tree.map(solve, variables["batch_stats"], updated(0.0), updated(1.0))
    return variables | {"batch_stats": stats}


def own_encoder(name: str, keys: Mapping[str, Any], image_shape: tuple[int, ...]) -> Adapter:
    """The encoder `cnn` or `FILE.py:Class`, with those of `keys` that are its fields."""
    cls: Any = encoder_class(name)
    fields = tuple((f.name, keys[f.name]) for f in dataclasses.fields(cls) if f.name in keys)
    return _adapter(cls, fields, tuple(image_shape))


@functools.cache
def _adapter(cls: type[nn.Module], fields: tuple, image_shape: tuple[int, ...]) -> Adapter:
    with blaming(f"Can't build {cls.__name__}", "encoder.KEY sets a field."):
        module = cls(**dict(fields))
    return Adapter.around(module, image_shape)
