"""Where each of an image's random spots lands, and what it holds."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jepa_readability.simulator.jets import Jet
from jepa_readability.simulator.profiles import Deposits
from jepa_readability.simulator.world import World

BLOCK = 128  # Spots are keyed by particle and by block, so this fixes the random numbers.
_ANGLE_BITS = 11


class Spots(NamedTuple):
    """`count` per particle and layer. Each holds `share` quanta, and `remainder` hold one more."""

    key: jax.Array
    jet: Jet
    deposits: Deposits
    count: jax.Array | int  # type: ignore[assignment]
    share: jax.Array  # (particles, layers)
    remainder: jax.Array
    world: World

    def bits(self, particle: jax.Array, block: jax.Array) -> jax.Array:
        return spot_bits(self.key, block * self.world.particles_max + particle, self.world.layers)

    def place(self, particle: jax.Array, bits: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The row and column (layer, spot) of a block's spots, not yet rounded down."""
        offsets = spot_offsets(bits, jax.tree.map(lambda x: x[particle, :, None], self.deposits))
        face, cells = self.world.face, self.world.cells
        x, y = (self.jet.xy[particle, axis] + offsets[axis] for axis in (0, 1))
        return (x + face / 2) * (cells / face), (y + face / 2) * (cells / face)

    def hits(self, particle: jax.Array, block: jax.Array, bits: jax.Array) -> tuple:
        """The flat cell and the quanta (layer, spot) of a block's spots."""
        spot = block * BLOCK + jnp.arange(BLOCK)
        quanta = self.share[particle, :, None] + (spot < self.remainder[particle, :, None])
        mask = (spot < self.count) & (particle < self.jet.mask.sum())
        return _flat_cell(*self.place(particle, bits), self.world), jnp.where(mask, quanta, 0)


def spot_bits(key: jax.Array, block: jax.Array, layers: int) -> jax.Array:
    """(layers, `BLOCK`) random words for one of an image's blocks.

    Each is a keyed hash of the spot's number. Threefry would take half of a CPU's rendering time,
    where it runs as a loop of small steps.
    """
    size = layers * BLOCK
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


def _flat_cell(row: jax.Array, column: jax.Array, world: World) -> jax.Array:
    """Index into the flattened image for (layer, spot) positions; past its end if off the face."""
    inside = (jnp.minimum(row, column) >= 0) & (jnp.maximum(row, column) < world.cells)
    cell = jnp.where(inside, jnp.floor(row) * world.cells + jnp.floor(column), world.cells**2)
    return cell.astype(jnp.int32) * world.layers + jnp.arange(world.layers)[:, None]
