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
from jepa_readability.objectives.protocol import apply
from jepa_readability.probes.events import simulate, truth_of
from jepa_readability.probes.linear import linear_probe
from jepa_readability.probes.tokens import raw_patches
from jepa_readability.simulator import sample_views
from jepa_readability.study.setting import Setting
from jepa_readability.study.sweep import make_sweep
from jepa_readability.training import Plan, default_plan
from jepa_readability.training.trainer import stack

Check = tuple[str, float, float]  # Its name, the error found, and the error allowed.


def on_cpu(function: Callable, *arguments: Any) -> Any:
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(function(*arguments))


def error(found: Any, expected: Any) -> float:
    a, b = (np.concatenate(jax.tree.leaves(x), axis=None) for x in (found, expected))
    return float(np.linalg.norm(a - b) / np.linalg.norm(b))


def images(setting: Setting, chunk: int) -> Any:
    viewing, world = setting.viewing, setting.world
    return jax.jit(lambda: sample_views(jax.random.key(0), 16, viewing, world, chunk))()


def gradients(setting: Setting, plan: Plan, views: Any) -> Iterator[Check]:
    objective = setting.objective
    batch = jax.device_get(jax.jit(objective.prepare)(jax.random.key(0), views))
    state = jax.device_get(setting.trainer.init(1))

    def under(plan: Plan) -> Any:
        with plan.applied():
            function = jax.jit(jax.grad(functools.partial(apply, objective)))
            return function(state.params, state.ema, batch)

    expected = on_cpu(under, Plan("float32"))
    for tried, allowed in ((Plan("float32"), 1e-3), (plan, 5e-2)):
        name = f"{setting.name}: gradients in {tried.precision}, {tried.attention} attention"
        yield name, error(under(tried), expected), allowed


def measures(setting: Setting) -> Iterator[Check]:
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
    return f"{setting.name}: two deterministic runs", error(first.params, second.params), 0


def timings(setting: Setting) -> dict:
    """Beside eager PyTorch if that can use the accelerator; there is no time to compile it."""
    from experiments.speed import cases, timing

    if timing.DEVICE != "cpu":
        return benchmark.benchmark(["simulator", "ijepa"], rounds=4, compiled=False)
    taken = timing.in_turn({"ours": cases.our_steps(setting.trainer, 6)}, rounds=4)
    return {
        "rows": [{"work": "ijepa step, 6 seeds", **taken, "ours": taken["ours"] / 6 / cases.STEPS}]
    }


def main(_: Sequence[str]) -> None:
    devices.set_up()
    accelerated = jax.default_backend() != "cpu"
    plan = default_plan() if accelerated else Plan(attention="fused")
    # I-JEPA has the masks. SimCLR takes gradients through the fused attention, and I-JEPA doesn't.
    names = ["ijepa_shared_default", "simclr_shared"]
    ijepa, simclr = make_sweep("paper" if accelerated else "quick", names).settings[:2]
    views = on_cpu(images, ijepa, 1)
    found = [("images", error(images(ijepa, 0), views), 1e-2), *measures(ijepa)]
    found += [
        *gradients(ijepa, plan, views),
        *gradients(simclr, plan, views),
        repeats(simclr, plan),
    ]
    checks = pd.DataFrame(found)
    checks.columns = ["check", "error", "allowed"]
    checks["passed"] = checks.error <= checks.allowed
    print(checks.to_string(index=False), flush=True)
    result = {"hardware": benchmark.hardware(), "checks": checks.to_dict("records")}
    write_json(Path(flags.FLAGS.out), result)  # Now, in case the time runs out.
    if accelerated:
        result |= timings(ijepa)
        write_json(Path(flags.FLAGS.out), result)
        print(benchmark.table(result))
    sys.exit(not checks.passed.all())


if __name__ == "__main__":
    flags.DEFINE_string("out", "accelerator.json", "Where the JSON goes.")
    app.run(main)
