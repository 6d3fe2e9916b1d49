"""Ridge regression that keeps faint directions in float32. Trace it at the highest precision.

A float32 Gram matrix rounds away the directions under about 1% of the features' size, unless the
strongest ones are first moved into columns of their own.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp


def strongest_axes(x: jax.Array, most: int) -> jax.Array:
    """Orthonormal columns (width, at most `most`) that span the strongest directions of x."""
    draws = jax.random.normal(jax.random.key(0), (x.shape[1], min(*x.shape, most)))
    return jnp.linalg.qr(x.T @ (x @ draws))[0]


def apart(x: jax.Array, axes: jax.Array) -> jax.Array:
    """x along `axes`, beside what is left. Inner products stay, and so do ridge's predictions."""
    along = x @ axes
    return jnp.hstack([along, x - along @ axes.T])


def solve(gram: jax.Array, right: jax.Array, penalties: Sequence[float]) -> jax.Array:
    """(gram + λ I)⁻¹ right for each λ. One too small for float32 can give NaN."""

    def one(penalty: jax.Array) -> jax.Array:
        factor = jax.scipy.linalg.cho_factor(gram + penalty * jnp.eye(len(gram)), lower=True)
        return jax.scipy.linalg.cho_solve(factor, right)

    return jax.lax.map(one, jnp.array(penalties))
