"""What the benchmark times. Each case yields rows of seconds, per seed and with every core busy."""

import functools
import itertools
from collections.abc import Callable, Iterator

import jax
import numpy as np
import torch

from experiments.speed import torch_objectives, torch_probes, torch_simulator
from experiments.speed.timing import DEVICE, in_turn, seconds, step_flops
from jepa_readability.devices import across_devices
from jepa_readability.objectives.masks import Masking, sample_masks
from jepa_readability.probes import attention, feeding
from jepa_readability.probes.events import Truth, render_chunk
from jepa_readability.probes.linear import linear_probe
from jepa_readability.simulator import Viewing, World, profiles, sample_views, streams
from jepa_readability.simulator.views import sample_truth
from jepa_readability.study.sweep import make_sweep
from jepa_readability.training import Trainer
from jepa_readability.training.trainer import stack

SETTINGS = {
    "ijepa": "ijepa_shared_default",
    "simclr": "simclr_shared",
    "byol": "byol_shared",
    "mae": "mae_singleview",
}
WORLD = World()
ON_CPU = jax.default_backend() == "cpu"
# Steps per timed call. An accelerator needs many to hide the cost of the call.
STEPS = 1 if ON_CPU else 50


def _tensor(x: object) -> torch.Tensor:
    return torch.tensor(np.array(x), device=DEVICE)


@functools.cache
def _particles() -> list[torch.Tensor]:
    def one(keys: object) -> tuple:
        jet, shape = sample_truth(keys, WORLD)
        return jet.mask, jet.xy, jax.numpy.stack(profiles.deposits(jet.energy, shape, WORLD), -1)

    return [_tensor(x) for x in jax.jit(jax.vmap(one))(streams(jax.random.key(0), np.arange(256)))]


def _torch_images(images: int, spots: int = 1000) -> torch.Tensor:
    return torch_simulator.render(*(x[:images] for x in _particles()), spots, WORLD)


def simulator(rounds: int) -> Iterator[dict]:
    devices = jax.local_device_count()
    keys = jax.random.split(jax.random.key(0), devices)
    for spots in (100, 1000, 10_000):
        views = functools.partial(
            sample_views,
            events=128,
            viewing=Viewing(spots=spots),
            world=WORLD,
            chunk=render_chunk(),
        )
        ours = across_devices(views)
        rivals = {
            "ours": functools.partial(ours, keys),
            "torch": functools.partial(_torch_images, 256, spots),
        }
        row = in_turn(rivals, rounds if spots < 10_000 else 2)
        memory = ours.lower(keys).compile().memory_analysis().temp_size_in_bytes
        row |= {"ours": row["ours"] / devices, "working_mb": memory / 1e6}
        yield {"work": f"256 images, N = {spots:,}", **row}


def _fastest(
    make: Callable[[], torch.nn.Module], trials: list[tuple], compiled: bool, halves: bool = True
) -> tuple[Callable, dict[str, float]]:
    """The quickest of PyTorch's variants on the last trial batch; the others warm it up."""
    # Past its limit, PyTorch would silently run a block eagerly.
    torch.compiler.reset()
    torch._dynamo.config.recompile_limit = 64
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    steppers, times = {}, {}

    def attempt(dtype: str, mode: str) -> float:
        step = torch_objectives.stepper(make(), DEVICE, dtype == "bfloat16", mode == "compiled")
        taken = [seconds(functools.partial(step, *batch)) for batch in trials + trials[-1:] * 2]
        steppers[f"{dtype} {mode}"], times[f"{dtype} {mode}"] = step, min(taken[-2:])
        return min(taken[-2:])

    dtype = min(("float32", "bfloat16")[: 1 + halves], key=lambda dtype: attempt(dtype, "eager"))
    if compiled:
        attempt(dtype, "compiled")
    return steppers[min(times, key=times.__getitem__)], times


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


def steps(
    objective: str, rounds: int, compiled: bool, seed_counts: tuple[int, ...]
) -> Iterator[dict]:
    """Whole steps, simulation included. Each has newly sampled masks."""
    trainer = make_sweep("paper", [SETTINGS[objective]]).settings[0].trainer
    sample = jax.jit(lambda key: sample_masks(key, 128, Masking(), 16))
    drawn = jax.device_get([sample(jax.random.key(i)) for i in range(rounds * STEPS + 2)])
    masks = [m.trim(m.context_length[0], m.target_length[0])[:2] for m in drawn]
    masks = [[_tensor(index).long() for index in pair] for pair in masks]
    images, trial = _torch_images(256), 32 if DEVICE == "cpu" else 128
    # Sizes vary, so that PyTorch compiles for any size before it is timed.
    sizes = zip((trial // 2, trial), masks, strict=False)
    trials = [(images[:n], images[-n:], seen[:n], hidden[:n]) for n, (seen, hidden) in sizes]
    step, variants = _fastest(torch_objectives.OBJECTIVES[objective], trials, compiled)
    upcoming = itertools.cycle(masks)

    def model() -> None:
        for _ in range(STEPS):
            step(*images.split(128), *next(upcoming))

    def simulation() -> None:
        for _ in range(STEPS):
            _torch_images(128 if objective == "mae" else 256)

    rivals = {str(seeds): our_steps(trainer, seeds) for seeds in seed_counts}
    times = in_turn(rivals | {"model": model, "simulation": simulation}, rounds)
    for seeds in seed_counts:
        yield {
            "work": f"{objective} step, {seeds} seed{'s' * (seeds > 1)}",
            "ours": times[str(seeds)] / seeds / STEPS,
            "ours_first": times[f"{seeds}_first"],
            "torch": (times["model"] + times["simulation"]) / STEPS,
            "torch_model": times["model"] / STEPS,
            "torch_variants_on_trial_batch": variants,
            "flops": step_flops(objective),
        }


def _probe_data(events: int) -> tuple[np.ndarray, Truth]:
    """Random tokens of the paper's size. Only the number of particles matters to the time."""
    rng = np.random.default_rng(0)
    live = np.arange(20) < rng.integers(5, 21, (events, 1))
    position = rng.uniform(-0.7, 0.7, (events, 20, 2)).astype(np.float32)
    truth = Truth(live, position, rng.standard_normal((events, 20, 3), np.float32))
    return rng.standard_normal((events, 256, 96), np.float32), truth


def attention_probe(rounds: int, compiled: bool) -> Iterator[dict]:
    """Both sides work in float32, since a probe must read faint directions."""
    tokens, truth = _probe_data(2400)
    count = 20 if ON_CPU else attention.STRETCH
    fit = attention.Fit(
        attention.READERS["attention"], feeding.scaled(tokens, 2000, False), truth, (0, 1)
    )
    data = [
        _tensor(x) for x in (tokens.astype(np.float16), truth.position, truth.targets, truth.live)
    ]

    def batch() -> tuple:
        chosen = torch.randint(2000, (128,), device=DEVICE)
        return tuple(x[chosen] for x in data)

    step, variants = _fastest(lambda: torch_probes.AttentionProbe(96), [batch()], compiled, False)
    rivals = {
        "ours": lambda: fit.advance(count),
        "torch": lambda: [step(*batch()) for _ in range(count)],
    }
    row = in_turn(rivals, rounds)
    row |= {"ours": row["ours"] / count / 2, "torch": row["torch"] / count}
    flops = 128 * 256 * (2 * 2 * 96 * 64 + 2 * 3 * 4 * 12.5 * 4 * 64)
    yield {
        "work": "attention-probe step, 2 seeds",
        **row,
        "flops": flops,
        "torch_variants": variants,
    }


def ridge_probe(rounds: int) -> Iterator[dict]:
    tokens, truth = _probe_data(12_000)
    data = [_tensor(x) for x in (tokens, truth.position, truth.targets, truth.live)]
    rivals = {
        "ours": lambda: linear_probe(tokens, truth, [0.0]),
        "torch": lambda: torch_probes.linear_probe(*data),
    }
    flops = 2 * 384**2 * float(truth.live[:10_000].sum())
    yield {"work": "linear probe, no noise", **in_turn(rivals, rounds), "flops": flops}
