"""What is worked out ahead for each graph: its patches, and its nodes' random walks."""

from collections.abc import Iterator

import numpy as np
import pymetis
from scipy import sparse

from jepa_readability.graph.patches.tu import GraphSet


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
