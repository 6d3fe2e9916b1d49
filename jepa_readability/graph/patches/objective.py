"""Graph-JEPA: from one patch of a graph, predict where others lie on the unit hyperbola."""

from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jepa_readability.graph.layers import MLP, Linear
from jepa_readability.graph.patches.batches import Batch
from jepa_readability.graph.patches.networks import PatchEncoder, PatchTransformer, select
from jepa_readability.objectives.losses import on_hyperbola
from jepa_readability.objectives.protocol import Objective, Pairs

# Patches of hundreds of nodes could overflow cosh. So far out, Huber's gradient is only a sign.
_WIDEST_ANGLE = 20.0


class PatchJEPA(Objective):
    """Both sides share the patch encoder. The target's Transformer is the context's EMA.

    Attributes:
      node_labels: the number of distinct ones, and likewise `edge_labels`.
      depth: of the Transformer.
      targets: per graph. A graph with too few patches has fewer, and one of a single node none.
    """

    node_labels: int
    edge_labels: int
    width: int = 512
    depth: int = 4
    targets: int = 3

    ema = ("transformer",)

    def setup(self) -> None:
        self.encoder = PatchEncoder(self.node_labels, self.edge_labels, self.width)
        self.position = Linear(self.width)
        self.transformer = PatchTransformer(self.depth)
        self.predictor = MLP((self.width, self.width, 2), nn.relu)

    @nn.nowrap
    def prepare(self, key: jax.Array, data: Batch) -> Batch:
        """Chooses distinct patches at random, and empty ones only when no others are left."""
        scores = jax.random.uniform(key, data.sizes.shape) + 2 * (data.sizes > 0)
        return data._replace(chosen=jax.lax.top_k(scores, 1 + self.targets)[1])

    def _predict(self, batch: Batch, target: Self, patches: jax.Array) -> tuple[jax.Array, ...]:
        """From the chosen patches to predictions and answers, and which of them are real."""
        positions = nn.relu(self.position(select(batch.max_walks, batch.chosen)))
        alone = jnp.ones((len(patches), 1, 1))
        context = self.transformer(patches[:, :1] + positions[:, :1], alone)
        hidden = batch.chosen[:, 1:]
        overlap = select(select(batch.overlap, hidden).mT, hidden)
        encoded = target.transformer(jax.lax.stop_gradient(patches[:, 1:]), overlap)
        angles = jnp.clip(encoded.mean(-1, keepdims=True), -_WIDEST_ANGLE, _WIDEST_ANGLE)
        predictions = self.predictor(context + positions[:, 1:])
        return predictions, on_hyperbola(angles, 0), select(batch.sizes, hidden) > 0

    def __call__(self, batch: Batch, target: Self) -> jax.Array:
        patches = self.encoder(batch, batch.chosen, training=True)
        predictions, answers, real = self._predict(batch, target, patches)
        errors = optax.huber_loss(predictions, answers).mean(-1)
        return jnp.where(real, errors, 0).sum() / jnp.maximum(real.sum(), 1)

    def read(self, batch: Batch, target: Self) -> tuple[jax.Array, ...]:
        """Each graph's embedding, and then its predictions, their answers and which are real."""
        every = jnp.indices(batch.sizes.shape)[1]
        patches = self.encoder(batch, every, training=False)
        placed = patches + nn.relu(self.position(batch.mean_walks))
        encoded = target.transformer(placed, batch.overlap)
        embeddings = encoded.mean(1, where=batch.sizes[..., None] > 0)
        return embeddings, *self._predict(batch, target, select(patches, batch.chosen))

    def pairs(self, batch: Batch, target: Self) -> Pairs:
        """Each prediction should find its own target among those of the other graphs."""
        _, predictions, answers, real = self.read(batch, target)
        graphs = jnp.indices(real.shape)[0].ravel()
        return Pairs(predictions.reshape(-1, 2), answers.reshape(-1, 2), None, graphs, real.ravel())
