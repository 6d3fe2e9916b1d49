"""LeJEPA (Balestriero and LeCun, arXiv:2511.08544): views agree, and embeddings stay Gaussian."""

from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from jepa_readability.data.source import Views
from jepa_readability.objectives.losses import unit
from jepa_readability.objectives.protocol import Objective, Pairs
from jepa_readability.runtime.errors import require_range


def epps_pulley(x: jax.Array) -> jax.Array:
    """B ∫ |mean exp(i t x) − φ(t)|² φ(t) dt over −3 ≤ t ≤ 3, for B numbers and φ = exp(−t²/2)."""
    t = jnp.linspace(0, 3, 17)
    gaussian, angles = jnp.exp(-(t**2) / 2), x[:, None] * t
    error = jnp.square(jnp.cos(angles).mean(0) - gaussian) + jnp.square(jnp.sin(angles).mean(0))
    return 2 * len(x) * jnp.trapezoid(error * gaussian, t)


def sigreg(z: jax.Array, key: jax.Array, directions: int) -> jax.Array:
    """The mean of `epps_pulley` over views and random directions, for z (views, batch, width)."""
    axes = unit(jax.random.normal(key, (directions, z.shape[-1])))
    slices = jnp.einsum("vbw,dw->vdb", z, axes, precision="highest")
    return jax.vmap(jax.vmap(epps_pulley))(slices).mean()


class LeJEPA(Objective):
    """(1 − λ) · invariance + λ · SIGReg, with λ = `sigreg_weight`. No EMA and no stop-gradient.

    Invariance is the mean squared difference between a view's embedding and the views' mean.
    SIGReg is the Epps–Pulley distance from a standard normal, averaged over random projections.

    Attributes:
      encoder: from images to tokens (batch, tokens, width), whose mean the projector reads.
      projector_width: the projector's hidden width.
      dimensions: of an embedding.
      sigreg_weight: λ.
      directions: how many projections are drawn at each step.

    Examples:
      >>> encoder = jr.models.Encoder(width=12, depth=1)
      >>> objective = jr.objectives.LeJEPA(encoder)
      >>> views = jr.objectives.Views(*jnp.ones((2, 4, 32, 32, 1)))
      >>> params, _ = jr.objectives.init_objective(objective, jax.random.key(0), views)
      >>> "encoder" in params, objective.ema
      (True, ())
    """

    encoder: nn.Module
    projector_width: int = 384
    dimensions: int = 16
    sigreg_weight: float = 0.02
    directions: int = 256

    microbatching = "coupled"

    def embed(self, batch: Views) -> jax.Array:
        """Mean tokens (batch, 2 views, width), each from its own event alone."""
        return jnp.stack(jnp.split(self.encoder(jnp.concatenate(batch)).mean(1), 2), axis=1)

    @nn.compact
    def _projector(self, pooled: jax.Array) -> jax.Array:
        for name in ("projector_width", "dimensions", "directions"):
            require_range(f"lejepa.{name}", getattr(self, name), 1, 65536)
        require_range("lejepa.sigreg_weight", self.sigreg_weight, 0, 1)
        x = pooled.swapaxes(0, 1)
        for _ in range(2):
            x = nn.Dense(self.projector_width, use_bias=False, precision="highest")(x)
            x = nn.relu(nn.BatchNorm(use_running_average=False, use_fast_variance=False)(x))
        return nn.Dense(self.dimensions, precision="highest")(x)

    def project(self, batch: Views) -> jax.Array:
        """(2 views, batch, dimensions)."""
        return self._projector(self.embed(batch))

    def _loss(self, z: jax.Array) -> jax.Array:
        invariance = jnp.square(z - z.mean(0)).mean()
        regulariser = sigreg(z, self.make_rng("directions"), self.directions)
        self.log_metric("invariance", invariance)
        self.log_metric("sigreg", regulariser)
        return (1 - self.sigreg_weight) * invariance + self.sigreg_weight * regulariser

    def couple(self, pooled: jax.Array) -> jax.Array:
        return self._loss(self._projector(pooled))

    def __call__(self, batch: Views, target: Self) -> jax.Array:
        return self._loss(self.project(batch))

    def pairs(self, batch: Views, target: Self) -> Pairs:
        return Pairs(*jnp.unstack(self.project(batch)))
