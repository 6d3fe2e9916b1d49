"""How many seeds of SimCLR stall at chance, with its gradients clipped and without.

command: python -m experiments.simclr_stall [PRESET] > experiments/results/simclr_stall.csv
cost: 3 minutes. Which seeds stall depends on rounding, and so on the machine and the versions.
"""

import functools
import math
import sys

import jax

from jepa_readability.study.run import prepare
from jepa_readability.training.trainer import State, Trainer

STEPS = 90


@functools.partial(jax.jit, static_argnums=0)
def last_loss(trainer: Trainer, state: State) -> jax.Array:
    _, losses = jax.lax.scan(
        lambda s, _: trainer.update(s, trainer.batch(s.seed, s.step)), state, length=STEPS
    )
    return losses[-10:].mean()


def main(preset: str) -> None:
    print("clip,seed,loss,chance")
    for changes in ({}, {"train.clip": 0}):
        sweep, _ = prepare(preset, ["simclr_shared"], overrides={"plan.microbatch": 0} | changes)
        trainer, config = sweep.settings[0].trainer, sweep.settings[0].config.train
        for seed in range(1, 13):
            loss, chance = last_loss(trainer, trainer.init(seed)), math.log(2 * config.batch - 1)
            print(f"{config.clip},{seed},{loss:.3f},{chance:.3f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "quick")
