"""A set's graphs, cut into patches, in flat arrays, and batches of them with little padding.

Patches overlap, so a node has a *copy* in each patch that holds it, and an edge has a copy in each
patch that holds both of its ends.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pymetis
from scipy import sparse
from tqdm.auto import tqdm

from jepa_readability.data.source import BatchFunction, Source
from jepa_readability.graph.patches.tu import Features, GraphSet
from jepa_readability.runtime.plan import Plan


def adjacencies(graphs: GraphSet) -> Iterator[sparse.csr_array]:
    """Each graph's adjacency matrix."""
    nodes = len(graphs.graph_of)
    ones = np.ones(len(graphs.edges), np.float32)
    whole = sparse.csr_array((ones, tuple(graphs.edges.T)), (nodes, nodes))
    ends = np.cumsum(graphs.node_counts())
    for start, end in zip([0, *ends], ends, strict=False):
        yield whole[start:end, start:end]


def return_probabilities(adjacency: sparse.csr_array, steps: int) -> np.ndarray:
    """(nodes, steps): the diagonals of (D⁻¹A)ᵏ for k = 1 to `steps`. An isolated node has zeros."""
    step = sparse.diags_array(1 / np.maximum(adjacency.sum(1), 1)) @ adjacency
    power, returns = np.eye(adjacency.shape[0], dtype=np.float32), []
    for _ in range(steps):
        power = step @ power
        returns.append(power.diagonal().copy())
    return np.stack(returns, 1)


def partition(
    adjacency: sparse.csr_array, count: int, drop: float, rng: np.random.Generator
) -> np.ndarray:
    """Each node's patch, by METIS on the graph less a share `drop` of its edges.

    A graph of at most `count` nodes has one patch per node. METIS may leave a patch empty.
    """
    nodes = adjacency.shape[0]
    if nodes <= count:
        return np.arange(nodes)
    upper = sparse.triu(adjacency, format="csr")
    upper.data *= rng.random(upper.nnz) >= drop
    kept = upper + upper.T  # A sum stores no zeros.
    options = pymetis.Options(seed=int(rng.integers(2**31)))
    graph = pymetis.CSRAdjacency(kept.indptr, kept.indices)
    return np.asarray(pymetis.part_graph(count, graph, recursive=True, options=options)[1])


def grow(adjacency: sparse.csr_array, patch_of: np.ndarray, count: int) -> np.ndarray:
    """(nodes, count): whether each node is in each patch, or one hop from it."""
    own = np.eye(count, dtype=np.float32)[patch_of]
    return own + adjacency @ own > 0


class Room(NamedTuple):
    """The lengths to which a batch's arrays are padded."""

    nodes: int
    edges: int
    copies: int
    edge_copies: int


class Store(NamedTuple):
    """Every graph, with several partitions of each. The first drops no edges, for evaluation."""

    nodes: Features
    edges: Features
    ends: Any  # (edges, 2): the sender and the receiver.
    walks: Any  # (nodes, steps)
    members: Any  # (partitions, nodes, bytes): a bit for each patch that holds the node.
    starts: Any  # (graphs, 2): the row of each graph's first node and first edge.
    sizes: Any  # (partitions, graphs, 4): what each graph takes of a `Room`.


class Batch(NamedTuple):
    """Some graphs with their patches. Padding points past the last row, so that sums drop it."""

    nodes: Features
    edges: Features
    senders: jax.Array  # (edges,)
    node_of: jax.Array  # (copies,)
    patch_of: jax.Array  # (copies,): among all the batch's patches, graph after graph.
    edge_of: jax.Array  # (edge copies,)
    receivers: jax.Array  # (edge copies,): the copy of a node at which each ends.
    overlap: jax.Array  # (graphs, patches, patches): the number of nodes that two patches share.
    max_walks: jax.Array  # (graphs, patches, steps)
    mean_walks: jax.Array
    chosen: Any = None  # (graphs, 1 + targets): the context's patch, and then the targets'.

    @property
    def sizes(self) -> jax.Array:
        """(graphs, patches). An empty patch is padding."""
        return jnp.diagonal(self.overlap, axis1=1, axis2=2)


def build_store(
    graphs: GraphSet, *, count: int, drop: float, draws: int, walk_steps: int, attributes: bool
) -> Store:
    """Cuts each graph into `count` patches, once whole and `draws` times with edges dropped."""
    rng, members, sizes, walks = np.random.default_rng(0), [], [], []
    total = len(graphs.classes)
    for adjacency in tqdm(adjacencies(graphs), "partitioning", total, mininterval=1, unit="graph"):
        senders, receivers = adjacency.nonzero()
        cuts = [partition(adjacency, count, share, rng) for share in [0, *[drop] * draws]]
        grown = [grow(adjacency, patch_of, count) for patch_of in cuts]
        members.append(np.packbits(grown, axis=-1))
        sizes.append(
            [(len(m), len(senders), m.sum(), (m[senders] & m[receivers]).sum()) for m in grown]
        )
        walks.append(return_probabilities(adjacency, walk_steps))
    counts = np.stack([graphs.node_counts(), graphs.edge_counts()], 1)
    return Store(
        nodes=_encode(graphs.node_features, attributes),
        edges=_encode(graphs.edge_features, attributes),
        ends=graphs.edges.astype(np.int32),
        walks=np.concatenate(walks).astype(np.float32),
        members=np.concatenate(members, 1),
        starts=(counts.cumsum(0) - counts).astype(np.int32),
        sizes=np.array(sizes, np.int32).swapaxes(0, 1),
    )


def _encode(features: Features, attributes: bool) -> Features:
    """Labels as rows of one embedding table, or one label for all; and standardised attributes."""
    columns = features.labels.T if features.labels.size else np.zeros((1, len(features.labels)))
    codes = np.stack([np.unique(column, return_inverse=True)[1] for column in columns], 1)
    counts = codes.max(0) + 1
    values = features.attributes[:, (np.ptp(features.attributes, 0) > 0) & attributes]
    values = (values - values.mean(0)) / values.std(0)
    return Features((codes + counts.cumsum() - counts).astype(np.int32), values.astype(np.float32))


def _rows(starts: jax.Array, counts: jax.Array, room: int) -> tuple[jax.Array, ...]:
    """Ranges end to end: each slot's row and range, whether it is used, and each range's shift."""
    ends, slots = counts.cumsum(), jnp.arange(room)
    owner = jnp.repeat(jnp.arange(len(counts)), counts, total_repeat_length=room)
    shifts, used = starts - (ends - counts), slots < ends[-1]
    return jnp.where(used, slots + shifts[owner], 0), owner, used, shifts


@functools.partial(jax.jit, static_argnames=("count", "room"))
def gather(store: Store, graphs: Any, partitions: Any, count: int, room: Room) -> Batch:
    """These graphs, each under its own partition into `count` patches. They must fit `room`."""
    starts, counts, patches = store.starts[graphs].T, store.sizes[0, graphs].T, len(graphs) * count
    nodes, graph_of, is_node, shifts = _rows(starts[0], counts[0], room.nodes)
    edges, owner, is_edge, _ = _rows(starts[1], counts[1], room.edges)
    senders, receivers = jnp.where(is_edge, store.ends[edges].T - shifts[owner], 0)

    bits = store.members[partitions[graph_of], nodes]
    member = jnp.unpackbits(bits, axis=1, count=count).astype(bool) & is_node[:, None]
    node_of, own = jnp.nonzero(member, size=room.copies, fill_value=(room.nodes, 0))
    patch_of = jnp.where(node_of < room.nodes, graph_of[node_of] * count + own, patches)
    inside = member[senders] & member[receivers] & is_edge[:, None]
    edge_of, within = jnp.nonzero(inside, size=room.edge_copies, fill_value=(room.edges, 0))
    copy_at = member.cumsum().reshape(member.shape) - 1

    def by_patch(reduce: Any, x: jax.Array) -> jax.Array:
        return reduce(x[node_of], patch_of, patches).reshape(len(graphs), count, -1)

    overlap, walks = by_patch(jax.ops.segment_sum, member.astype(jnp.float32)), store.walks[nodes]
    sizes = jnp.diagonal(overlap, axis1=1, axis2=2)[..., None]
    return Batch(
        nodes=store.nodes.take(nodes),  # type: ignore[arg-type]
        edges=store.edges.take(edges),  # type: ignore[arg-type]
        senders=senders,
        node_of=node_of,
        patch_of=patch_of,
        edge_of=edge_of,
        receivers=jnp.where(edge_of < room.edges, copy_at[receivers[edge_of], within], room.copies),
        overlap=overlap,
        max_walks=jnp.maximum(by_patch(jax.ops.segment_max, walks), 0),
        mean_walks=by_patch(jax.ops.segment_sum, walks) / jnp.maximum(sizes, 1),
    )


def size_buckets(store: Store, batch: int) -> tuple[np.ndarray, Room]:
    """The graphs from the smallest up, and room for one from each of `batch` equal buckets.

    The buckets' largest graphs add up to little more than a mean batch and the largest graph.
    """
    most = store.sizes[1:].max(0)
    order = np.lexsort((most[:, 3], most[:, 2]))
    bounds = np.arange(batch + 1) * len(order)
    spans = zip(bounds[:-1] // batch, -(-bounds[1:] // batch), strict=True)
    room = np.sum([most[order[low:high]].max(0) for low, high in spans], 0)
    return order, Room(*room.tolist())


def draw(key: jax.Array, graphs: int, batch: int) -> jax.Array:
    """A position in each bucket. One that straddles two has its share of both, so all are even."""
    return (jnp.arange(batch) * graphs + jax.random.randint(key, (batch,), 0, graphs)) // batch


def sampler(store: Store, count: int, batch: int) -> jax.tree_util.Partial:
    """A batch function of a key, which takes one graph from each bucket of like size."""
    batch = min(batch, len(store.starts))
    order, room = size_buckets(store, batch)

    def sample(store: Store, order: jax.Array, key: jax.Array) -> Batch:
        first, second = jax.random.split(key)
        partitions = jax.random.randint(second, (batch,), 1, len(store.members))
        graphs = jnp.asarray(order)[draw(first, len(order), batch)]
        return gather(store, graphs, partitions, count, room)

    return jax.tree_util.Partial(sample, store, order.astype(np.int32))


def chunks(store: Store, count: int, most: int) -> Iterator[tuple[np.ndarray, Batch]]:
    """Every graph as it is evaluated, in batches of one shape. A few may come twice."""
    order = np.argsort(store.sizes[0, :, 2], kind="stable")[::-1]
    batches = -(-len(order) // most)
    # Dealt out like cards, so that each batch has its share of the large ones.
    hands = np.pad(order, (0, -len(order) % batches), mode="edge").reshape(-1, batches).T
    room, stored = Room(*store.sizes[0, hands].sum(1).max(0).tolist()), jax.device_put(store)
    for graphs in hands:
        yield graphs, gather(stored, graphs, np.zeros_like(graphs), count, room)


@dataclasses.dataclass(frozen=True, eq=False)
class PatchedGraphs(Source):
    """The graphs, and the options of `build_store`. Training sees all of them, and no class."""

    graphs: GraphSet
    options: Mapping[str, Any]

    @functools.cached_property
    def identity(self) -> Mapping[str, Any]:  # type: ignore[override]
        digest = hashlib.sha256()
        for array in jax.tree.leaves(self.graphs[1:-1]):
            digest.update(repr(array.shape).encode() + array.tobytes())
        return {"graphs": digest.hexdigest()[:16]}

    @functools.cached_property
    def store(self) -> Store:
        return build_store(self.graphs, **self.options)

    def batches(self, size: int, plan: Plan) -> BatchFunction:
        return sampler(self.store, self.options["count"], size)
