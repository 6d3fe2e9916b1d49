"""The loss and gradient of a whole batch, computed whole or by gradient accumulation."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jepa_readability.objectives.protocol import (
    METRICS,
    Batch,
    Context,
    Objective,
    apply_with_state,
)
from jepa_readability.runtime.errors import require_choice


class Gradients(NamedTuple):
    loss: jax.Array
    gradients: dict
    variables: dict  # The objective's new state and metrics.


def loss_and_gradients(
    objective: Objective,
    params: dict,
    ema: dict,
    batch: Batch,
    microbatch: int = 0,
    seeds_axis: str | None = None,
    context: Context = Context({}),  # noqa: B008
) -> Gradients:
    """The same for any `microbatch`, to rounding. `seeds_axis` names an enclosing `vmap`."""
    require_choice("An objective's microbatching", objective.microbatching, tuple(_STRATEGIES))
    splits = microbatch and context.variables.keys() <= {METRICS}
    strategy = _STRATEGIES[objective.microbatching if splits else "off"]
    fits, buckets = objective.buckets(batch)
    if seeds_axis:
        # If seeds chose apart, `vmap` would run every branch for all of them.
        fits = jax.lax.pmin(fits.astype(jnp.int32), seeds_axis)

    def branch(bucket: Callable[[Batch], Batch]) -> Gradients:
        return strategy(objective, params, ema, bucket(batch), context, microbatch)

    return jax.lax.switch(fits.argmax(), [functools.partial(branch, bucket) for bucket in buckets])


def _whole(
    objective: Objective, params: dict, ema: dict, batch: Batch, context: Context, _: int
) -> Gradients:
    differentiate = jax.value_and_grad(apply_with_state, argnums=1, has_aux=True)
    (loss, variables), gradients = differentiate(objective, params, ema, batch, context)
    return Gradients(loss, gradients, variables)


def _mean(
    objective: Objective, params: dict, ema: dict, batch: Batch, context: Context, size: int
) -> Gradients:
    microbatches, count = _split(batch, size)
    *totals, metrics = accumulate(
        lambda microbatch: _whole(objective, params, ema, microbatch, context, 0),
        microbatches,
        params,
    )
    return Gradients(*jax.tree.map(lambda x: x / count, totals), jax.tree.map(jnp.mean, metrics))  # type: ignore[call-arg]


def _grad_cache(
    objective: Objective, params: dict, ema: dict, batch: Batch, context: Context, size: int
) -> Gradients:
    """GradCache: embeds all, differentiates the coupling, then embeds each again to go backward."""

    def embed(params: dict, microbatch: Batch) -> tuple[jax.Array, dict]:
        return context.call(objective, params, "embed", microbatch)

    def couple(params: dict, embeddings: jax.Array) -> tuple[jax.Array, dict]:
        whole = embeddings.reshape(-1, *embeddings.shape[2:])
        after = context._replace(variables=jax.tree.map(jnp.mean, metrics))
        return after.call(objective, params, "couple", whole)

    def backward(pair: tuple[Batch, jax.Array]) -> tuple:
        return jax.value_and_grad(lambda p: jnp.vdot(embed(p, pair[0])[0], pair[1]))(params)

    microbatches, _ = _split(batch, size)
    embeddings, metrics = jax.lax.map(functools.partial(embed, params), microbatches)
    differentiate = jax.value_and_grad(couple, argnums=(0, 1), has_aux=True)
    (loss, variables), (direct, cotangents) = differentiate(params, embeddings)
    _, through_embeddings = accumulate(backward, (microbatches, cotangents), params)
    return Gradients(loss, jax.tree.map(jnp.add, direct, through_embeddings), variables)


_STRATEGIES = {"off": _whole, "mean": _mean, "coupled": _grad_cache}


def _split(batch: Batch, most: int) -> tuple[Batch, int]:
    """The batch as equal microbatches of at most `most` examples, and their number."""
    examples = len(jax.tree.leaves(batch)[0])
    size = max(n for n in range(1, most + 1) if examples % n == 0)
    return jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), batch), examples // size


def accumulate(function: Callable, microbatches: Batch, params: dict) -> tuple:
    """The sums of `function`'s losses and gradients over `microbatches`, and its other results."""

    def add(total: tuple, microbatch: Batch) -> tuple[tuple, Any]:
        results = function(microbatch)
        return jax.tree.map(jnp.add, total, results[:2]), results[2:]

    zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)
    total, others = jax.lax.scan(add, zeros, microbatches)
    return *total, *others
