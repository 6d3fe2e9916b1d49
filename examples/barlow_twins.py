"""An objective of your own: Barlow Twins (Zbontar et al., 2021), with batch norm and metrics."""

from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from jepa_readability.objectives import Objective
from jepa_readability.simulator import Views


class BarlowTwins(Objective):
    """Brings the correlations between two views' embeddings towards the identity matrix."""

    encoder: nn.Module
    width: int = 128
    redundancy_weight: float = 0.005

    @nn.compact
    def __call__(self, batch: Views, target: Self) -> jax.Array:
        hidden, norm = nn.Dense(self.width), nn.BatchNorm(use_running_average=False)
        out = nn.Dense(self.width)
        first, second = (
            nn.standardize(out(nn.relu(norm(hidden(self.encoder(view).mean(1))))), axis=0)
            for view in batch
        )
        correlations = first.T @ second / len(first)
        diagonal = jnp.diag(correlations)
        invariance = jnp.square(1 - diagonal).sum()
        redundancy = jnp.square(correlations).sum() - jnp.square(diagonal).sum()
        self.log_metric("invariance", invariance)
        self.log_metric("redundancy", redundancy)
        return invariance + self.redundancy_weight * redundancy
