"""The reference that is told the planted value: it shows how much of it the encoder could keep."""

from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from jepa_readability.data.source import Labelled
from jepa_readability.models import Encoder
from jepa_readability.objectives.protocol import Objective


class Supervised(Objective):
    """The squared error of a linear layer on the mean token."""

    encoder: Encoder

    microbatching = "mean"

    @nn.compact
    def __call__(self, batch: Labelled, target: Self) -> jax.Array:
        guess = nn.Dense(1, name="head")(self.encoder(batch.first).mean(1))[:, 0]
        return jnp.square(guess - batch.values).mean()
