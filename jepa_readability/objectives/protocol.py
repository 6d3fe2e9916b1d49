"""What the trainer needs from an objective."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from jepa_readability.simulator import Views

Batch = Any


class Pairs(NamedTuple):
    """Rows to audit: each query should pick out its own candidate among those of its category."""

    query: jax.Array  # (rows, width)
    candidate: jax.Array  # (rows, width)
    category: jax.Array | None = None  # (rows,)
    instance: jax.Array | None = None  # (rows,)
    live: jax.Array | None = None  # (rows,): false on padding

    @classmethod
    def of_tokens(
        cls, query: jax.Array, candidate: jax.Array, index: jax.Array, live: Any = True
    ) -> "Pairs":
        """From tokens (events, ..., width) at the positions `index` (events, ...)."""
        events = jnp.arange(len(index)).repeat(index[0].size)
        query, candidate = (x.reshape(index.size, -1) for x in (query, candidate))
        mask = jnp.broadcast_to(live, index.shape).ravel()
        return cls(query, candidate, index.ravel(), events, mask)


class Objective(nn.Module):
    """A self-supervised loss over a submodule named `encoder`.

    A subclass must define `__call__`; everything else has a default.

    Attributes:
      ema: the submodules that have an EMA copy. If `encoder` is one, its copy is what is probed.
      microbatching: whether the trainer may split a batch, all of whose arrays must then have the
        example as their first axis. `"mean"`: the loss is a mean over examples. `"coupled"`: it is
        `self.couple(self.embed(batch))`, where `embed` treats each example alone (GradCache). The
        default is `"off"`.
        A subclass that replaces a part of the loss must make the claim again, and the
        trainer checks it once against an unsplit batch.
    """

    ema: ClassVar[tuple[str, ...]] = ()
    microbatching: ClassVar[str] = "off"

    def __init_subclass__(cls, **options: Any) -> None:
        for new, old in itertools.permutations(("buckets", "trims")):
            if new in vars(cls) and old not in vars(cls):
                setattr(cls, old, vars(cls)[new])
        # A claim is about one loss, so it lapses if any method that it covered is replaced.
        claimant = next(base for base in cls.__mro__ if "microbatching" in vars(base))
        later = cls.__mro__[: cls.__mro__.index(claimant)]
        replaced = {name for base in later for name in vars(base)} - {"pairs"}
        methods = {n for n in replaced if n[0] != "_" and callable(getattr(claimant, n, None))}
        if methods or "__call__" in replaced:
            cls.microbatching = "off"
        super().__init_subclass__(**options)

    @nn.nowrap
    def prepare(self, key: jax.Array, data: Any) -> Batch:
        """Adds whatever is random, such as masks, to a whole batch of data."""
        return data

    @nn.nowrap
    def buckets(self, batch: Batch) -> tuple[jax.Array, Sequence[Callable[[Batch], Batch]]]:
        """Ways to cut padding from a batch, tightest first, and which of them would lose nothing.

        Each is compiled once, and a step runs the first that fits. The last must always fit.
        """
        return jnp.array([True]), [lambda batch: batch]

    trims = buckets  # Its released name.

    def __call__(self, batch: Batch, target: Self) -> jax.Array:
        """The loss. `target` is this module with the EMA parameters, and takes no gradient."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(batch, target).")

    def pairs(self, batch: Batch, target: Self) -> Pairs | None:
        """What to audit during training. By default, the mean tokens of a plain pair of views."""
        if not isinstance(batch, Views):
            return None
        return Pairs(self.encoder(batch.first).mean(1), target.encoder(batch.second).mean(1))


def init_params(objective: Objective, key: jax.Array, batch: Batch) -> dict:
    """New parameters for `objective`."""
    return objective.init(key, batch, method=lambda module, b: module(b, module))["params"]


def apply(objective: Objective, params: dict, ema: dict, batch: Batch, method: Any = None) -> Any:
    """Calls the objective, or another of its methods, with its target bound to `ema`."""
    target = objective.bind({"params": jax.lax.stop_gradient({**params, **ema})})
    return objective.apply({"params": params}, batch, target, method=method)
