"""From deposits to cell energies: by random spots, or as their expectation."""

import jax
import jax.numpy as jnp

from jepa_readability.runtime.errors import require_choice
from jepa_readability.runtime.plan import default_plan
from jepa_readability.simulator.jets import Jet
from jepa_readability.simulator.profiles import Deposits
from jepa_readability.simulator.spots import BLOCK, Spots
from jepa_readability.simulator.world import World

MAX_SPOTS = 1_000_000

# Blocks that one pass of a loop draws: in all on a CPU, and per particle elsewhere.
_WAVE = 16
_RUN = 8
_QUANTA = 2.0**30


def render(
    key: jax.Array,
    jet: Jet,
    deposits: Deposits,
    spots: jax.Array | int,
    world: World,
    renderer: str | None = None,
) -> jax.Array:
    """Cell energies (x, y, layer) from `spots` equal spots per particle and layer.

    `spots` may be traced, and memory doesn't grow with it. Every renderer counts the same spots,
    and the default is the one that suits this machine.
    """
    renderer = renderer or default_plan().renderer
    require_choice("The renderer", renderer, tuple(RENDERERS))
    # Whole quanta add up in any order, so every device and plan gives the same sums.
    quantum = jnp.maximum(deposits.energy.sum(0), 1e-20) / _QUANTA
    share, remainder = jnp.divmod(jnp.round(deposits.energy / quantum).astype(jnp.int32), spots)
    counts = RENDERERS[renderer](Spots(key, jet, deposits, spots, share, remainder, world))
    return counts.reshape(world.image_shape) * quantum


def _no_quanta(world: World) -> jax.Array:
    return jnp.zeros(world.cells**2 * world.layers, jnp.int32)


def _add(total: jax.Array, cell: jax.Array, quanta: jax.Array) -> jax.Array:
    return total.at[cell.ravel()].add(quanta.ravel(), mode="drop", wrap_negative_indices=False)


def _waves(spots: Spots) -> jax.Array:
    """For a CPU: scatters only the filled slots' spots, a cache's worth at a time."""
    blocks = -(-spots.count // BLOCK)

    def numbers(wave: jax.Array | int) -> tuple[jax.Array, jax.Array]:
        return jnp.divmod(wave * _WAVE + jnp.arange(_WAVE), blocks)

    # The bits are drawn a pass ahead. Fused with their use, they keep a CPU from vectorising it.
    def add_wave(wave: jax.Array, carry: tuple) -> tuple[jax.Array, jax.Array]:
        total, bits = carry
        total = _add(total, *jax.vmap(spots.hits)(*numbers(wave), bits))
        return total, jax.vmap(spots.bits)(*numbers(wave + 1))

    # One spare cell takes the spots off the face. A CPU would mispredict a branch that drops them.
    layers = spots.world.layers
    start = jnp.pad(_no_quanta(spots.world), (0, layers)), jax.vmap(spots.bits)(*numbers(0))
    waves = -(-spots.jet.mask.sum() * blocks // _WAVE)
    return jax.lax.fori_loop(0, waves, add_wave, start)[0][:-layers]


def _runs(count: jax.Array | int) -> tuple[jax.Array | int, int]:
    """The number of runs that hold a particle's spots, and the blocks in each."""
    blocks = min(_RUN, -(-count // BLOCK)) if isinstance(count, int) else _RUN
    return -(-count // (blocks * BLOCK)), blocks


def _scatter(spots: Spots) -> jax.Array:
    """For a GPU: scatters a run of every particle at once, which needs no buffer for the spots."""
    runs, blocks = _runs(spots.count)

    def add_run(run: jax.Array, total: jax.Array) -> jax.Array:
        particle, block = jnp.divmod(jnp.arange(len(spots.share) * blocks), blocks)
        block += run * blocks
        bits = jax.vmap(spots.bits)(particle, block)
        cell, quanta = jax.vmap(spots.hits)(particle, block, bits)
        return _add(total, jnp.where(quanta > 0, cell, total.size), quanta)

    return jax.lax.fori_loop(0, runs, add_run, _no_quanta(spots.world))


def _product(spots: Spots) -> jax.Array:
    """For a TPU, which scatters slowly: counts a run as its one-hot rows times its columns."""
    (runs, blocks), cells = _runs(spots.count), jnp.arange(spots.world.cells)
    # A spot with one more quantum counts this much: exact in bfloat16, and above any plain count.
    heavy = 2 * _RUN * BLOCK

    def add_run(number: jax.Array, total: jax.Array) -> jax.Array:
        particle, run = jnp.divmod(number, runs)
        block = run * blocks + jnp.arange(blocks)
        places = jax.vmap(lambda b: spots.place(particle, spots.bits(particle, b)))(block)
        rows, columns = (jnp.floor(x)[..., None] == cells for x in places)
        spot = (block[:, None] * BLOCK + jnp.arange(BLOCK))[:, None]
        weight = jnp.where(spot < spots.remainder[particle, :, None], heavy, 1)
        columns *= (weight * (spot < spots.count))[..., None]
        operands = (x.astype(jnp.bfloat16) for x in (rows, columns))
        counts = jnp.einsum("blsx,blsy->xyl", *operands, preferred_element_type=jnp.float32)
        more, plain = jnp.divmod(counts.astype(jnp.int32), heavy)
        return total + ((more + plain) * spots.share[particle] + more).ravel()

    return jax.lax.fori_loop(0, spots.jet.mask.sum() * runs, add_run, _no_quanta(spots.world))


RENDERERS = {"waves": _waves, "scatter": _scatter, "product": _product}


def render_expected(jet: Jet, deposits: Deposits, world: World) -> jax.Array:
    """The mean of `render` over spots, in closed form."""
    edges = jnp.linspace(-world.face / 2, world.face / 2, world.cells + 1)

    def cell_probability(xy: jax.Array, radius: jax.Array) -> jax.Array:
        # The density R² / (π (r² + R²)²), integrated from the particle to each cell corner.
        x, y = (edges - xy[0])[:, None, None], (edges - xy[1])[None, :, None]
        a, b = jnp.hypot(x, radius), jnp.hypot(y, radius)
        corner = (x / a * jnp.arctan(y / a) + y / b * jnp.arctan(x / b)) / (2 * jnp.pi)
        return jnp.maximum(jnp.diff(jnp.diff(corner, axis=0), axis=1), 0)

    def particle(xy: jax.Array, d: Deposits) -> jax.Array:
        core, tail = cell_probability(xy, d.core_radius), cell_probability(xy, d.tail_radius)
        return d.energy * (d.core_weight * core + (1 - d.core_weight) * tail)

    return jax.vmap(particle)(jet.xy, deposits).sum(0)


def to_input(cell_energy: jax.Array, world: World) -> jax.Array:
    """The model's input: ln(1 + energy), scaled so that `unit_energy` reads 1."""
    return jnp.log1p(cell_energy) / jnp.log1p(world.unit_energy)
