"""The calorimeter as a source: view pairs for training, and labelled events for probing."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from typing import IO, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from tqdm.auto import tqdm

from jepa_readability.data.pixels import Scale
from jepa_readability.data.source import (
    MAX_SEED,
    BatchFunction,
    ImageSource,
    Labelled,
    Labels,
    ProbeSet,
    evaluation_key,
)
from jepa_readability.data.statistics import Splits
from jepa_readability.formats.arrays import read_npz
from jepa_readability.runtime.devices import WHOLE, Share, across_devices
from jepa_readability.runtime.errors import require, require_range, require_whole, type_name
from jepa_readability.runtime.plan import Plan, default_plan
from jepa_readability.simulator import Events, Viewing, World, sample_events, sample_views, streams
from jepa_readability.simulator.render import MAX_SPOTS
from jepa_readability.simulator.views import sample_graininess

TARGETS = ("z1", "z2", "energy")
MIN_EVENTS = 120
CHUNK = 50
_MAX_BYTES = 16 * 2**30
_MAX_BATCH_CELLS = 2**28
_PER_PARTICLE = {"mask": (), "xy": (2,), "z": (2,), "energy": ()}
_SCALARS = {"face": "world.face", "spots": "measure.spots"}


@dataclasses.dataclass(frozen=True)
class Showers(ImageSource):
    """`spots` is the graininess of the probed events. `stored` ones take their place.

    If `labelled`, a batch is one view of each event, with its particles' shapes.
    """

    world: World
    viewing: Viewing
    spots: int = 1000
    stored: ProbeSet | None = None
    labelled: bool = False

    sparse = False
    scale = Scale((0.0,), (1.0,))  # An encoder takes the images as they are.

    @property
    def single(self) -> bool:  # type: ignore[override]
        return self.viewing.condition == "singleview"

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.stored.inputs.shape[1:] if self.stored else self.world.image_shape

    @property
    def pixel_scale(self) -> Scale:
        return _pixel_scale(self.world)

    def pixel_range(self, plan: Plan) -> tuple[float, float]:
        """Of the first events, so that it doesn't depend on their number."""
        some = (self.stored or self.make_probe_set(MIN_EVENTS, plan)).inputs[:MIN_EVENTS]
        return float(some.min()), float(some.max())

    def __post_init__(self) -> None:
        require_range("The number of spots", self.spots, 1, MAX_SPOTS)

    @property
    def identity(self) -> Mapping[str, Any]:
        return flatten_dict({"world": dataclasses.asdict(self.world)}, sep=".")

    @property
    def probe_key(self) -> str:
        return repr((self.world, self.spots))

    def batches(self, size: int, plan: Plan) -> BatchFunction:
        world, viewing = self.world, self.viewing
        require_range("train.batch", size, 2, _MAX_BATCH_CELLS // int(np.prod(world.image_shape)))
        if self.labelled:
            return functools.partial(self._labelled, size, plan)
        return lambda key, share=WHOLE: sample_views(
            key, size, viewing, world, plan.render_chunk, plan.renderer, share
        )

    def _labelled(self, size: int, plan: Plan, key: jax.Array, share: Share = WHOLE) -> Labelled:
        events_key, grain_key = jax.random.split(key)
        keys = streams(events_key, share.own(jnp.arange(size)))
        spots = sample_graininess(grain_key, self.viewing)
        events = sample_events(keys, spots, self.world, plan.render_chunk, renderer=plan.renderer)
        position = events.xy / (self.world.face / 2)
        seen = events.mask & (jnp.abs(position) < 1).all(-1)
        return share.whole(Labelled(events.image, events.image, (seen, position, events.z)))

    def probe_set(self, size: int, plan: Plan) -> ProbeSet:
        return self.stored or super().probe_set(size, plan)

    def make_probe_set(self, size: int, plan: Plan) -> ProbeSet:
        events = simulate(size, self.spots, 0, self.world, plan)
        return probe_set_of(events._asdict(), self.world.face)

    def replicas(self, events: int, replicas: int, plan: Plan) -> list[tuple[str, np.ndarray]]:
        key = events, replicas, plan
        if key not in self._drawn_replicas:  # Every encoder of a study asks for the same.
            self._drawn_replicas[key] = _replicas(self.world, self.spots, *key)
        return [("", self._drawn_replicas[key])]

    @functools.cached_property
    def _drawn_replicas(self) -> dict[tuple, np.ndarray]:
        return {}


@functools.cache
def _pixel_scale(world: World) -> Scale:
    return Scale.of(np.asarray(simulate(MIN_EVENTS, world=world).image))


def check_size(events: int, spots: int, world: World) -> None:
    require_range("The number of spots", spots, 1, MAX_SPOTS)
    most = min(_MAX_BYTES // (4 * int(np.prod(world.image_shape))), 10**6)
    require_whole("The number of events, at this image size,", events, 1, most)


@functools.cache
def simulator(world: World, chunk: int, renderer: str) -> Callable:
    def events(numbers: jax.Array, seed: jax.Array, spots: jax.Array) -> Events:
        keys = streams(evaluation_key(seed), numbers)
        return sample_events(keys, spots, world, chunk, renderer=renderer)

    return across_devices(events, (0, None, None))


def simulate(
    events: int,
    spots: int = 1000,
    seed: int = 0,
    world: World = World(),  # noqa: B008
    plan: Plan | None = None,
) -> Events:
    """Simulates labelled showers. Event i's particles and shapes depend on `seed` and i alone.

    Args:
      events: how many.
      spots: the graininess: how many spots carry each particle's energy in each layer.
      seed: chooses the events.
      world: the calorimeter and its jets.
      plan: how to render; by default, as suits the device.

    Returns:
      `Events` of NumPy arrays, with images (events, cells, cells, layers).

    Examples:
      >>> jr.simulate(3, spots=30, world=jr.World(cells=16)).image.shape
      (3, 16, 16, 4)
    """
    require(isinstance(world, World), f"`world` must be a World, not {type_name(world)}.")
    check_size(events, spots, world)
    require_whole("The seed", seed, 0, MAX_SEED)
    plan = plan or default_plan()
    draw = simulator(world, plan.render_chunk, plan.renderer)
    numbers = np.arange(jax.local_device_count() * CHUNK).reshape(-1, CHUNK)
    out: list[np.ndarray] = []
    for start in tqdm(range(0, events, numbers.size), "simulating", leave=False, delay=2):
        chunk = [np.concatenate(x) for x in jax.device_get(draw(start + numbers, seed, spots))]
        out = out or [np.empty((events, *x.shape[1:]), x.dtype) for x in chunk]
        for whole, part in zip(out, chunk, strict=True):
            whole[start : start + numbers.size] = part[: events - start]
    return Events(*out)  # type: ignore[arg-type]


def _replicas(world: World, spots: int, events: int, replicas: int, plan: Plan) -> np.ndarray:
    def images() -> jax.Array:
        numbers = jax.numpy.arange(events * replicas)
        keys = streams(evaluation_key(), numbers // replicas)
        keys = keys._replace(shape=streams(evaluation_key(), numbers).shape)
        return sample_events(keys, spots, world, plan.render_chunk, renderer=plan.renderer).image

    return np.asarray(jax.jit(images)())


def probe_set_of(events: Mapping[str, Any], face: float) -> ProbeSet:
    """From the arrays of `simulate`, which may lack `image`."""
    labels = labels_of(events["mask"], events["xy"], events["z"], events["energy"], face)
    # What a whole image shows: its energy, and its particles' means, weighted by theirs.
    energy = np.where(labels.mask, events["energy"], 0).astype(np.float64)
    total = energy.sum(1)
    parts = np.concatenate([labels.targets[..., :2], labels.position], -1)
    means = np.einsum("es,esf->fe", energy, parts) / np.where(total > 0, total, 1)
    factors = dict(zip(("mean_z1", "mean_z2", "mean_x", "mean_y"), means, strict=True))
    return ProbeSet(events.get("image"), factors | {"total_energy": total}, labels.splits, labels)


def labels_of(
    mask: np.ndarray, xy: np.ndarray, z: np.ndarray, energy: np.ndarray, face: float
) -> Labels:
    """Of the particles that enter on the face: z₁, z₂, and ln E standardised on the train split."""
    require(len(mask) >= MIN_EVENTS, f"A probe needs {MIN_EVENTS} events or more, not {len(mask)}.")
    position = np.asarray(xy, np.float32) / np.float32(face / 2)
    mask = np.asarray(mask, bool) & (np.abs(position) < 1).all(-1) & (energy > 0)
    splits = Splits.in_order(len(mask), len(mask) // 12)
    require(all(mask[s].any() for s in splits), "Too few particles enter on the face to probe.")
    log_energy = np.log(np.where(mask, energy, 1.0))
    train = log_energy[splits.train][mask[splits.train]]
    standard = (log_energy - train.mean()) / max(train.std(), 1e-6)
    targets = np.concatenate([z, standard[..., None]], axis=-1)
    keep = mask[..., None]
    return Labels(mask, np.where(keep, position, 0), np.where(keep, targets, 0).astype(np.float32))


def write_events(file: IO[bytes], events: Events, world: World, spots: int) -> None:
    """The file that `simulate` writes and `probe` reads."""
    np.savez(file, **events._asdict(), face=world.face, spots=spots)


def read_events(path: str | os.PathLike, *, images: bool) -> tuple[dict[str, np.ndarray], dict]:
    """The arrays, and the config values that they show. Images are large, and so optional."""
    arrays = read_npz(path, [*_PER_PARTICLE, *(["image"] if images else [])], list(_SCALARS))

    def check(key: str, fits: bool) -> None:
        values = arrays[key]
        require(
            fits and np.can_cast(values.dtype, np.float64) and np.isfinite(values).all(),
            f"`{key}` {values.shape} in {path} is not as `simulate` writes it. Simulate again.",
        )

    layout = arrays["mask"].shape
    for key, tail in _PER_PARTICLE.items():
        check(key, len(layout) == 2 and arrays[key].shape == (*layout, *tail))
    config: dict = {"probe.events": layout[0]}
    for key in arrays.keys() & _SCALARS:
        check(key, arrays[key].size == 1)
        value = arrays[key].item()
        check(key, value > 0)
        config[_SCALARS[key]] = (value,) if key == "spots" else value
    if images:
        shape = arrays["image"].shape
        check("image", len(shape) == 4 and shape[0] == layout[0] and shape[1] == shape[2])
        config |= {"world.cells": shape[1], "world.layers": shape[3]}
    return arrays, config
