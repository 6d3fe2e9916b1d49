"""The graph network within patches, and the Transformer across them."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jepa_readability.graph.layers import MLP, Linear
from jepa_readability.graph.patches.batches import Batch
from jepa_readability.graph.patches.tu import Features

HEADS = 8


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
