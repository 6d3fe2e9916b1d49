"""What the trainer needs from an objective."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp

Batch = Any


class Objective(nn.Module):
    """A self-supervised loss over a submodule named `encoder`.

    A subclass must define `__call__`; everything else has a default.

    Attributes:
      ema: the submodules that have an EMA copy. If `encoder` is one, its copy is what is probed.
      microbatching: whether the trainer may split a batch, all of whose arrays must then have the
        example as their first axis. `"mean"`: the loss is a mean over examples. `"coupled"`: it is
        `self.couple(self.embed(batch))`, where `embed` treats each example alone. The default is
        `"off"`, since a wrong claim here would silently give wrong gradients.
    """

    ema: ClassVar[tuple[str, ...]] = ()
    microbatching: ClassVar[str] = "off"

    @nn.nowrap
    def prepare(self, key: jax.Array, data: Any) -> Batch:
        """Adds whatever is random, such as masks, to a whole batch of data."""
        return data

    @nn.nowrap
    def trims(self, batch: Batch) -> tuple[jax.Array, Sequence[Callable[[Batch], Batch]]]:
        """Ways to cut padding from a batch, tightest first, and which of them would lose nothing.

        Each is compiled once, and a step runs the first that fits. The last must always fit.
        """
        return jnp.array([True]), [lambda batch: batch]

    def __call__(self, batch: Batch, target: Self) -> jax.Array:
        """The loss. `target` is this module with the EMA parameters, and takes no gradient."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(batch, target).")


def init_params(objective: Objective, key: jax.Array, batch: Batch) -> dict:
    """New parameters for `objective`."""
    return objective.init(key, batch, method=lambda module, b: module(b, module))["params"]


def apply(objective: Objective, params: dict, ema: dict, batch: Batch, method: Any = None) -> Any:
    """Calls the objective, or another of its methods, with its target bound to `ema`."""
    target = objective.bind({"params": jax.lax.stop_gradient({**params, **ema})})
    return objective.apply({"params": params}, batch, target, method=method)
