"""Labelled events for probing, and what a probe may know of them."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from tqdm.auto import tqdm

from jepa_readability.devices import across_devices
from jepa_readability.errors import require, require_range
from jepa_readability.simulator import Events, World, sample_events, streams
from jepa_readability.simulator.render import MAX_SPOTS

TARGETS = ("z1", "z2", "energy")
MIN_EVENTS = 120
MAX_SEED = 2**31 - 1
_MAX_BYTES = 16 * 2**30
CHUNK = 50
_PURPOSE = 1000  # Apart from the trainer's purposes, so that no probe meets a training event.


def check_size(events: int, spots: int, world: World) -> None:
    require_range("The number of spots", spots, 1, MAX_SPOTS)
    most = min(_MAX_BYTES // (4 * int(np.prod(world.image_shape))), 10**6)
    require_range("The number of events, at this image size,", events, 1, most)


def events_key(seed: int | jax.Array) -> jax.Array:
    return jax.random.fold_in(jax.random.key(seed), _PURPOSE)


def render_chunk() -> int:
    return 1 if jax.default_backend() == "cpu" else 0


@functools.cache
def simulator(world: World) -> jax.stages.Wrapped:
    def chunk(numbers: jax.Array, seed: jax.Array, spots: jax.Array) -> Events:
        return sample_events(streams(events_key(seed), numbers), spots, world, render_chunk())

    return across_devices(chunk, (0, None, None))  # type: ignore[return-value]


def simulate(events: int, spots: int = 1000, seed: int = 0, world: World = World()) -> Events:  # noqa: B008
    """Events as host arrays. Event i's particles and shapes depend on `seed` and i alone."""
    check_size(events, spots, world)
    require_range("The seed", seed, 0, MAX_SEED)
    numbers = np.arange(jax.local_device_count() * CHUNK).reshape(-1, CHUNK)
    out: list[np.ndarray] = []
    for start in tqdm(range(0, events, numbers.size), "simulating", leave=False, delay=2):
        chunk = [
            np.concatenate(x)
            for x in jax.device_get(simulator(world)(start + numbers, seed, spots))
        ]
        out = out or [np.empty((events, *x.shape[1:]), x.dtype) for x in chunk]
        for whole, part in zip(out, chunk, strict=True):
            whole[start : start + numbers.size] = part[: events - start]
    return Events(*out)  # type: ignore[arg-type]


class Truth(NamedTuple):
    """What a probe is told and asked, as host arrays (events, slots, ...).

    The last two twelfths of the events select and test; the rest fit.
    """

    live: np.ndarray  # Particles that exist and enter on the face.
    position: np.ndarray  # In half-widths of the face, so within [−1, 1].
    targets: np.ndarray  # z₁, z₂, and ln E standardised on the fit set.

    @property
    def splits(self) -> tuple[slice, slice, slice]:
        return _splits(len(self.live))


def _splits(events: int) -> tuple[slice, slice, slice]:
    twelfth = events // 12
    fit = events - 2 * twelfth
    return slice(0, fit), slice(fit, fit + twelfth), slice(fit + twelfth, events)


def truth_of(
    mask: np.ndarray, xy: np.ndarray, z: np.ndarray, energy: np.ndarray, face: float
) -> Truth:
    require(len(mask) >= MIN_EVENTS, f"A probe needs {MIN_EVENTS} events or more, not {len(mask)}.")
    position = np.asarray(xy, np.float32) / np.float32(face / 2)
    live = np.asarray(mask, bool) & (np.abs(position) < 1).all(-1) & (energy > 0)
    splits = _splits(len(mask))
    require(all(live[s].any() for s in splits), "Too few particles enter on the face to probe.")
    log_energy = np.log(np.where(live, energy, 1.0))
    fitted = log_energy[splits[0]][live[splits[0]]]
    standard = (log_energy - fitted.mean()) / max(fitted.std(), 1e-6)
    targets = np.concatenate([z, standard[..., None]], axis=-1)
    keep = live[..., None]
    return Truth(live, np.where(keep, position, 0), np.where(keep, targets, 0).astype(np.float32))
