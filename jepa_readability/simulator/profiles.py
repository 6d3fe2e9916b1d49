"""From a particle's energy and shape factors to where its energy goes.

The formulas are those of Grindhammer and Peters (hep-ex/0001020).
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.scipy.special import gammainc

from jepa_readability.simulator.world import Material, World

# The fits are for energies far above the critical one. Nearer to it their widths diverge and α
# falls to 1, where there is no profile, so soft particles are held at these bounds.
_MIN_LOG_ENERGY = 2.0
_MIN_ALPHA = 1.01
_MAX_EXPONENT = 30.0


class Shape(NamedTuple):
    """Each particle's longitudinal profile."""

    z: jax.Array  # (slots, 2): the energy-independent factors
    alpha: jax.Array  # (slots,)
    t_max: jax.Array  # (slots,): depth of the maximum
    alpha_mean: jax.Array  # (slots,): α at z = 0


class Deposits(NamedTuple):
    """Energy and radial profile of each particle in each layer; all are (slots, layers)."""

    energy: jax.Array
    core_radius: jax.Array
    tail_radius: jax.Array
    core_weight: jax.Array


def _fit_energy(energy: jax.Array, material: Material) -> jax.Array:
    return jnp.maximum(energy, material.critical_energy * jnp.exp(_MIN_LOG_ENERGY))


def shape_from_factors(z: jax.Array, energy: jax.Array, material: Material) -> Shape:
    """Turns standard normal factors (slots, 2) into correlated log-normal T and α."""
    chex.assert_shape(z, (*energy.shape, 2))
    m = material
    log_y = jnp.log(_fit_energy(energy, m) / m.critical_energy)
    t_mean = log_y + m.t_offset
    t_sigma = 1 / (m.t_sigma[0] * log_y + m.t_sigma[1])
    alpha_mean = m.alpha_mean[0] + (m.alpha_mean[1] + m.alpha_mean[2] / m.atomic_number) * log_y
    alpha_sigma = 1 / (m.alpha_sigma[0] * log_y + m.alpha_sigma[1])
    rho = m.correlation[0] + m.correlation[1] * log_y

    common = jnp.sqrt((1 + rho) / 2) * z[..., 0]
    opposed = jnp.sqrt((1 - rho) / 2) * z[..., 1]
    t_max = t_mean * jnp.exp(t_sigma * (common + opposed))
    alpha = alpha_mean * jnp.exp(alpha_sigma * (common - opposed))
    return Shape(z, jnp.maximum(alpha, _MIN_ALPHA), t_max, alpha_mean)


def sample_shape(key: jax.Array, energy: jax.Array, world: World) -> Shape:
    """Draws every particle's shape."""
    return shape_from_factors(jax.random.normal(key, (*energy.shape, 2)), energy, world.material)


def constant_shape(energy: jax.Array, world: World) -> Shape:
    """One profile for every particle."""
    alpha = jnp.full_like(energy, world.constant_alpha)
    t_max = jnp.full_like(energy, world.constant_t_max)
    return Shape(jnp.zeros((*energy.shape, 2)), alpha, t_max, alpha)


def deposits(energy: jax.Array, shape: Shape, world: World) -> Deposits:
    """Integrates the gamma profile over each layer, and finds the radii at its mid-depth."""
    chex.assert_equal_shape([energy, shape.alpha, shape.t_max])
    m, number = world.material, world.material.atomic_number
    alpha, alpha_mean = shape.alpha[:, None], shape.alpha_mean[:, None]
    beta = (alpha - 1) / shape.t_max[:, None]
    thickness = world.depth / world.layers
    back = thickness * jnp.arange(1, world.layers + 1)
    fraction = jnp.maximum(jnp.diff(gammainc(alpha, beta * back), prepend=0.0), 0)

    log_e = jnp.log(_fit_energy(energy, m))[:, None]
    tau = (back - thickness / 2) * (beta / alpha) * alpha_mean / (alpha_mean - 1)
    c, t, w = m.core_radius, m.tail_radius, m.core_weight
    core = c[0] + c[1] * log_e + (c[2] + c[3] * number) * tau
    growth = jnp.minimum((t[4] + t[5] * log_e) * (tau - t[2]), _MAX_EXPONENT)
    tail = (t[0] + t[1] * number) * (jnp.exp(t[3] * (tau - t[2])) + jnp.exp(growth))
    q = (w[2] + w[3] * number - tau) / (w[4] + w[5] * log_e)
    weight = jnp.clip((w[0] + w[1] * number) * jnp.exp(q - jnp.exp(q)), 0, 1)
    return Deposits(energy[:, None] * fraction, core, tail, weight)
