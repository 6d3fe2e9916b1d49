"""Our own training steps, ready to be timed. This needs no PyTorch."""

from collections.abc import Callable

import jax
import numpy as np

from jepa_readability.training import Trainer
from jepa_readability.training.trainer import stack

ON_CPU = jax.default_backend() == "cpu"
# Steps per timed call. An accelerator needs many to hide the cost of the call.
STEPS = 1 if ON_CPU else 50


def our_steps(trainer: Trainer, seeds: int) -> Callable[[], None]:
    """`STEPS` steps for each seed, in the waves that `run` would use."""
    layout = trainer.layout(seeds)
    states = [jax.device_get(trainer.init(seed + 1)) for seed in range(seeds)]
    size = layout[0] * layout[1]
    waves = [stack(states[i : i + size], layout) for i in range(0, seeds, size)]

    def work() -> None:
        for i, wave in enumerate(waves):
            waves[i] = jax.block_until_ready(
                trainer.advance(wave, np.full(layout, STEPS, "int32"))
            )[0]

    return work
