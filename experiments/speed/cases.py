"""What the benchmark times. Each case yields rows of seconds, per seed and with every core busy."""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import numpy as np
import torch
from jax.tree_util import Partial

from experiments.speed import torch_objectives, torch_probes, torch_simulator, torch_steps
from experiments.speed.our_steps import ON_CPU, STEPS, our_steps
from experiments.speed.timing import DEVICE, in_turn, step_flops
from experiments.speed.torch_workers import workers
from jepa_readability.data.source import Labels
from jepa_readability.objectives.masks import Masking, sample_masks
from jepa_readability.probes import attention
from jepa_readability.runtime.devices import across_devices
from jepa_readability.runtime.plan import default_plan
from jepa_readability.showers.attention import NETWORKS
from jepa_readability.showers.linear import linear_probe
from jepa_readability.simulator import Viewing, World, profiles, sample_views, streams
from jepa_readability.simulator.views import sample_truth
from jepa_readability.study.sweep import make_sweep

SETTINGS = {
    "ijepa": "ijepa_shared_default",
    "simclr": "simclr_shared",
    "byol": "byol_shared",
    "mae": "mae_singleview",
}
WORLD = World()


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
            chunk=default_plan().render_chunk,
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


def steps(
    objective: str, rounds: int, compiled: bool, seed_counts: tuple[int, ...]
) -> Iterator[dict]:
    """Whole steps, simulation included. Each has newly sampled masks."""
    trainer = make_sweep("paper", [SETTINGS[objective]]).settings[0].trainer
    sample = jax.jit(lambda key: sample_masks(key, 128, Masking(), 16))
    drawn = jax.device_get([sample(jax.random.key(i)) for i in range(rounds * STEPS + 2)])
    masks = [m.truncate(m.context_length[0], m.target_length[0])[:2] for m in drawn]
    masks = [[_tensor(index).long() for index in pair] for pair in masks]
    trials = torch_steps.trial_batches(_torch_images(256), masks)
    # On a GPU, compiling pays only inside CUDA graphs: without them, a step waits for its launches.
    variant, variants = torch_steps.fastest(
        torch_objectives.OBJECTIVES[objective], trials, compiled and ON_CPU
    )
    make = functools.partial(torch_steps.tasks, objective, variant, _particles(), masks, STEPS)
    rivals = {str(seeds): our_steps(trainer, seeds) for seeds in seed_counts} | make()
    if DEVICE == "cuda":
        images = _torch_images(256)
        rivals["model_graphs"] = torch_steps.replayed(objective, compiled, images, masks, STEPS)
    if objective == "ijepa" and ON_CPU:
        views = jax.device_get(jax.jit(trainer.batch_function)(jax.random.key(0)))
        stored = dataclasses.replace(trainer, batch_function=Partial(lambda v, _: v, views))
        rivals["ours_model"] = our_steps(stored, seed_counts[0])
    cores = jax.local_device_count() if ON_CPU else 0
    with workers(make, cores) as do:
        parts = ("model", "simulation")
        rivals |= {f"{part}_apart": functools.partial(do, part) for part in parts if cores}
        times = in_turn(rivals, rounds)
    ways = {"threads": [times[part] / STEPS for part in parts]}
    if cores:
        ways["processes"] = [times[f"{part}_apart"] / cores / STEPS for part in parts]
    if "model_graphs" in times:
        ways["graphs"] = [times[part] / STEPS for part in ("model_graphs", "simulation")]
    model, simulation = np.min(list(ways.values()), axis=0)
    for seeds in seed_counts:
        alone = times.get("ours_model") if seeds == seed_counts[0] else None
        yield {
            "work": f"{objective} step, {seeds} seed{'s' * (seeds > 1)}",
            "ours": times[str(seeds)] / seeds / STEPS,
            "ours_model": alone and alone / seeds / STEPS,
            "ours_first": times[f"{seeds}_first"],
            "torch": model + simulation,
            "torch_model": model,
            "torch_model_and_simulation": ways,
            "torch_variants_on_trial_batch": variants,
            "flops": step_flops(objective),
        }


def _probe_data(events: int) -> tuple[np.ndarray, Labels]:
    """Random tokens of the paper's size. Only the number of particles matters to the time."""
    rng = np.random.default_rng(0)
    live = np.arange(20) < rng.integers(5, 21, (events, 1))
    position = rng.uniform(-0.7, 0.7, (events, 20, 2)).astype(np.float32)
    truth = Labels(live, position, rng.standard_normal((events, 20, 3), np.float32))
    return rng.standard_normal((events, 256, 96), np.float32), truth


def attention_probe(rounds: int, compiled: bool) -> Iterator[dict]:
    """Both sides work in float32, since a probe must read faint directions."""
    tokens, truth = _probe_data(2400)
    count = 20 if ON_CPU else attention.VALIDATE_EVERY
    fit = attention.Fit(NETWORKS["attention"], attention.scaled(tokens, 2000, False), truth, (0, 1))
    data = [
        _tensor(x) for x in (tokens.astype(np.float16), truth.position, truth.targets, truth.mask)
    ]

    def batch() -> tuple:
        chosen = torch.randint(2000, (128,), device=DEVICE)
        return tuple(x[chosen] for x in data)

    make = functools.partial(torch_probes.AttentionProbe, 96)
    variant, variants = torch_steps.fastest(make, [batch()], compiled, ["float32"])
    step = torch_steps.stepper(make(), variant)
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
    data = [_tensor(x) for x in (tokens, truth.position, truth.targets, truth.mask)]
    rivals = {
        "ours": lambda: linear_probe(tokens, truth, [0.0]),
        "torch": lambda: torch_probes.linear_probe(*data),
    }
    flops = 2 * 384**2 * float(truth.mask[:10_000].sum())
    yield {"work": "linear probe, no noise", **in_turn(rivals, rounds), "flops": flops}
