"""The package's own programs at a study's sizes, each compiled for the H100."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from experiments.gpu import h100
from jepa_readability.audit import retrieval
from jepa_readability.audit.linalg import BLOCK
from jepa_readability.encoders import model
from jepa_readability.objectives.protocol import apply
from jepa_readability.probes import attention
from jepa_readability.showers import linear, source
from jepa_readability.showers.attention import NETWORKS
from jepa_readability.showers.setting import ShowerSetting

_DRAWS = 1000


class Program(NamedTuple):
    name: str
    compiled: Any
    seeds: int = 1
    shares: Any = (1.0,)  # How often each branch is taken.


def _array(*shape: int, dtype: str = "float32") -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def _stacked(tree: Any, *axes: int) -> Any:
    return jax.tree.map(lambda x: _array(*axes, *x.shape, dtype=x.dtype), tree)


def bucket_shares(setting: ShowerSetting, seeds: int) -> np.ndarray:
    """The share of steps that each bucket takes, over the masks that these seeds would draw."""
    trainer = setting.trainer

    def fits(seed: jax.Array, step: jax.Array) -> jax.Array:
        with trainer.plan.applied():
            return trainer.objective.buckets(trainer.batch(seed, step))[0]

    def choice(step: jax.Array) -> jax.Array:
        return jax.vmap(fits, (0, None))(np.arange(1, seeds + 1), step).all(0).argmax()

    chosen = jax.jit(lambda: jax.lax.map(choice, np.arange(_DRAWS)))()
    return np.bincount(chosen, minlength=jax.eval_shape(fits, 0, 0).size) / _DRAWS


def step(setting: ShowerSetting, seeds: int) -> list[Program]:
    """A training step of the seeds, from the simulator to the update, as each device runs it."""
    trainer = setting.trainer
    layout = trainer.layout(seeds)
    print(layout)
    count = layout.groups * layout.shards
    states = _stacked(trainer.shapes, count, layout.seeds)
    arguments = states, states.step, trainer.source
    compiled = h100.compile_for(trainer.mapped(layout), *arguments, mapped=True, count=count)
    return [Program("step", compiled, layout.seeds, bucket_shares(setting, layout.seeds))]


def _token_shape(setting: ShowerSetting) -> tuple[int, int]:
    return setting.encoder.grid(setting.world.cells) ** 2, setting.encoder.width


def linear_programs(shape: tuple[int, int], noise: Sequence[float]) -> list[tuple]:
    """Each compiled part as (name, function, *arguments), for inspecting it on any platform."""
    features = jax.jit(functools.partial(linear._features, linear._levels(noise)))
    parts = ((4, shape[1]), "f"), ((), "i"), ((4,), "i"), ((len(source.TARGETS),), "f"), ((), "?")
    *rows, y, weight = (np.zeros((linear._ROWS, *sizes), dtype) for sizes, dtype in parts)
    means = np.zeros((2, *shape), np.float32)
    x = jax.eval_shape(features, *rows, means)
    mean = jax.ShapeDtypeStruct(x.shape[::2], x.dtype)
    frame = linear._Frame(mean, mean, jax.eval_shape(linear._axes, x, mean, mean))
    sums, count = linear._no_sums(frame), np.int32(1)
    return [
        ("means", linear._block_sums, np.zeros((64, *shape), np.float32), np.ones(64, bool)),
        ("features", features, *rows, means),
        ("moments", linear._moments, x, weight),
        ("axes", linear._axes, x, mean, mean),
        ("sums", linear._accumulate, sums, frame, x, y, weight),
        ("solve", linear._solve, sums, count),
        ("predict", linear._predict, jax.eval_shape(linear._solve, sums, count), frame, x),
    ]


def probes(setting: ShowerSetting, seeds: int) -> list[Program]:
    """What simulates and encodes the probes' events, the linear probe, and each attention probe."""
    shape, number = _token_shape(setting), _array(dtype="int32")
    images = _array(1, model.CHUNK, *setting.world.image_shape)
    params = setting.trainer.shapes.params["encoder"]
    found = [
        Program(name, h100.compile_for(function, *arguments, mapped=mapped))
        for name, function, mapped, *arguments in [
            ("simulate", source.simulator(setting.world, 0, setting.plan.renderer),
             (True, False, False),
             _array(1, source.CHUNK, dtype="int32"), number, number),
            ("encode", model.encode_microbatches(setting.encoder), (False, True),
             {"params": params}, _stacked(images, 1)),
        ]
    ]  # fmt: skip
    found += [
        Program(f"linear {name}", h100.compile_for(function, *arguments))
        for name, function, *arguments in linear_programs(shape, setting.config["probe.noise"])
    ]
    pool = _array(1, setting.config["probe.events"], *shape, dtype="float16")

    def rows(*axes: int) -> attention.Rows:
        slots = (1, seeds, *axes, attention.BATCH, setting.world.particles_max)
        index, live = _array(*slots[:-1], dtype="int32"), _array(*slots, dtype="bool")
        return attention.Rows(index, _array(*slots, 2), _array(*slots, 3), live)

    for name, reader in NETWORKS.items():
        advance, predict = attention.programs(reader, 0)
        states = _stacked(jax.eval_shape(lambda r=reader: attention.init(r, shape, 0)), 1, seeds)
        fed = states, pool, rows(attention.VALIDATE_EVERY), _array(1, dtype="int32")
        found.append(Program(f"{name} step", h100.compile_for(advance, *fed, mapped=True), seeds))
        read = h100.compile_for(predict, states[0], pool, rows(), mapped=True)
        found.append(Program(f"{name} reading", read, seeds))
    return found


def audit(setting: ShowerSetting, _: int) -> list[Program]:
    """The pairs that are audited during training, and one tile of retrieval."""
    trainer = setting.trainer
    state, batch = trainer.shapes, trainer.batch_shapes
    pairs = jax.jit(functools.partial(apply, setting.objective, method="pairs"))
    query, candidate = (
        retrieval.Side(_array(n, setting.encoder.width), _array(n), _array(n, dtype="int32"))
        for n in (512, BLOCK)
    )
    return [
        Program(name, h100.compile_for(function, *arguments))
        for name, function, *arguments in [
            ("pairs", pairs, state.params, state.ema, batch),
            ("ranks", retrieval.device_counts, query, candidate, query.offset, query.offset),
            ("gaps", retrieval.device_gaps, query, candidate),
        ]
    ]


WORK = {"step": step, "probes": probes, "audit": audit}
