"""Graph-JEPA: from one patch of a graph, predict where others lie on the unit hyperbola."""

from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jepa_readability.graph.layers import MLP, Linear
from jepa_readability.graph.patches.batches import Batch
from jepa_readability.graph.patches.tu import Features
from jepa_readability.objectives.losses import on_hyperbola
from jepa_readability.objectives.protocol import Objective, Pairs

HEADS = 8
# Patches of hundreds of nodes could overflow cosh. So far out, Huber's gradient is only a sign.
_WIDEST_ANGLE = 20.0


def _take(x: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.take(x, rows, axis=0, mode="clip")


def _mean(x: jax.Array, groups: jax.Array, count: int) -> jax.Array:
    sizes = jax.ops.segment_sum(jnp.ones(len(x)), groups, count)
    return jax.ops.segment_sum(x, groups, count) / jnp.maximum(sizes, 1)[:, None]


class Embedding(nn.Module):
    """The sum of the labels' embeddings, plus a linear map of any attributes."""

    labels: int
    width: int

    @nn.compact
    def __call__(self, features: Features) -> jax.Array:
        table = self.param("table", nn.initializers.normal(1), (self.labels, self.width))
        x = _take(table, jnp.asarray(features.labels)).sum(1)
        if features.attributes.size:
            x += Linear(self.width, name="attributes")(jnp.asarray(features.attributes))
        return x


class Gine(nn.Module):
    """xᵢ + ReLU(BatchNorm(MLP(xᵢ + Σⱼ ReLU(xⱼ + eⱼᵢ)))) over i's neighbours j in one patch.

    From one row per node to one per copy. Each message is computed once, for all its copies.
    """

    @nn.compact
    def __call__(self, batch: Batch, x: jax.Array, edges: jax.Array, training: bool) -> jax.Array:
        messages = _take(nn.relu(_take(x, batch.senders) + edges), batch.edge_of)
        own, real = _take(x, batch.node_of), (batch.node_of < len(x))[:, None]
        heard = own.at[batch.receivers].add(messages, mode="drop")
        hidden = MLP((x.shape[-1],) * 2, nn.relu, name="mlp")(heard)
        return own + nn.relu(
            nn.BatchNorm(not training, momentum=0.9, name="norm")(hidden, mask=real)
        )


class PatchEncoder(nn.Module):
    """Two GINE layers, each with a linear map after it, to the `wanted` (graphs, k) patches."""

    node_labels: int
    edge_labels: int
    width: int

    @nn.compact
    def __call__(self, batch: Batch, wanted: jax.Array, training: bool) -> jax.Array:
        x = Embedding(self.node_labels, self.width, name="nodes")(batch.nodes)
        edges = Embedding(self.edge_labels, self.width, name="edges")(batch.edges)
        first, second = (Linear(self.width, name=f"linear{i}") for i in range(2))

        def by_node(copies: jax.Array) -> jax.Array:
            return _mean(copies, batch.node_of, len(x))

        def by_patch(copies: jax.Array) -> jax.Array:
            return _mean(copies, batch.patch_of, batch.sizes.size)

        # A linear map commutes with a mean, and there are far fewer means than copies.
        copies = Gine(name="gine0")(batch, x, edges, training)
        summaries = nn.relu(Linear(self.width, name="summary")(first(by_patch(copies))))
        x = first(by_node(copies)) + by_node(_take(summaries, batch.patch_of))
        patches = by_patch(Gine(name="gine1")(batch, x, edges, training))
        return second(select(patches.reshape(*batch.sizes.shape, -1), wanted))


def select(x: jax.Array, patches: jax.Array) -> jax.Array:
    """From (graphs, all patches, ...) to each graph's own `patches`."""
    return x[jnp.arange(len(x))[:, None], patches]


class PatchTransformer(nn.Module):
    """Pre-norm blocks on (graphs, patches, width), whose attention weights `scale` multiplies.

    A patch whose own entry of `scale` (graphs, patches, patches) is 0 is padding. There is no
    final LayerNorm, which would erase the coordinate mean that is predicted.
    """

    depth: int

    @nn.compact
    def __call__(self, x: jax.Array, scale: jax.Array) -> jax.Array:
        width, real = x.shape[-1], jnp.diagonal(scale, axis1=1, axis2=2)[:, None, None] > 0
        for i in range(self.depth):
            qkv = Linear(3 * width, name=f"qkv{i}")(
                nn.LayerNorm(1e-5, name=f"attention_norm{i}")(x)
            )
            q, k, v = jnp.split(qkv.reshape(*x.shape[:2], 3 * HEADS, -1), 3, axis=2)
            weights = nn.dot_product_attention_weights(q, k, mask=real) * scale[:, None]
            attended = jnp.einsum("ghqk,gkhd->gqhd", weights, v).reshape(x.shape)
            x += Linear(width, name=f"out{i}")(attended)
            normed = nn.LayerNorm(1e-5, name=f"mlp_norm{i}")(x)
            x += MLP((2 * width, width), nn.relu, name=f"mlp{i}")(normed)
        return x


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
