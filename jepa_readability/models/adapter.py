"""A user's own Flax encoder, in the form that objectives and probes expect."""

import inspect
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jepa_readability.runtime.errors import InputError, require

DEFAULT_HEADS = 2  # Of a predictor, if the encoder has no field `heads`.


class Adapter(nn.Module):
    """Wraps a module from images to a vector, to tokens, or to a map (batch, y, x, width).

    An argument `train`, `training` or `deterministic` of its call is filled in. To serve an
    objective that masks, it must also take `index` and `valid`, as `Encoder` does.
    """

    module: nn.Module
    width: int = 0
    tokens: int = 0
    patch: int = 0
    heads: int = 0

    @classmethod
    def around(cls, module: nn.Module, image_shape: tuple[int, ...]) -> "Adapter":
        name, images = type(module).__name__, jnp.zeros((2, *image_shape))
        try:
            out, _ = jax.eval_shape(cls(module).init_with_output, jax.random.key(0), images)
        except InputError:
            raise
        except Exception as error:  # The user's own code may raise anything.
            cause = f"{type(error).__name__}: {str(error).splitlines()[0]}"
            raise InputError(f"{name} fails on images of {images.shape} ({cause}).") from error
        _, tokens, width = out.shape
        heads = getattr(module, "heads", DEFAULT_HEADS)
        return cls(module, width, tokens, -(-image_shape[0] // math.isqrt(tokens)), heads)

    def __call__(self, images: jax.Array, index: Any = None, valid: Any = None) -> jax.Array:
        training = self.has_rng("dropout")
        modes = {"train": training, "training": training, "deterministic": not training}
        options = {name: value for name, value in modes.items() if name in self._arguments()}
        x = self.module(
            images, **options, **({} if index is None else {"index": index, "valid": valid})
        )
        require(
            getattr(x, "ndim", 0) in (2, 3, 4) and len(x) == len(images),
            f"{type(self.module).__name__} must return one array: (batch, width), (batch, tokens, "
            "width) or (batch, y, x, width).",
        )
        return x.reshape(len(x), -1, x.shape[-1]).astype(jnp.float32)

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
            "which an objective that masks needs. Choose --settings among simclr_shared, "
            "byol_shared, lejepa_shared and dino_shared.",
        )
        require(side**2 == self.tokens, f"To be masked, {name} must give a square grid of tokens.")
        return side
