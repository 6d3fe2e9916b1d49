"""VICReg (Bardes, Ponce and LeCun, 2022), as an example of an objective of your own."""

from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from jepa_readability.models import Encoder, Head
from jepa_readability.objectives import Objective
from jepa_readability.simulator import Views


class VICReg(Objective):
    """Its variance and covariance terms couple the batch, so it leaves microbatching off."""

    encoder: Encoder
    invariance: float = 25.0
    variance: float = 25.0
    covariance: float = 1.0

    @nn.compact
    def __call__(self, batch: Views, target: Self) -> jax.Array:
        projector = Head(4 * self.encoder.width)
        first, second = (projector(self.encoder(view).mean(1)) for view in batch)
        loss = self.invariance * jnp.square(first - second).mean()
        for z in (first, second):
            moments = jnp.cov(z, rowvar=False)
            spread = jnp.diag(moments)
            loss += self.variance * jax.nn.relu(1 - jnp.sqrt(spread + 1e-4)).mean() / 2
            loss += self.covariance * jnp.square(moments - jnp.diag(spread)).sum() / len(spread)
        return loss
