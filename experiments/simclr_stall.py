"""Why SimCLR stalls: which seeds do, how large their gradients are, and what ends a stall.

command: python -m experiments.simclr_stall [PRESET]
cost: 3 minutes. Which seeds stall depends on rounding, and so on the machine and the versions.
"""

import dataclasses
import functools
import math
import sys

import jax
import optax

from jepa_readability.study.run import prepare
from jepa_readability.training import State, Trainer


@functools.partial(jax.jit, static_argnums=0)
def stretch(trainer: Trainer, state: State) -> tuple[State, jax.Array]:
    """15 steps, and the mean loss of the last five."""
    state, losses = jax.lax.scan(
        lambda s, _: trainer.update(s, trainer.batch(s.seed, s.step)), state, length=15
    )
    return state, losses[-5:].mean()


def sizes(state: State) -> str:
    """The norm of Adam's mean gradient, and of what Adam divides that by."""
    adam = state.opt_state["adam"]
    scale = (optax.tree.sum(adam.nu) / (1 - 0.999**adam.count)) ** 0.5
    return f"gradient {optax.tree.norm(adam.mu):.2f} over {scale:.1f}"


def main(preset: str) -> None:
    setting = prepare(preset, ["simclr_shared"], overrides={"plan.microbatch": 0})[0].settings[0]
    trainer, chance = setting.trainer, math.log(2 * setting.config["train.batch"] - 1)
    exact = dataclasses.replace(
        trainer, plan=dataclasses.replace(trainer.plan, precision="float32")
    )
    print(f"Chance is a loss of {chance:.3f}.")
    for seed in range(1, 13):
        state = start = trainer.init(seed)
        for _ in range(3):
            state, loss = stretch(trainer, state)
        print(f"Seed {seed}, step 45: loss {loss:.3f}, {sizes(state)}", flush=True)
        if loss > 0.97 * chance:
            fresh = state._replace(opt_state=state.opt_state | {"adam": start.opt_state["adam"]})
            ways = {"as it is": (trainer, state), "in float32": (exact, state)}
            for name, way in (ways | {"with a fresh Adam state": (trainer, fresh)}).items():
                print(f"  15 steps later, {name}: {stretch(*way)[1]:.3f}")


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "quick")
