"""Batches of images: view pairs for training, and labelled events for probing."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jepa_readability.data.source import CONDITIONS, Views
from jepa_readability.runtime.devices import WHOLE, Share
from jepa_readability.runtime.errors import require, require_choice, require_range
from jepa_readability.simulator import profiles
from jepa_readability.simulator.jets import Jet, sample_jet
from jepa_readability.simulator.render import MAX_SPOTS, render, to_input
from jepa_readability.simulator.world import World


@dataclasses.dataclass(frozen=True)
class Viewing:
    """How the two views of an event relate, and how grainy they are.

    Attributes:
      condition: shower shapes are `shared` by the views, `redrawn` for the second, or `constant`
        for all particles. Under `singleview`, one image is both views.
      spots: how many spots carry each particle's energy in each layer. Fewer are grainier.
      spots_max: unless 0, each batch draws its spots log-uniformly from `spots` to this.

    Examples:
      >>> jr.simulator.Viewing("redrawn", spots=100)
      Viewing(condition='redrawn', spots=100, spots_max=0)
    """

    condition: str = "shared"
    spots: int = 1000
    spots_max: int = 0

    def __post_init__(self) -> None:
        require_choice("views.condition", self.condition, CONDITIONS)
        require_range("views.spots", self.spots, 1, MAX_SPOTS)
        require(
            self.spots_max == 0 or self.spots <= self.spots_max <= MAX_SPOTS,
            f"views.spots_max must be 0 (fixed graininess) or between views.spots ({self.spots}) "
            f"and {MAX_SPOTS:,}, not {self.spots_max}.",
        )


class Streams(NamedTuple):
    """One key per event for each source of randomness. Replace one to redraw only that.

    Examples:
      >>> first, other = (jr.simulator.streams(jax.random.key(i), jnp.arange(4)) for i in (0, 1))
      >>> first._replace(shape=other.shape).event.shape  # The same jets, with new shapes.
      (4,)
    """

    event: jax.Array
    shape: jax.Array
    spots: jax.Array


class Events(NamedTuple):
    """Images and the truth behind them. An event's particles fill its first slots; the rest are 0.

    Attributes:
      image: (events, x, y, layer), ln(1 + E) / ln(1 + `World.unit_energy`) of each cell's energy.
      mask: (events, slots), true for a particle.
      xy: (events, slots, 2), where it enters, from the centre of the face.
      energy: (events, slots), in MeV.
      z: (events, slots, 2), the standard normal shape factors z₁ and z₂.
      alpha: (events, slots), the shape parameter of its gamma profile in depth.
      t_max: (events, slots), the depth of that profile's maximum.

    Examples:
      >>> events = jr.simulate(2, spots=30, world=jr.World(cells=16))
      >>> events.z[events.mask].shape[1:]  # Each particle's two shape factors.
      (2,)
    """

    image: jax.Array
    mask: jax.Array
    xy: jax.Array
    energy: jax.Array
    z: jax.Array
    alpha: jax.Array
    t_max: jax.Array


def streams(key: jax.Array, numbers: jax.Array) -> Streams:
    """The streams of the events with these numbers, whatever else is in the batch.

    Args:
      key: one key for the whole set of events.
      numbers: (events,) integers.

    Returns:
      `Streams` of (events,) keys.

    Examples:
      >>> few, more = (jr.simulator.streams(jax.random.key(0), jnp.arange(n)) for n in (2, 5))
      >>> bool(few.event[1] == more.event[1])
      True
    """
    keys = jax.vmap(lambda number: jax.random.split(jax.random.fold_in(key, number), 3))(numbers)
    return Streams(keys[:, 0], keys[:, 1], keys[:, 2])


def sample_truth(keys: Streams, world: World, constant: bool = False) -> tuple[Jet, profiles.Shape]:
    """One event's particles and their shapes."""
    jet = sample_jet(keys.event, world)
    if constant:
        return jet, profiles.constant_shape(jet.energy, world)
    return jet, profiles.sample_shape(keys.shape, jet.energy, world)


def sample_events(
    keys: Streams,
    spots: jax.Array | int,
    world: World,
    chunk: int = 0,
    constant: bool = False,
    renderer: str | None = None,
) -> Events:
    """Renders one image of each event.

    Args:
      keys: from `streams`.
      spots: how many spots carry each particle's energy in each layer. It may be traced.
      world: the calorimeter and its jets.
      chunk: how many images are rendered at a time; 0 is all.
      constant: gives every particle the world's constant shape.
      renderer: a value of `plan.renderer`. All count the same spots.

    Returns:
      `Events`, with images (events, cells, cells, layers).

    Examples:
      >>> keys = jr.simulator.streams(jax.random.key(0), jnp.arange(2))
      >>> jr.simulator.sample_events(keys, 30, jr.World(cells=16)).image.shape
      (2, 16, 16, 4)
    """
    jets, shapes = jax.vmap(lambda k: sample_truth(k, world, constant))(keys)
    return render_events(keys.spots, jets, shapes, spots, world, chunk, renderer)


def render_events(
    keys: jax.Array,
    jets: Jet,
    shapes: profiles.Shape,
    spots: jax.Array | int,
    world: World,
    chunk: int = 0,
    renderer: str | None = None,
) -> Events:
    """`sample_events` for given particles, with one key for the spots of each event."""
    deposits = jax.vmap(lambda e, s: profiles.deposits(e, s, world))(jets.energy, shapes)

    def image(event: tuple[jax.Array, Jet, profiles.Deposits]) -> jax.Array:
        return to_input(render(*event, spots, world, renderer), world)

    batch = (keys, jets, deposits)
    if chunk == 0:
        images = jax.vmap(image)(batch)
    else:
        images = jax.lax.map(image, batch, batch_size=chunk if chunk > 1 else None)
    z, alpha, t_max = shapes.z, shapes.alpha, shapes.t_max
    mask = jets.mask
    return Events(images, *jets, z * mask[..., None], alpha * mask, t_max * mask)


def sample_graininess(key: jax.Array, viewing: Viewing) -> jax.Array | int:
    """The number of spots for one batch."""
    if not viewing.spots_max:
        return viewing.spots
    low, high = math.log(viewing.spots), math.log(viewing.spots_max)
    return jnp.round(jnp.exp(jax.random.uniform(key, minval=low, maxval=high))).astype(jnp.int32)


def sample_views(
    key: jax.Array,
    events: int,
    viewing: Viewing,
    world: World,
    chunk: int = 0,
    renderer: str | None = None,
    share: Share = WHOLE,
) -> Views:
    """A batch of view pairs, which share particles and never share spots (unless single-view).

    Args:
      key: decides the whole batch.
      events: the batch size.
      viewing: how the views relate, and their graininess.
      world: the calorimeter and its jets.
      chunk: as in `sample_events`.
      renderer: likewise.
      share: the events that this device renders, if several split the batch.

    Returns:
      `Views` of two arrays (events, cells, cells, layers).

    Examples:
      >>> viewing, world = jr.simulator.Viewing(spots=30), jr.World(cells=16)
      >>> draw = jax.jit(lambda key: jr.simulator.sample_views(key, 2, viewing, world))
      >>> draw(jax.random.key(0)).second.shape
      (2, 16, 16, 4)
    """
    events_key, grain_key = jax.random.split(key)
    spots = sample_graininess(grain_key, viewing)
    first = streams(events_key, share.own(jnp.arange(events)))
    if viewing.condition == "singleview":
        image = sample_events(first, spots, world, chunk, renderer=renderer).image
        return share.whole(Views(image, image))

    redraw = jax.vmap(lambda k: jax.random.fold_in(k, 2**31))
    shape = redraw(first.shape) if viewing.condition == "redrawn" else first.shape
    second = Streams(first.event, shape, redraw(first.spots))
    both = jax.tree.map(lambda a, b: jnp.concatenate([a, b]), first, second)
    constant = viewing.condition == "constant"
    images = sample_events(both, spots, world, chunk, constant, renderer).image
    return share.whole(Views(*jnp.split(images, 2)))
