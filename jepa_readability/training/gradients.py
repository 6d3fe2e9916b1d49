"""The loss and gradient of a whole batch, computed whole or by gradient accumulation."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jepa_readability.objectives.protocol import Batch, Objective, apply
from jepa_readability.runtime.errors import require_choice

Gradients = tuple[jax.Array, dict]


def loss_and_gradients(
    objective: Objective,
    params: dict,
    ema: dict,
    batch: Batch,
    microbatch: int = 0,
    seeds_axis: str | None = None,
) -> Gradients:
    """The same for any `microbatch`, to rounding. `seeds_axis` names an enclosing `vmap`."""
    require_choice("An objective's microbatching", objective.microbatching, tuple(_STRATEGIES))
    strategy = _STRATEGIES[objective.microbatching if microbatch else "off"]
    fits, buckets = objective.buckets(batch)
    if seeds_axis:
        # If seeds chose apart, `vmap` would run every branch for all of them.
        fits = jax.lax.pmin(fits.astype(jnp.int32), seeds_axis)

    def branch(bucket: Callable[[Batch], Batch]) -> Gradients:
        return strategy(objective, params, ema, bucket(batch), microbatch)

    return jax.lax.switch(fits.argmax(), [functools.partial(branch, bucket) for bucket in buckets])


def _whole(objective: Objective, params: dict, ema: dict, batch: Batch, _: int) -> Gradients:
    return jax.value_and_grad(apply, argnums=1)(objective, params, ema, batch)


def _mean(objective: Objective, params: dict, ema: dict, batch: Batch, size: int) -> Gradients:
    microbatches, count = _split(batch, size)
    total = accumulate(
        lambda microbatch: _whole(objective, params, ema, microbatch, 0), microbatches, params
    )
    return jax.tree.map(lambda x: x / count, total)


def _grad_cache(
    objective: Objective, params: dict, ema: dict, batch: Batch, size: int
) -> Gradients:
    """GradCache: embeds all, differentiates the coupling, then embeds each again to go backward."""

    def embed(params: dict, microbatch: Batch) -> jax.Array:
        return objective.apply({"params": params}, microbatch, method="embed")  # type: ignore[return-value]

    def couple(params: dict, embeddings: jax.Array) -> jax.Array:
        whole = embeddings.reshape(-1, *embeddings.shape[2:])
        return objective.apply({"params": params}, whole, method="couple")  # type: ignore[return-value]

    def backward(pair: tuple[Batch, jax.Array]) -> Gradients:
        return jax.value_and_grad(lambda p: jnp.vdot(embed(p, pair[0]), pair[1]))(params)

    microbatches, _ = _split(batch, size)
    embeddings = jax.lax.map(functools.partial(embed, params), microbatches)
    loss, (direct, cotangents) = jax.value_and_grad(couple, argnums=(0, 1))(params, embeddings)
    _, through_embeddings = accumulate(backward, (microbatches, cotangents), params)
    return loss, jax.tree.map(jnp.add, direct, through_embeddings)


_STRATEGIES = {"off": _whole, "mean": _mean, "coupled": _grad_cache}


def _split(batch: Batch, most: int) -> tuple[Batch, int]:
    """The batch as equal microbatches of at most `most` examples, and their number."""
    examples = len(jax.tree.leaves(batch)[0])
    size = max(n for n in range(1, most + 1) if examples % n == 0)
    return jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), batch), examples // size


def accumulate(function: Callable, microbatches: Batch, params: dict) -> Gradients:
    """The sum of `function`'s losses and gradients over the first axis of `microbatches`."""

    def add(total: Gradients, microbatch: Batch) -> tuple[Gradients, None]:
        return jax.tree.map(jnp.add, total, function(microbatch)), None

    return jax.lax.scan(add, (jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)), microbatches)[0]
