"""The share of training time that the collapse audit takes, with two seeds. Compiling is left out.

command: python experiments/watching_cost.py
cost: about 4 minutes on 2 cores, which must be idle
"""

import time

import jax
import numpy as np
import pandas as pd

from jepa_readability.runtime import devices
from jepa_readability.study.sweep import make_sweep
from jepa_readability.training.stack import Stack

CASES = (
    ("quick", "ijepa_shared_default"),
    ("quick", "mae_singleview"),
    ("desk", "ijepa_shared_default"),
    ("desk", "simclr_shared"),
    ("paper", "ijepa_shared_default"),
)


def cost(preset: str, name: str) -> dict:
    setting = make_sweep(preset, [name]).settings[0]
    trainer, (audit,) = setting.trainer, setting.callbacks()
    layout, steps = trainer.layout(2), 1 if preset == "paper" else 5
    stack = Stack(trainer, layout).load([jax.device_get(trainer.init(seed)) for seed in (1, 2)])
    times = []
    for _ in range(4 if preset == "paper" else 12):
        start = time.perf_counter()
        stack.advance([steps] * 2)
        trained = time.perf_counter()
        for state in stack.states():
            audit.measure(state)
        times.append(((trained - start) / steps, time.perf_counter() - trained))
    step, look = np.median(times[1:], axis=0)
    length = trainer.optimizer_config.steps
    looks = 1 + length // audit.every
    row = {"preset": preset, "setting": name, "looks": looks, "step": step, "look": look}
    return row | {"share": looks * look / (length * step)}


if __name__ == "__main__":
    devices.set_up()
    print(pd.DataFrame(cost(*case) for case in CASES).to_csv(index=False, float_format="%.3g"))
