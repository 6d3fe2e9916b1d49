"""From deposits to cell energies: by random spots, or as their expectation."""

import jax
import jax.numpy as jnp

from jepa_readability.simulator.jets import Jet
from jepa_readability.simulator.profiles import Deposits
from jepa_readability.simulator.world import World

MAX_SPOTS = 1_000_000

# Spots are keyed by particle and by block, so `_BLOCK` fixes the random numbers. `_WAVE` only
# says how many blocks one pass of the loop draws.
_BLOCK = 128
_WAVE = 16
_ANGLE_BITS = 11
_QUANTA = 2.0**30


def render(
    key: jax.Array, jet: Jet, deposits: Deposits, spots: jax.Array | int, world: World
) -> jax.Array:
    """Cell energies (x, y, layer) from `spots` equal spots per live particle and layer.

    `spots` may be traced. Time follows the number of live spots, and memory is constant.
    """
    # Whole quanta add up in any order, so every device and plan gives the same sums.
    quantum = jnp.maximum(deposits.energy.sum(0), 1e-20) / _QUANTA
    share, remainder = jnp.divmod(jnp.round(deposits.energy / quantum).astype(jnp.int32), spots)
    blocks = -(-spots // _BLOCK)
    live_blocks = jet.mask.sum() * blocks
    size = world.cells**2 * world.layers

    def wave_bits(wave: jax.Array | int) -> jax.Array:
        particle, block = jnp.divmod(wave * _WAVE + jnp.arange(_WAVE), blocks)
        names = block * world.particles_max + particle
        return jax.vmap(lambda name: spot_bits(key, name, world.layers))(names)

    def place_block(number: jax.Array, bits: jax.Array) -> tuple[jax.Array, jax.Array]:
        particle, block = jnp.divmod(number, blocks)
        dx, dy = spot_offsets(bits, jax.tree.map(lambda x: x[particle, :, None], deposits))
        cell = _flat_cell(jet.xy[particle, 0] + dx, jet.xy[particle, 1] + dy, world)
        spot = block * _BLOCK + jnp.arange(_BLOCK)
        quanta = share[particle, :, None] + (spot < remainder[particle, :, None])
        return cell, jnp.where((spot < spots) & (number < live_blocks), quanta, 0)

    # The bits are drawn a pass ahead. Fused with their use, they keep a CPU from vectorising it.
    def add_wave(
        wave: jax.Array, carry: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        total, bits = carry
        cell, quanta = jax.vmap(place_block)(wave * _WAVE + jnp.arange(_WAVE), bits)
        total = total.at[cell.ravel()].add(quanta.ravel(), mode="drop", wrap_negative_indices=False)
        return total, wave_bits(wave + 1)

    start = jnp.zeros(size, jnp.int32), wave_bits(0)
    total, _ = jax.lax.fori_loop(0, -(-live_blocks // _WAVE), add_wave, start)
    return total.reshape(world.image_shape) * quantum


def spot_bits(key: jax.Array, block: jax.Array, layers: int) -> jax.Array:
    """(layers, `_BLOCK`) random words for one of an image's blocks.

    Each is a keyed hash of the spot's number. Threefry would take half of a CPU's rendering time,
    where it runs as a loop of small steps.
    """
    size = layers * _BLOCK
    number = block.astype(jnp.uint32) * size + jnp.arange(size, dtype=jnp.uint32).reshape(
        layers, -1
    )
    first, second = jax.random.key_data(key)[:2]
    return _mix(_mix(number + first) ^ second)


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser, in which each bit of the input flips half of the output's."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def spot_offsets(bits: jax.Array, deposits: Deposits) -> tuple[jax.Array, jax.Array]:
    """Turns 32 random bits into one spot's offset (x, y) from its particle."""
    # One uniform picks core or tail, and what is left of it is again uniform: v = u / p in the
    # core and (u − p) / (1 − p) in the tail. The radius is R √(v / (1 − v)).
    u = ((bits >> _ANGLE_BITS).astype(jnp.int32) + 0.5) / 2 ** (32 - _ANGLE_BITS)
    p = deposits.core_weight
    core = u < p
    odds = jnp.where(core, u, u - p) / jnp.where(core, p - u, 1 - u)
    radius = jnp.where(core, deposits.core_radius, deposits.tail_radius) * jnp.sqrt(odds)

    # A half turn and a sign cover the circle. On a half turn, these series are good to 4e-6.
    steps = 2 ** (_ANGLE_BITS - 1)
    a = ((bits & (steps - 1)).astype(jnp.int32) + 0.5) * (jnp.pi / steps) - jnp.pi / 2
    s = a * a
    sin = a * (1 + s * (-1 / 6 + s * (1 / 120 + s * (-1 / 5040 + s / 362880))))
    cos = 1 + s * (-1 / 2 + s * (1 / 24 + s * (-1 / 720 + s * (1 / 40320 - s / 3628800))))
    return radius * jnp.where(bits & steps, cos, -cos), radius * sin


def _flat_cell(x: jax.Array, y: jax.Array, world: World) -> jax.Array:
    """Index into the flattened image for (layer, spot) positions; past its end if off the face."""
    row, column = ((v + world.face / 2) * (world.cells / world.face) for v in (x, y))
    inside = (jnp.minimum(row, column) >= 0) & (jnp.maximum(row, column) < world.cells)
    cell = jnp.where(inside, jnp.floor(row) * world.cells + jnp.floor(column), world.cells**2)
    return cell.astype(jnp.int32) * world.layers + jnp.arange(world.layers)[:, None]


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
