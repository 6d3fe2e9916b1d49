"""What is made sure of before the first step: that the plan fits, and that it is sound."""

import dataclasses
import math
import sys

import jax
import numpy as np
import optax

from jepa_readability.models.adapter import Adapter
from jepa_readability.runtime.errors import require
from jepa_readability.training.gradients import loss_and_gradients
from jepa_readability.training.trainer import State, Trainer

_HEADROOM = 0.85  # The rest of a device's memory is for the audit, and for fragmentation.
_EXAMPLES = 8
_TOLERANCE = 1e-3


def memory_limit() -> float:
    """What a step may use of each device. A CPU states no limit."""
    return _HEADROOM * (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)


def fit_memory(trainer: Trainer, seeds: int) -> Trainer:
    """`trainer` with fewer seeds at once, and then smaller microbatches, until its step fits."""
    limit = memory_limit()
    while limit < math.inf and (need := _need(trainer, seeds, limit)) > limit:
        together, plan = trainer.layout(seeds)[1], trainer.plan
        microbatch = plan.microbatch or len(jax.tree.leaves(_batch_shapes(trainer))[0])
        if together > 1:
            key, value = "seeds_per_device", max(int(together * limit / need), 1)
        elif microbatch > 1 and trainer.objective.microbatching != "off":
            key, value = "microbatch", max(int(microbatch * min(limit / need, 0.5)), 1)
        else:
            break  # The headroom may yet be enough.
        print(f"To fit in {limit / 1e9:.1f} GB, plan.{key} is now {value}.", file=sys.stderr)
        trainer = dataclasses.replace(trainer, plan=dataclasses.replace(plan, **{key: value}))  # type: ignore[arg-type]
    return trainer


def _need(trainer: Trainer, seeds: int, limit: float) -> float:
    try:
        return trainer.memory(trainer.layout(seeds))
    except jax.errors.JaxRuntimeError as error:  # A compiler may refuse what can't fit.
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return 2 * limit


def _batch_shapes(trainer: Trainer) -> object:
    return jax.eval_shape(lambda: trainer.batch(np.int32(0), 0))  # type: ignore[arg-type]


def check_microbatching(trainer: Trainer) -> None:
    """Refuses a user's objective if a few examples give other gradients split than together."""
    objective = trainer.objective
    parts = objective, *(x for x in vars(objective).values() if hasattr(x, "apply"))
    parts += tuple(part.module for part in parts if isinstance(part, Adapter))
    built_in = all(type(part).__module__.startswith("jepa_readability.") for part in parts)
    if built_in or objective.microbatching == "off" or not trainer.plan.microbatch:
        return
    claim = f"{type(objective).__name__} claims microbatching = {objective.microbatching!r}, but"
    remedy = 'Set microbatching = "off" in the class, or plan.microbatch=0.'
    sizes = {x.shape[:1] for x in jax.tree.leaves(_batch_shapes(trainer))}
    require(len(sizes) == 1, f"{claim} its batch's arrays differ in their first axis. {remedy}")

    @jax.jit
    def errors(state: State, source: jax.tree_util.Partial) -> list[jax.Array]:
        batch = jax.tree.map(lambda x: x[:_EXAMPLES], trainer.batch(np.int32(0), 0, source))  # type: ignore[arg-type]
        size = min(len(jax.tree.leaves(batch)[0]) // 2, trainer.plan.microbatch)
        with dataclasses.replace(trainer.plan, precision="float32").applied():
            inputs, context = (objective, state.params, state.ema, batch), state.context(True)
            whole, split = (loss_and_gradients(*inputs, n, None, context)[:2] for n in (0, size))
        pairs = zip(whole, split, strict=True)
        return [optax.tree.norm(optax.tree.sub(a, b)) / optax.tree.norm(a) for a, b in pairs]

    loss, gradient = map(float, errors(trainer.init(0), trainer.source))
    require(
        not (loss > _TOLERANCE or gradient > _TOLERANCE),
        f"{claim} splitting a batch changes its loss by {loss:.1%} and its gradient by "
        f"{gradient:.1%}. {remedy}",
    )
