"""What is made sure of before the first step: that the plan is sound, and that it fits."""

import dataclasses
import math

import jax
import numpy as np
import optax

from jepa_readability.models.adapter import Adapter
from jepa_readability.objectives.protocol import claimant, is_built_in
from jepa_readability.runtime.errors import note, require
from jepa_readability.training.gradients import loss_and_gradients
from jepa_readability.training.stack import Stack
from jepa_readability.training.trainer import State, Trainer

_HEADROOM = 0.85  # The rest of a device's memory is for the audit, and for fragmentation.
_EXAMPLES = 8
_TOLERANCE = 1e-3


def memory_limit() -> float:
    """What a step may use of each device. A CPU states no limit."""
    return _HEADROOM * (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)


def fit_memory(trainer: Trainer, seeds: int) -> Stack:
    """A stack with fewer seeds at once, and then smaller microbatches, until its step fits."""
    limit, stack = memory_limit(), Stack(trainer, trainer.layout(seeds))
    while limit < math.inf and (need := _need(stack, limit)) > limit:
        _, together, shards = stack.layout
        microbatch = trainer.plan.microbatch or trainer.batch_size // shards
        if together > 1:
            key, value = "seeds_per_device", max(int(together * limit / need), 1)
        elif microbatch > 1 and trainer.splits:
            key, value = "microbatch", max(int(microbatch * min(limit / need, 0.5)), 1)
        else:
            break  # The headroom may yet be enough.
        note(f"To fit in {limit / 1e9:.1f} GB, plan.{key} is now {value}.")
        plan = dataclasses.replace(trainer.plan, **{key: value})  # type: ignore[arg-type]
        trainer = dataclasses.replace(trainer, plan=plan)
        stack = Stack(trainer, trainer.layout(seeds))
    return stack


def _need(stack: Stack, limit: float) -> float:
    try:
        return stack.memory()
    except jax.errors.JaxRuntimeError as error:  # A compiler may refuse what can't fit.
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return 2 * limit


def check_splitting(trainer: Trainer) -> Trainer:
    """`trainer`, or one that keeps batches whole if a user's code gives other results on parts.

    Where the plan asks for microbatches, a false claim of the user's own is refused.
    """
    objective = trainer.objective
    parts = objective, *(x for x in vars(objective).values() if hasattr(x, "apply"))
    parts += tuple(part.module for part in parts if isinstance(part, Adapter))
    if all(is_built_in(type(part)) for part in parts) or not trainer.splits:
        return trainer
    if not (fault := _splitting_fault(trainer)):
        return trainer
    require(
        is_built_in(claimant(type(objective))) or not trainer.plan.microbatch,
        f"{type(objective).__name__} claims microbatching = {objective.microbatching!r}, but "
        f'{fault}. Set microbatching = "off" in the class, or plan.microbatch=0.',
    )
    note(f"Each batch stays whole, on one device, since {fault}.")
    plan = dataclasses.replace(trainer.plan, microbatch=0)
    return dataclasses.replace(trainer, plan=plan, splittable=False)


def _splitting_fault(trainer: Trainer) -> str | None:
    """How a few examples' loss and gradient differ, in parts and together."""
    if len({x.shape[:1] for x in jax.tree.leaves(trainer.batch_shapes)}) > 1:
        return "its batch's arrays differ in their first axis"

    @jax.jit
    def errors(state: State, source: jax.tree_util.Partial) -> list[jax.Array]:
        batch = jax.tree.map(lambda x: x[:_EXAMPLES], trainer.batch(np.int32(0), 0, source))  # type: ignore[arg-type]
        size = min(min(trainer.batch_size, _EXAMPLES) // 2, trainer.plan.microbatch or _EXAMPLES)
        with dataclasses.replace(trainer.plan, precision="float32").applied():
            inputs = trainer.objective, state.params, state.ema, batch
            context = state.context(True)
            whole, split = (loss_and_gradients(*inputs, n, None, context)[:2] for n in (0, size))
        pairs = zip(whole, split, strict=True)
        return [optax.tree.norm(optax.tree.sub(a, b)) / optax.tree.norm(a) for a, b in pairs]

    loss, gradient = map(float, errors(trainer.init(0), trainer.source))
    if loss > _TOLERANCE or gradient > _TOLERANCE:
        return (
            f"splitting a batch changes its loss by {loss:.1%} and its gradient by {gradient:.1%}"
        )
    return None
