"""Checks a GPU or TPU against the CPU, and checks that it repeats itself.

command: python -m experiments.accelerator_check --out=accelerator.json
needs: only this package, with its `cuda` or `tpu` extra

Without an accelerator, it runs an accelerator's kernels and precision on the CPU. The exit status
is 1 if any check fails.
"""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from absl import app, flags, logging

import jepa_readability as jr
from experiments.speed.calls import embeddings
from experiments.speed.machine import hardware, platform_of_a_new_process
from jepa_readability.audit.glance import glance
from jepa_readability.data.source import Labels
from jepa_readability.models.encoder import patchify
from jepa_readability.objectives.protocol import apply, init_params
from jepa_readability.probes import attention
from jepa_readability.runtime import devices
from jepa_readability.runtime.files import write_json
from jepa_readability.runtime.plan import Plan, default_plan
from jepa_readability.showers.attention import NETWORKS, masked_last
from jepa_readability.showers.linear import linear_probe
from jepa_readability.showers.setting import ShowerSetting
from jepa_readability.showers.source import labels_of, simulate
from jepa_readability.simulator import sample_views
from jepa_readability.study.sweep import make_sweep
from jepa_readability.training.run_folder import RunFolder

_OF_TRAINING = ("images", "ijepa", "simclr", "float32")
CHECKS = (*_OF_TRAINING, "attention", "linear", "scores", "audit", "repeats")
IJEPA, SIMCLR = "ijepa_shared_default", "simclr_shared"  # With padding, and without.
_EVENTS = 16
_SEEDS = 2
_ALLOWED = {"float32": 1e-3, "bfloat16": 5e-2}
_REFERENCE = Plan("float32", kernels="cpu")


class Check(NamedTuple):
    check: str
    error: float
    allowed: float


def on_cpu(function: Callable, *arguments: Any) -> Any:
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(function(*arguments))


def error(found: Any, expected: Any) -> float:
    a, b = (np.concatenate(jax.tree.leaves(x), axis=None) for x in (found, expected))
    return float(np.linalg.norm(a - b) / np.linalg.norm(b))


def worst_error(found: Any, expected: Any) -> float:
    """Of any one array. Adam scales each weight's step, so a small array counts as a large one."""
    return float(np.max(jax.tree.leaves(jax.tree.map(error, found, expected))))


def draw_views(setting: ShowerSetting, chunk: int, renderer: str) -> Any:
    viewing, world, key = setting.source.viewing, setting.world, jax.random.key(0)
    return jax.jit(lambda: sample_views(key, _EVENTS, viewing, world, chunk, renderer))()


def images(setting: ShowerSetting, expected: Any) -> Iterator[Check]:
    for renderer in ("scatter", "product"):
        yield Check(
            f"images by {renderer}", error(draw_views(setting, 0, renderer), expected), 1e-2
        )


def gradients(setting: ShowerSetting, plan: Plan, views: Any) -> Iterator[Check]:
    """Of seeds side by side, as in training, each with its own weights and masks."""
    objective = setting.objective

    def start(seed: jax.Array) -> tuple:
        batch = objective.prepare(jax.random.key(seed), views)
        params = init_params(objective, jax.random.key(seed), batch)
        return params, {name: params[name] for name in objective.ema}, batch

    inputs = on_cpu(jax.jit(jax.vmap(start), compiler_options=devices.RUNS_ONCE), np.arange(_SEEDS))

    def under(plan: Plan) -> Any:
        with plan.applied():
            return jax.jit(jax.vmap(jax.grad(functools.partial(apply, objective))))(*inputs)

    name = f"{setting.name}: gradients in {plan.precision}, {plan.attention} attention"
    yield Check(name, worst_error(under(plan), on_cpu(under, _REFERENCE)), _ALLOWED[plan.precision])


def raw_tokens(setting: ShowerSetting, count: int) -> tuple[np.ndarray, Labels]:
    events = simulate(count, world=setting.world)
    truth = labels_of(events.mask, events.xy, events.z, events.energy, setting.world.face)
    return np.asarray(patchify(events.image, 4)), masked_last(truth)


def attention_probe(setting: ShowerSetting, plan: Plan) -> Iterator[Check]:
    tokens, truth = raw_tokens(setting, 240)
    network, pool = NETWORKS["attention"], attention.scaled(tokens, 0, False)
    rows = attention.Rows(np.arange(len(pool)), truth.position, truth.targets, truth.mask)
    params, _ = on_cpu(attention.init, network, pool.shape[1:], 0)

    def under(kernels: str) -> Any:
        with Plan("float32", kernels=kernels).applied():
            function = jax.jit(functools.partial(attention.loss_and_gradients, network))
            return function(params, np.asarray(pool), rows)[1]

    found = error(under(plan.kernels), on_cpu(under, "cpu"))
    yield Check("attention probe: gradients", found, _ALLOWED["float32"])


def linear(setting: ShowerSetting) -> Iterator[Check]:
    tokens, truth = raw_tokens(setting, 2400)

    def ridge() -> list[float]:
        return [score.score for score in linear_probe(tokens, truth, [0]).scores[0].values()]

    yield Check("linear probe", error(ridge(), on_cpu(ridge)), 1e-2)


def audit() -> Iterator[Check]:
    queries, noise = np.random.default_rng(0).normal(size=(2, 4000, 64))

    def bits() -> float:
        return glance(1000 + queries, 1000 + queries + 3 * noise)["bits"]

    yield Check("audit", error(bits(), on_cpu(bits)), 1e-3)


def scores(probe: str, classes: int) -> Iterator[Check]:
    """Far from the origin, where a product in reduced precision would lose the signal."""
    x, y = embeddings(2000, 384, classes)

    def read() -> np.ndarray:
        return jr.score(x + 100, {"y": y}, probe=probe).table.score.to_numpy()

    # A network's fit parts through rounding.
    allowed = 3e-2 if probe == "mlp" else 3e-3
    factor = "classes" if classes else "a number"
    yield Check(f"score: {probe}, {factor}", error(read(), on_cpu(read)), allowed)


def train_twice(preset: str, home: Path) -> None:
    """In two processes, which each compile for themselves."""
    command = [sys.executable, "-m", "jepa_readability", "run", f"--preset={preset}"]
    command += [f"--settings={SIMCLR}", "--seeds=1,2", "--stop_at=10", "--stages=train,measure"]
    command += ["--config.plan.deterministic=true", "--config.audit.every=0"]
    command += ["--config.measure.probes=linear", "--config.measure.references="]
    command += ["--config.probe.events=600", "--config.probe.noise=0"]
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    for folder in "ab":
        own = [*command, f"--workdir={home / folder}"]
        subprocess.run(own, env=environment, check=True, stdout=subprocess.DEVNULL)


def repeats(home: Path) -> Iterator[Check]:
    """The two runs of `train_twice` must have the same weights and scores."""
    found = [
        (
            RunFolder(home / folder / "settings" / SIMCLR / "seed1").restore(10)["params"],
            pd.read_csv(home / folder / "results.csv").score.to_numpy(),
        )
        for folder in "ab"
    ]
    yield Check(f"{SIMCLR}: two deterministic processes", error(*found), 0)


def run_checks(preset: str, names: Sequence[str]) -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as home:
        if "repeats" in names:
            train_twice(preset, Path(home))  # Before this process holds the accelerator.
        ijepa, simclr = make_sweep(preset, [IJEPA, SIMCLR]).settings[:2]
        plan = Plan(attention="fused") if jax.default_backend() == "cpu" else default_plan()
        devices.announce(plan)
        views = on_cpu(draw_views, ijepa, 1, "waves")
        checks = {
            "images": [images(ijepa, views)],
            "ijepa": [gradients(ijepa, plan, views)],
            "attention": [attention_probe(ijepa, plan)],
            "simclr": [gradients(simclr, plan, views)],
            "float32": [gradients(setting, Plan("float32"), views) for setting in (ijepa, simclr)],
            "linear": [linear(ijepa)],
            "audit": [audit()],
            "scores": [scores(probe, n) for probe in ("ridge", "knn", "mlp") for n in (10, 0)],
            "repeats": [repeats(Path(home))],
        }
        chosen = [generator for name in names for generator in checks[name]]
        # On threads, since nearly all their time is compiling.
        table = pd.DataFrame([row for rows in devices.on_threads(list, chosen) for row in rows])
    return table.assign(passed=table.error <= table.allowed)


def main(_: Sequence[str]) -> None:
    options = flags.FLAGS
    if unknown := set(options.checks) - set(CHECKS):
        raise app.UsageError(f"Unknown checks {sorted(unknown)}. Choose from {', '.join(CHECKS)}.")
    logging.set_verbosity(logging.WARNING)
    # Each program runs once, and tuning its kernels would take most of the time.
    os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}"
    preset = options.preset or ("quick" if platform_of_a_new_process() == "cpu" else "paper")
    checks = run_checks(preset, options.checks)
    print(checks.to_string(index=False))
    result = {"hardware": hardware(), "jax": jax.__version__, "preset": preset}
    write_json(Path(options.out), result | {"checks": checks.to_dict("records")})
    sys.exit(not checks.passed.all())


if __name__ == "__main__":
    flags.DEFINE_string("out", "accelerator.json", "Where the JSON goes.")
    flags.DEFINE_string("preset", None, "The scale. By default paper, or quick on a CPU.")
    flags.DEFINE_list("checks", list(CHECKS), "Which checks to run.")
    app.run(main)
