"""Losses that objectives share, on queries and targets (instances, categories, width)."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

_VICREG_PREDICTION, _VICREG_VARIANCE, _VICREG_COVARIANCE = 0.1, 25.0, 1.0


def unit(x: jax.Array) -> jax.Array:
    """Rows of length 1; a zero row stays zero."""
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-24)


def cosine(queries: jax.Array, targets: jax.Array) -> jax.Array:
    """1 − cos. One point per category brings it to zero."""
    chex.assert_equal_shape([queries, targets])
    return 1 - (unit(queries) * unit(targets)).sum(-1).mean()


def info_nce(queries: jax.Array, targets: jax.Array, temperature: float) -> jax.Array:
    """Symmetric InfoNCE, whose negatives are the other instances' rows of the same category."""
    chex.assert_equal_shape([queries, targets])
    queries, targets = unit(queries) / temperature, unit(targets)
    logits = jnp.einsum("qad,tad->aqt", queries, targets)
    normaliser = (jax.nn.logsumexp(logits, 1).mean() + jax.nn.logsumexp(logits, 2).mean()) / 2
    return normaliser - (queries * targets).sum(-1).mean()


def mixed_info_nce(queries: jax.Array, targets: jax.Array, temperature: float) -> jax.Array:
    """The same with every row as a negative, so that telling categories apart already pays."""
    width = queries.shape[-1]
    return info_nce(queries.reshape(-1, 1, width), targets.reshape(-1, 1, width), temperature)


def vicreg(
    queries: jax.Array, targets: jax.Array, patches: jax.Array, error: Callable = cosine
) -> jax.Array:
    """`error`, with VICReg's terms (Bardes et al., 2022) on the online patches of all aspects."""
    rows = patches.reshape(-1, patches.shape[-1])
    rows = rows - rows.mean(0)
    covariance = rows.T @ rows / (len(rows) - 1)
    variances = jnp.diag(covariance)
    hinge = jax.nn.relu(1 - jnp.sqrt(variances + 1e-4)).mean()
    off_diagonal = jnp.square(covariance - jnp.diag(variances)).sum() / len(variances)
    prediction = _VICREG_PREDICTION * error(queries, targets)
    return prediction + _VICREG_VARIANCE * hinge + _VICREG_COVARIANCE * off_diagonal


def on_hyperbola(patches: jax.Array, anchors: int) -> jax.Array:
    """(cosh, sinh) of the projections on fixed orthonormal anchors, or with 0 of the mean."""
    if anchors:
        basis = np.linalg.qr(np.random.default_rng(0).normal(size=(patches.shape[-1], anchors))).Q
        angles = patches @ basis.astype(np.float32)
    else:
        angles = patches.mean(-1, keepdims=True)
    return jnp.concatenate([jnp.cosh(angles), jnp.sinh(angles)], axis=-1)


def huber(queries: jax.Array, targets: jax.Array) -> jax.Array:
    return optax.huber_loss(queries, targets).mean()
