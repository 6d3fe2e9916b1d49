"""The loss and gradient of a whole batch, computed at once, in turns, or by several devices."""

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
    splitting,
)
from jepa_readability.runtime.devices import WHOLE, Share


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
    share: Share = WHOLE,
) -> Gradients:
    """The same for any `microbatch` and `share`, to rounding.

    `batch` is whole, and `seeds_axis` names an enclosing `vmap`.
    """
    kind = splitting(objective, context.variables)
    fits, buckets = objective.buckets(batch)
    if seeds_axis:
        # If seeds chose apart, `vmap` would run every branch for all of them.
        fits = jax.lax.pmin(fits.astype(jnp.int32), seeds_axis)

    def branch(bucket: Callable[[Batch], Batch]) -> Gradients:
        own = share.own(bucket(batch))
        in_turns = kind != "off" and 0 < microbatch < len(jax.tree.leaves(own)[0])
        if kind == "coupled" and (in_turns or share.count > 1):
            return _coupled(objective, params, own, context, microbatch if in_turns else 0, share)
        if in_turns:
            return _mean(objective, params, ema, own, context, microbatch)
        return _whole(objective, params, ema, own, context)

    branches = [functools.partial(branch, bucket) for bucket in buckets]
    return share.mean(jax.lax.switch(fits.argmax(), branches))


def _whole(
    objective: Objective, params: dict, ema: dict, batch: Batch, context: Context
) -> Gradients:
    differentiate = jax.value_and_grad(apply_with_state, argnums=1, has_aux=True)
    (loss, variables), gradients = differentiate(objective, params, ema, batch, context)
    return Gradients(loss, gradients, variables)


def _mean(
    objective: Objective, params: dict, ema: dict, batch: Batch, context: Context, size: int
) -> Gradients:
    microbatches, count = _split(batch, size)
    *totals, variables = accumulate(
        lambda microbatch: _whole(objective, params, ema, microbatch, context),
        microbatches,
        params,
    )
    return Gradients(*jax.tree.map(lambda x: x / count, totals), _average(variables))  # type: ignore[call-arg]


def _coupled(
    objective: Objective, params: dict, batch: Batch, context: Context, size: int, share: Share
) -> Gradients:
    """Embeds this share, differentiates the coupling of all, and goes back through this share.

    With microbatches of `size`, that is GradCache: each is embedded again on the way back.
    """

    def embed(params: dict, examples: Batch) -> tuple[jax.Array, dict]:
        embeddings, variables = context.call(objective, params, "embed", examples)
        return embeddings, {name: variables[name] for name in variables.keys() & {METRICS}}

    def couple(params: dict, own: jax.Array) -> tuple[jax.Array, dict]:
        after = context._replace(variables=context.variables | metrics)
        return after.call(objective, params, "couple", share.whole(own))

    def backward(pair: tuple[Batch, jax.Array]) -> tuple:
        return jax.value_and_grad(lambda p: jnp.vdot(embed(p, pair[0])[0], pair[1]))(params)

    if size:
        microbatches, _ = _split(batch, size)
        embeddings, metrics = jax.lax.map(functools.partial(embed, params), microbatches)
        embeddings, metrics = embeddings.reshape(-1, *embeddings.shape[2:]), _average(metrics)
    else:
        embeddings, pull, metrics = jax.vjp(lambda p: embed(p, batch), params, has_aux=True)
    # Every device has the same loss. The gather's gradient sums theirs, which `Share.mean` undoes.
    differentiate = jax.value_and_grad(couple, argnums=(0, 1), has_aux=True)
    (loss, variables), (direct, cotangents) = differentiate(params, embeddings)
    if size:
        _, through = accumulate(backward, (microbatches, _split(cotangents, size)[0]), params)
    else:
        (through,) = pull(cotangents)
    return Gradients(loss, jax.tree.map(jnp.add, direct, through), variables)


def _average(variables: dict) -> dict:
    return jax.tree.map(lambda x: x.mean(0), variables)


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
