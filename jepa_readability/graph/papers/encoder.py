"""The typed graph network, pooling its nodes into patches, and mixing the two visible ones."""

from collections.abc import Iterable
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from jepa_readability.graph.layers import MLP, Linear, affine, init_layers
from jepa_readability.graph.papers.corpus import ASPECTS
from jepa_readability.graph.papers.graphs import RELATIONS, Graphs
from jepa_readability.models.transformer import gelu, layer_norm

POOLINGS = ("mean", "sum", "deepsets", "attention")

Nodes = dict[str, jax.Array]
HEADS = 4
_NEIGHBOURS = {
    "claim": ("evidence", "implication", "result"),
    "method": ("result",),
    "result": ("method", "claim"),
}


def sum_by_parent(x: jax.Array, parents: jax.Array, count: int) -> jax.Array:
    return jax.ops.segment_sum(x, parents, count, indices_are_sorted=True)


def mean_by_paper(graphs: Graphs, kind: str, x: jax.Array) -> jax.Array:
    """The mean of each paper's rows of `x`, for the paper node or an aspect."""
    if kind != "claim":
        return x
    counts = jnp.diff(graphs.starts[kind])[:, None]
    return sum_by_parent(x, graphs.parents[kind], graphs.papers) / counts


def with_neighbours(graphs: Graphs, nodes: Nodes) -> jax.Array:
    """Rabby and Auer's `rel-hetero` target, of shape (papers, aspects, width).

    It is LayerNorm(mean of the aspect's nodes + mean of their neighbours), with no scale or bias.
    The paper node is no neighbour.
    """
    sums = {kind: nodes[kind] for kind in ("method", "result")}
    counts: dict[str, Any] = dict.fromkeys(sums, 1)
    for kind, parents in graphs.parents.items():
        x = nodes[kind]
        x = x if kind == "claim" else sum_by_parent(x, parents, len(nodes["claim"]))
        sums[kind] = sum_by_parent(x, graphs.parents["claim"], graphs.papers)
        counts[kind] = jnp.diff(graphs.starts[kind])[:, None]

    def mean(*kinds: str) -> jax.Array:
        return sum(sums.get(k, 0) for k in kinds) / sum(counts.get(k, 0) for k in kinds)  # type: ignore[return-value]

    both = jnp.stack([mean(aspect) + mean(*_NEIGHBOURS[aspect]) for aspect in ASPECTS], 1)
    return jax.nn.standardize(both, epsilon=1e-5)


class GinLayer(nn.Module):
    """h′ = Σ over relations r of MLP_r(h + Σ neighbours under r), in both directions.

    A type that is missing from `nodes` is missing from the graph, with all its edges.
    """

    relations: tuple[str, ...]
    width: int

    def setup(self) -> None:
        count = 4 * len(self.relations)  # Two directions, of two layers each.
        self.mlps = self.param("mlps", init_layers, count, self.width, self.width)

    def __call__(self, graphs: Graphs, nodes: Nodes) -> Nodes:
        out: dict[str, Any] = dict.fromkeys(nodes, 0)
        layers = (self.mlps[str(i)] for i in range(len(self.mlps)))
        for name in self.relations:
            parent, child = RELATIONS[name]
            down, up = _messages(graphs, nodes, name) if {parent, child} <= set(nodes) else (0, 0)
            for kind, message in ((child, down), (parent, up)):
                first, second = next(layers), next(layers)
                if kind in nodes:
                    out[kind] += affine(second, gelu(affine(first, nodes[kind] + message)))
        return out


def _messages(graphs: Graphs, nodes: Nodes, relation: str) -> tuple[Any, Any]:
    """What each child hears from its parent, and each parent from its children."""
    parent, child = RELATIONS[relation]
    if child not in graphs.parents:
        return nodes[parent], nodes[child]
    rows, joined = graphs.parents[child], 1
    if child == "evidence":
        joined = (graphs.challenges == (relation == "challenged_by"))[:, None]
    down = jnp.take(nodes[parent], rows, axis=0, mode="clip") * joined
    return down, sum_by_parent(nodes[child] * joined, rows, len(nodes[parent]))


class Pooling(nn.Module):
    """From one aspect's nodes to each paper's patch."""

    method: str

    @nn.compact
    def __call__(self, graphs: Graphs, aspect: str, x: jax.Array) -> jax.Array:
        papers, width = graphs.parents.get(aspect), x.shape[-1]

        def total(y: jax.Array) -> jax.Array:
            return y if papers is None else sum_by_parent(y, papers, graphs.papers)

        if self.method == "mean":
            return mean_by_paper(graphs, aspect, x)
        if self.method == "sum":
            return total(x)
        if self.method == "deepsets":
            return MLP((width, width), name="rho")(total(MLP((width, width), name="phi")(x)))
        logits = MLP((width, 1), name="score")(x)
        if papers is None:
            return x
        top = jax.ops.segment_max(jax.lax.stop_gradient(logits), papers, graphs.papers + 1)
        weights = jnp.exp(logits - top[papers])
        return total(weights * x) / total(weights)


class GraphEncoder(nn.Module):
    """Everything that has an EMA copy. It has no normalisation and no residual connection."""

    relations: tuple[str, ...]
    width: int = 128
    depth: int = 2
    pooling: str = "mean"
    shared: bool = False

    def setup(self) -> None:
        kinds = {kind for name in self.relations for kind in RELATIONS[name]}
        self.inputs = {kind: Linear(self.width) for kind in (["all"] if self.shared else kinds)}
        self.layers = [GinLayer(self.relations, self.width) for _ in range(self.depth)]
        self.pool = Pooling(self.pooling)

    def project(self, graphs: Graphs) -> Nodes:
        """Each node on its own."""
        return {
            kind: gelu(self.inputs["all" if self.shared else kind](x))
            for kind, x in graphs.features.items()
        }

    def propagate(self, graphs: Graphs, nodes: Nodes, kinds: Iterable[str]) -> Nodes:
        """Passes messages in the graph that holds only the node types in `kinds`."""
        nodes = {kind: nodes[kind] for kind in kinds}
        for i, layer in enumerate(self.layers):
            nodes = layer(graphs, jax.tree.map(gelu, nodes) if i else nodes)
        return nodes

    def patch(self, graphs: Graphs, nodes: Nodes, aspect: str) -> jax.Array:
        return self.pool(graphs, aspect, nodes[aspect])


def attend_in_pairs(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Exact self-attention over (2 tokens, rows, heads, size).

    A softmax over two is a sigmoid. As thousands of 2 × 2 products it would take half the step.
    """
    chex.assert_axis_dimension(q, 0, 2)
    logits = (q * (k[0] - k[1])).sum(-1, keepdims=True) * q.shape[-1] ** -0.5
    return v[1] + jax.nn.sigmoid(logits) * (v[0] - v[1])


class Mixer(nn.Module):
    """Two post-norm blocks without positions, from (2, rows, width) to the tokens' mean."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        for i in range(2):
            q, k, v = (
                Linear(width, name=f"{name}{i}")(x).reshape(2, -1, HEADS, width // HEADS)
                for name in ("query", "key", "value")
            )
            attended = Linear(width, name=f"out{i}")(attend_in_pairs(q, k, v).reshape(x.shape))
            x = layer_norm(f"attention_norm{i}")(x + attended)
            x = layer_norm(f"mlp_norm{i}")(x + MLP((2 * width, width), name=f"mlp{i}")(x))
        return (x[0] + x[1]) / 2
