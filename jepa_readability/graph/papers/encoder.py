"""The typed graph network, pooling its nodes into patches, and mixing the two visible ones."""

from collections.abc import Iterable
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from jepa_readability.graph.layers import MLP, Linear, affine, init_layers
from jepa_readability.graph.papers.corpus import ASPECTS
from jepa_readability.graph.papers.graphs import RELATIONS, Graphs, Neighbours
from jepa_readability.models.transformer import gelu, layer_norm

POOLINGS = ("mean", "sum", "deepsets", "attention")

Nodes = dict[str, jax.Array]
HEADS = 4
_LINKED = ("from_hub", "to_hub", "from_cited", "from_citing")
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


def with_neighbours(graphs: Graphs, nodes: Nodes, linked: jax.Array | int = 0) -> jax.Array:
    """Rabby and Auer's `rel-hetero` target, of shape (papers, aspects, width).

    It is LayerNorm(mean of the aspect's nodes + mean of their neighbours + `linked`), with no scale
    or bias. The paper node is no neighbour. `linked` is the aspect's mean over the cited and citing
    papers.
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
    return jax.nn.standardize(both + linked, epsilon=1e-5)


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


class LinkLayer(nn.Module):
    """The relations between papers, each with its own MLP of a node plus its summed neighbours."""

    width: int

    def setup(self) -> None:
        self.mlps = self.param("mlps", init_layers, 2 * len(_LINKED), self.width, self.width)

    def __call__(self, relation: str, x: jax.Array) -> jax.Array:
        first, second = (self.mlps[str(2 * _LINKED.index(relation) + i)] for i in range(2))
        return affine(second, gelu(affine(first, x)))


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
    links: tuple[str, ...] = ()

    def setup(self) -> None:
        kinds = {kind for name in self.relations for kind in RELATIONS[name]}
        kinds |= {"field"} & set(self.links)
        # The last layer's paper nodes reach no aspect.
        self.link_layers = [LinkLayer(self.width) for _ in range(self.depth - 1) if self.links]
        self.inputs = {kind: Linear(self.width) for kind in (["all"] if self.shared else kinds)}
        self.layers = [GinLayer(self.relations, self.width) for _ in range(self.depth)]
        self.pool = Pooling(self.pooling)

    def _input(self, kind: str, x: jax.Array) -> jax.Array:
        return gelu(self.inputs["all" if self.shared else kind](x))

    def project(self, graphs: Graphs) -> Nodes:
        """Each node on its own."""
        return {kind: self._input(kind, x) for kind, x in graphs.features.items()}

    def propagate(
        self, graphs: Graphs, nodes: Nodes, kinds: Iterable[str], depth: int | None = None
    ) -> Nodes:
        """Passes messages in the graph that holds only the node types in `kinds`, in any paper."""
        nodes = {kind: nodes[kind] for kind in kinds if kind in nodes}
        for i, layer in enumerate(self.layers[:depth]):
            before = jax.tree.map(gelu, nodes) if i else nodes
            nodes = layer(graphs, before)
            if graphs.neighbours and "paper" in nodes and i < len(self.link_layers):
                nodes["paper"] += self._over_links(graphs.neighbours, before, i)
        return nodes

    def _over_links(self, near: Neighbours, nodes: Nodes, layer: int) -> Any:
        """What each paper node hears, in this layer, from its hub and from linked papers."""
        paper, mlp, heard = nodes["paper"], self.link_layers[layer], []
        if near.hub is not None:
            hub = self._input("field", near.hub)
            if layer:  # There are at most three, so this is the second.
                members = jnp.einsum(
                    "pm,pmw->pw", near.member_weights, self._input("paper", near.members)
                )
                hub = gelu(self.link_layers[0]("to_hub", hub + members))
            heard.append(mlp("from_hub", paper + hub * near.in_field))
        if near.linked is not None:
            others = self.propagate(near.linked, self.project(near.linked), nodes, layer)["paper"]
            others = (gelu(others) if layer else others).reshape(len(paper), -1, self.width)
            cited, citing = jnp.einsum("pdk,pkw->dpw", near.weights, others)
            heard += [mlp("from_cited", paper + cited), mlp("from_citing", paper + citing)]
        return sum(heard)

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
