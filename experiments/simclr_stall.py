"""Why SimCLR stalls under `quick`: one run's gradients, and ways to go on from its stall.

command: python -m experiments.simclr_stall [SEED]
cost: 2 minutes. Which seeds stall depends on the processor and the release of JAX.
"""

import dataclasses
import sys

import jax
import numpy as np
import optax

from jepa_readability.study.running import prepare
from jepa_readability.training import State, Trainer
from jepa_readability.training.gradients import loss_and_gradients

STRETCH = 15


def follow(name: str, trainer: Trainer, state: State, stretches: int) -> State:
    """Trains on, and prints the loss, the gradient, and the size that Adam divides it by."""

    @jax.jit
    def stretch(state: State) -> tuple:
        state, losses = jax.lax.scan(
            lambda s, _: trainer.update(s, trainer.batch(s.seed, s.step)), state, length=STRETCH
        )
        batch, adam = trainer.batch(state.seed, state.step), state.opt_state["adam"]
        gradient = loss_and_gradients(trainer.objective, state.params, {}, batch)[1]
        scale = (optax.tree.sum(adam.nu) / (1 - 0.999**adam.count)) ** 0.5
        return state, losses[-5:].mean(), optax.tree.norm(gradient), scale

    for _ in range(stretches):
        state, loss, gradient, scale = stretch(state)
        print(f"{name:<12}step {state.step:>3}  {loss=:.3f}  {gradient=:<7.3f} {scale=:.1f}")
    return state


def main(seed: int) -> None:
    sweep, _ = prepare("quick", ["simclr_shared"], overrides={"plan.microbatch": 0})
    trainer = sweep.settings[0].trainer
    print(f"Chance is a loss of {np.log(63):.3f}.")
    start = trainer.init(seed)
    stalled = follow("start", trainer, start, 3)
    exact = dataclasses.replace(
        trainer, plan=dataclasses.replace(trainer.plan, precision="float32")
    )
    fresh = stalled._replace(opt_state=stalled.opt_state | {"adam": start.opt_state["adam"]})
    follow("as it is", trainer, stalled, 2)
    follow("float32", exact, stalled, 2)
    follow("fresh Adam", trainer, fresh, 2)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1)
