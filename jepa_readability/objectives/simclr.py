"""SimCLR (Chen et al., 2020): tell an event's other view from every other image in the batch."""

from typing import Self

import jax
import jax.numpy as jnp
import optax

from jepa_readability.data.source import Views
from jepa_readability.models import Encoder, Head
from jepa_readability.objectives.losses import unit
from jepa_readability.objectives.protocol import Objective, Pairs
from jepa_readability.runtime.errors import require_range


class SimCLR(Objective):
    """NT-Xent over the projected mean tokens of both views.

    loss = mean over i of −log(exp(cos(zᵢ, zⱼ) / τ) / Σ_{k≠i} exp(cos(zᵢ, zₖ) / τ)), where z
    is an embedding, j is the other view of i, and k runs over both views of the batch.

    Attributes:
      encoder: what is trained.
      projector_width: the projector's hidden width.
      temperature: τ.
      batch_norm: in the projector, as its authors have it.

    Examples:
      >>> encoder = jr.models.Encoder(width=12, depth=1)
      >>> objective = jr.objectives.SimCLR(encoder, temperature=0.1)
      >>> views = jr.objectives.Views(*jnp.ones((2, 4, 32, 32, 1)))
      >>> params, _ = jr.objectives.init_objective(objective, jax.random.key(0), views)
      >>> sorted(params), objective.ema
      (['encoder', 'projector'], ())
    """

    encoder: Encoder
    projector_width: int = 384
    temperature: float = 0.2
    batch_norm: bool = False

    microbatching = "coupled"

    def setup(self) -> None:
        require_range("simclr.projector_width", self.projector_width, 1, 65536)
        require_range("simclr.temperature", self.temperature, 1e-3, 100)
        self.projector = Head(self.projector_width, self.batch_norm)

    def embed(self, batch: Views) -> jax.Array:
        """(events, 2 views, width), each from its own event alone.

        They are unit embeddings, but mean tokens if the projector needs the whole batch.
        """
        pooled = self.encoder(jnp.concatenate(batch)).mean(1)
        x = pooled if self.batch_norm else unit(self.projector(pooled))
        return jnp.stack(jnp.split(x, 2), axis=1)

    def _projected(self, embeddings: jax.Array) -> jax.Array:
        return unit(self.projector(embeddings)) if self.batch_norm else embeddings

    def couple(self, embeddings: jax.Array) -> jax.Array:
        rows = self._projected(embeddings).reshape(-1, embeddings.shape[-1])
        index = jnp.arange(len(rows))
        logits = jnp.matmul(rows, rows.T, precision="highest") / self.temperature
        logits = jnp.where(index[:, None] == index, -1e9, logits)
        return optax.softmax_cross_entropy_with_integer_labels(logits, index ^ 1).mean()

    def __call__(self, batch: Views, target: Self) -> jax.Array:
        return self.couple(self.embed(batch))

    def pairs(self, batch: Views, target: Self) -> Pairs:
        return Pairs(*jnp.unstack(self._projected(self.embed(batch)), axis=1))
