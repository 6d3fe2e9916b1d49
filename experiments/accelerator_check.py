"""Checks a GPU or TPU against the CPU, checks that it repeats itself, and times it.

command: python -m experiments.accelerator_check --out=accelerator.json
needs: only this package, with its `cuda` or `tpu` extra
cost: meant to stay under 8 minutes. Without an accelerator it compares the CPU's two plans.
"""

import functools
import os
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from absl import app, flags, logging

from experiments.speed.machine import hardware
from jepa_readability.audit.glance import glance
from jepa_readability.models.encoder import patchify
from jepa_readability.objectives.protocol import apply
from jepa_readability.runtime import devices
from jepa_readability.runtime.files import write_json
from jepa_readability.runtime.plan import Plan, default_plan
from jepa_readability.showers.linear import linear_probe
from jepa_readability.showers.setting import ShowerSetting
from jepa_readability.showers.source import labels_of, simulate
from jepa_readability.simulator import sample_views
from jepa_readability.study.sweep import make_sweep
from jepa_readability.training import RunFolder

Check = tuple[str, float, float]  # Its name, the error found, and the error allowed.


def on_cpu(function: Callable, *arguments: Any) -> Any:
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(function(*arguments))


def error(found: Any, expected: Any) -> float:
    a, b = (np.concatenate(jax.tree.leaves(x), axis=None) for x in (found, expected))
    return float(np.linalg.norm(a - b) / np.linalg.norm(b))


def images(setting: ShowerSetting, chunk: int, renderer: str) -> Any:
    viewing, world = setting.source.viewing, setting.world
    return jax.jit(lambda: sample_views(jax.random.key(0), 16, viewing, world, chunk, renderer))()


def gradients(setting: ShowerSetting, plan: Plan, views: Any) -> Iterator[Check]:
    objective = setting.objective
    batch = jax.device_get(jax.jit(objective.prepare)(jax.random.key(0), views))
    state = jax.device_get(setting.trainer.init(1))

    def under(plan: Plan) -> Any:
        with plan.applied():
            function = jax.jit(jax.grad(functools.partial(apply, objective)))
            return function(state.params, state.ema, batch)

    expected = on_cpu(under, Plan("float32", kernels="cpu"))
    for tried, allowed in ((Plan("float32"), 1e-3), (plan, 5e-2)):
        name = f"{setting.name}: gradients in {tried.precision}, {tried.attention} attention"
        yield name, error(under(tried), expected), allowed


def measures(setting: ShowerSetting) -> Iterator[Check]:
    events = simulate(2400, world=setting.world)
    truth = labels_of(events.mask, events.xy, events.z, events.energy, setting.world.face)
    tokens = patchify(events.image, 4)

    def ridge() -> list[float]:
        return [score.score for score in linear_probe(tokens, truth, [0]).scores[0].values()]

    yield "linear probe", error(ridge(), on_cpu(ridge)), 1e-2
    queries, noise = np.random.default_rng(0).normal(size=(2, 4000, 64))

    def bits() -> float:
        return glance(1000 + queries, 1000 + queries + 3 * noise)["bits"]

    yield "audit", error(bits(), on_cpu(bits)), 1e-3


def repeats(preset: str, name: str) -> Check:
    """Two processes that each compile for themselves, and must get the same weights and scores."""
    flags = [f"--preset={preset}", f"--settings={name}", "--seeds=1,2", "--stop_at=10"]
    flags += ["--stages=train,measure", "--config.plan.deterministic=true"]
    flags += ["--config.measure.probes=linear", "--config.measure.references="]
    flags += ["--config.probe.events=600", "--config.probe.noise=0", "--config.audit.every=0"]
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    with tempfile.TemporaryDirectory() as home:
        for folder in "ab":
            command = [
                sys.executable,
                "-m",
                "jepa_readability",
                "run",
                f"--workdir={home}/{folder}",
            ]
            subprocess.run(command + flags, env=environment, check=True, stdout=subprocess.DEVNULL)
        devices.set_up()  # Only now, since this process then holds the accelerator.
        found = [
            (
                RunFolder(Path(home, folder, "settings", name, "seed1")).restore(10)["params"],
                pd.read_csv(Path(home, folder, "results.csv")).score.to_numpy(),
            )
            for folder in "ab"
        ]
    return f"{name}: two deterministic processes", error(*found), 0


def step_milliseconds(setting: ShowerSetting, seeds: int = 3, rounds: int = 4) -> float:
    """Per seed and step, with simulation and update."""
    from experiments.speed.our_steps import STEPS, our_steps

    work = our_steps(setting.trainer, seeds)
    work()
    return 1000 * timeit.timeit(work, number=rounds) / (rounds * seeds * STEPS)


def platform_of_a_new_process() -> str:
    command = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    return subprocess.check_output(command, text=True).strip()


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    accelerated = platform_of_a_new_process() != "cpu"
    preset = flags.FLAGS.preset or ("paper" if accelerated else "quick")
    names = ["ijepa_shared_default", "simclr_shared"]  # With padding, and without.
    found = [repeats(preset, names[1])]
    plan = default_plan() if accelerated else Plan(attention="fused")
    devices.announce(plan)
    ijepa, simclr = make_sweep(preset, names).settings[:2]
    views = on_cpu(images, ijepa, 1, "waves")
    for renderer in ("scatter", "product"):
        found.append((f"images by {renderer}", error(images(ijepa, 0, renderer), views), 1e-2))
    found += [*measures(ijepa), *gradients(ijepa, plan, views), *gradients(simclr, plan, views)]
    checks = pd.DataFrame(found)
    checks.columns = ["check", "error", "allowed"]
    checks["passed"] = checks.error <= checks.allowed
    print(checks.to_string(index=False), flush=True)
    result = {"hardware": hardware(), "checks": checks.to_dict("records")}
    write_json(Path(flags.FLAGS.out), result)  # Now, in case the time runs out.
    if accelerated:
        result["ijepa_ms_per_seed_and_step"] = taken = step_milliseconds(ijepa)
        write_json(Path(flags.FLAGS.out), result)
        print(f"An I-JEPA step takes {taken:.2f} ms per seed on {hardware()}.")
    sys.exit(not checks.passed.all())


if __name__ == "__main__":
    flags.DEFINE_string("out", "accelerator.json", "Where the JSON goes.")
    flags.DEFINE_string("preset", None, "The scale. By default paper, or quick on a CPU.")
    app.run(main)
