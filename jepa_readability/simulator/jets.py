"""The particles of one event."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jepa_readability.simulator.world import World

_TRIES = 8


class Jet(NamedTuple):
    """Particles in `particles_max` slots. The filled ones come first; the rest hold zeros."""

    mask: jax.Array  # (slots,)
    xy: jax.Array  # (slots, 2)
    energy: jax.Array  # (slots,)


def sample_jet(key: jax.Array, world: World) -> Jet:
    """Draws one jet: a power-law total energy, shared out among particles around an axis."""
    slots = world.particles_max
    uniform_key, normal_key = jax.random.split(key)
    # Two draws in all, since each one takes long to compile.
    u = jax.random.uniform(uniform_key, (_TRIES + 2, max(slots, 4)), minval=1e-10)
    normal = jax.random.normal(normal_key, (_TRIES + 2, slots))

    count = world.particles_min + jnp.floor(u[0, 0] * (slots + 1 - world.particles_min))
    mask = jnp.arange(slots) < count
    axis = world.axis_range * (2 * u[0, 1:3] - 1)
    xy = axis + world.spread * normal[:2].T
    # Normalised gammas are Dirichlet.
    shares = jax.nn.softmax(log_gamma(world.concentration, u[1:, :slots], normal[2:]), where=mask)
    return Jet(mask, xy * mask[:, None], _total_energy(u[0, 3], world) * shares)


def log_gamma(shape: float, u: jax.Array, normal: jax.Array) -> jax.Array:
    """Logarithms of gamma variates, from (tries + 1, n) uniforms and (tries, n) normals.

    This is Marsaglia and Tsang's sampler with all its tries made at once. It draws at shape + 1,
    where a try succeeds over 95% of the time, and scales back. `jax.random.gamma` loops instead,
    which costs seconds to compile and a wait for the host on a GPU.
    """
    d = shape + 2 / 3
    log_v = 3 * jnp.log(jnp.maximum(1 + normal / (9 * d) ** 0.5, 1e-10))
    accepted = jnp.log(u[1:]) < normal**2 / 2 + d * (log_v - jnp.expm1(log_v))
    first = jnp.take_along_axis(log_v, accepted.argmax(0)[None], axis=0)[0]
    return jnp.log(d) + first + jnp.log(u[0]) / shape


def _total_energy(u: jax.Array, world: World) -> jax.Array:
    """Inverts the distribution function of a density ∝ E^−index."""
    ratio, power = world.energy_max / world.energy_min, 1 - world.energy_index
    if power == 0:
        return world.energy_min * ratio**u
    return world.energy_min * (1 - u + u * ratio**power) ** (1 / power)
