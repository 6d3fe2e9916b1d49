"""Checks a GPU or TPU against the CPU, checks that it repeats itself, and times it.

command: python -m experiments.accelerator_check --out=accelerator.json
cost: meant to stay under 8 minutes. Without an accelerator it compares the CPU's two plans.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from absl import app, flags

from experiments import benchmark
from jepa_readability import devices
from jepa_readability.audit.glance import glance
from jepa_readability.files import write_json
from jepa_readability.probes.events import simulate, truth_of
from jepa_readability.probes.linear import linear_probe
from jepa_readability.probes.tokens import raw_patches
from jepa_readability.simulator import sample_views
from jepa_readability.study.setting import Setting
from jepa_readability.study.sweep import make_sweep
from jepa_readability.training import Plan, default_plan
from jepa_readability.training.gradients import loss_and_gradients
from jepa_readability.training.trainer import stack

Check = tuple[str, float, float]  # Its name, the error found, and the error allowed.


def on_cpu(function: Callable, *arguments: Any) -> Any:
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(function(*arguments))


def error(found: Any, expected: Any) -> float:
    a, b = (np.concatenate(jax.tree.leaves(x), axis=None) for x in (found, expected))
    return float(np.linalg.norm(a - b) / np.linalg.norm(b))


def against_cpu(setting: Setting, plan: Plan) -> Iterator[Check]:
    trainer, objective = setting.trainer, setting.objective

    def views(chunk: int) -> Any:
        return jax.jit(
            lambda: sample_views(jax.random.key(0), 16, setting.viewing, setting.world, chunk)
        )()

    images = on_cpu(views, 1)
    yield "images", error(views(0), images), 1e-2

    batch = jax.device_get(jax.jit(objective.prepare)(jax.random.key(0), images))
    state = jax.device_get(trainer.init(1))

    def gradients(plan: Plan) -> Any:
        with plan.applied():
            function = jax.jit(functools.partial(loss_and_gradients, objective))
            return function(state.params, state.ema, batch)[1]

    expected = on_cpu(gradients, Plan("float32"))
    yield "gradients in float32", error(gradients(Plan("float32")), expected), 1e-4
    yield f"gradients in {plan.precision}, {plan.attention}", error(gradients(plan), expected), 5e-2

    events = simulate(2400, world=setting.world)
    truth = truth_of(events.mask, events.xy, events.z, events.energy, setting.world.face)
    tokens = raw_patches(4)(events.image)

    def ridge() -> list[float]:
        return [score.score for score in linear_probe(tokens, truth, [0]).scores[0].values()]

    yield "linear probe", error(ridge(), on_cpu(ridge)), 1e-2
    queries, noise = np.random.default_rng(0).normal(size=(2, 4000, 64))

    def bits() -> float:
        return glance(1000 + queries, 1000 + queries + 3 * noise)["bits"]

    yield "audit", error(bits(), on_cpu(bits)), 1e-3


def repeats(setting: Setting, plan: Plan) -> Check:
    trainer = dataclasses.replace(
        setting.trainer, plan=dataclasses.replace(plan, deterministic=True)
    )
    states = [jax.device_get(trainer.init(seed)) for seed in (1, 2)]
    first, second = (trainer.advance(stack(states, (1, 2)), np.full((1, 2), 10))[0] for _ in "ab")
    return "two deterministic runs", error(first.params, second.params), 0


def main(_: Sequence[str]) -> None:
    devices.set_up()
    accelerated = jax.default_backend() != "cpu"
    plan = default_plan() if accelerated else Plan(attention="fused")
    name = "ijepa_shared_default"
    setting = make_sweep("paper" if accelerated else "quick", [name]).settings[0]
    checks = pd.DataFrame([*against_cpu(setting, plan), repeats(setting, plan)])
    checks.columns = ["check", "error", "allowed"]
    checks["passed"] = checks.error <= checks.allowed
    print(checks.to_string(index=False), flush=True)
    result = {"hardware": benchmark.hardware(), "checks": checks.to_dict("records")}
    write_json(Path(flags.FLAGS.out), result)  # Now, in case the time runs out.
    if accelerated:
        result |= benchmark.benchmark(["simulator", "ijepa", "attention"], rounds=4, compiled=False)
        write_json(Path(flags.FLAGS.out), result)
        print(benchmark.table(result))
    sys.exit(not checks.passed.all())


if __name__ == "__main__":
    flags.DEFINE_string("out", "accelerator.json", "Where the JSON goes.")
    app.run(main)
