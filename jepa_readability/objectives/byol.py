"""BYOL (Grill et al., 2020): predict an EMA copy's projection of the other view."""

from typing import Self

import jax
import jax.numpy as jnp

from jepa_readability.data.source import Views
from jepa_readability.models import Encoder, Head
from jepa_readability.objectives.losses import unit
from jepa_readability.objectives.protocol import Objective, Pairs
from jepa_readability.runtime.errors import require_range


class BYOL(Objective):
    """2 − 2 cos between prediction and target, averaged over both directions.

    Attributes:
      encoder: what is trained. It and the projector of its mean token have EMA copies.
      projector_width: the projector's hidden width.
      predictor_width: the predictor's hidden width.
      batch_norm: in both heads, as its authors have it. A batch is then never split.

    Examples:
      >>> encoder = jr.models.Encoder(width=12, depth=1)
      >>> objective = jr.objectives.BYOL(encoder)
      >>> views = jr.objectives.Views(*jnp.ones((2, 4, 32, 32, 1)))
      >>> params, _ = jr.objectives.init_objective(objective, jax.random.key(0), views)
      >>> sorted(params), objective.ema
      (['encoder', 'predictor', 'projector'], ('encoder', 'projector'))
    """

    encoder: Encoder
    projector_width: int = 384
    predictor_width: int = 384
    batch_norm: bool = False

    ema = ("encoder", "projector")
    microbatching = "mean"

    def setup(self) -> None:
        require_range("byol.projector_width", self.projector_width, 1, 65536)
        require_range("byol.predictor_width", self.predictor_width, 1, 65536)
        self.projector = Head(self.projector_width, self.batch_norm)
        self.predictor = Head(self.predictor_width, self.batch_norm)

    def project(self, images: jax.Array) -> jax.Array:
        return self.projector(self.encoder(images).mean(1))

    def __call__(self, batch: Views, target: Self) -> jax.Array:
        predictions = self.predictor(self.project(jnp.concatenate(batch)))
        targets = target.project(jnp.concatenate(batch[::-1]))
        return 2 - 2 * (unit(predictions) * unit(targets)).sum(-1).mean()

    def pairs(self, batch: Views, target: Self) -> Pairs:
        return Pairs(self.predictor(self.project(batch.first)), target.project(batch.second))
