"""Our own training steps, ready to be timed. This needs no PyTorch."""

from collections.abc import Callable

import jax

from jepa_readability.training.checks import fit_memory
from jepa_readability.training.trainer import Trainer

ON_CPU = jax.default_backend() == "cpu"
# Steps per timed call. An accelerator needs many to hide the cost of the call.
STEPS = 1 if ON_CPU else 50


def our_steps(trainer: Trainer, seeds: int) -> Callable[[], None]:
    """`STEPS` steps for each seed, in the layout and the waves that `run` would use."""
    stack = fit_memory(trainer, seeds)
    places = stack.layout.places
    stack.load([jax.device_get(trainer.init(seed + 1)) for seed in range(places)])

    def work() -> None:
        for _ in range(0, seeds, places):
            stack.advance([STEPS] * places)

    return work
