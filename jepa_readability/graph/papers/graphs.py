"""Papers as typed graphs in flat arrays, minibatches of them, and scaling their features."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jepa_readability.audit.linalg import spans
from jepa_readability.graph.papers.corpus import ASPECTS, Corpus
from jepa_readability.runtime.errors import require_choice

WALK_STEPS = 16
_HALVED_PAST = 2**28  # Bytes of features.

# Each relation joins a node to children that have no other parent of its type.
RELATIONS = {
    "has_claim": ("paper", "claim"),
    "has_method": ("paper", "method"),
    "has_result": ("paper", "result"),
    "produces": ("method", "result"),
    "grounds": ("result", "claim"),
    "supported_by": ("claim", "evidence"),
    "challenged_by": ("claim", "evidence"),
    "implies": ("claim", "implication"),
}
INPUTS = ("raw", "standardised", "whitened")
_ZCA_EPSILON = 1e-3
_SCALED_AT_ONCE = 8192


class Neighbours(NamedTuple):
    """What a batch's papers are linked to. Whatever can't reach them is None.

    Attributes:
      hub: (papers, width) features of each one's field, which count where `in_field`.
      members: (papers, members, width) features of that field's paper nodes.
      linked: the graphs of each paper's cited and citing papers, paper after paper.
      weights: (papers, 2, linked papers) of those, in the sums over the cited and over the citing.
    """

    hub: Any = None
    in_field: Any = None
    members: Any = None
    member_weights: Any = None
    linked: Any = None
    weights: Any = None


class Graphs(NamedTuple):
    """Some papers' nodes, paper after paper, on the host or on a device.

    Row i of `paper`, `method` and `result` is paper i's. The other types are ragged.

    Attributes:
      features: (nodes, width) by node type.
      starts: by ragged type, the row at which each paper's nodes begin, and then their end.
      parents: by ragged type, a claim's paper, or else the node's claim. Padding has a parent
        past the last one, so that sums drop it.
      challenges: whether each evidence node challenges its claim, rather than supports it.
      walks: (papers, aspects, 16) mean return probabilities of a random walk.
      neighbours: of a batch, if papers are linked.
    """

    features: dict[str, Any]
    starts: dict[str, Any]
    parents: dict[str, Any]
    challenges: Any
    walks: Any
    neighbours: Neighbours | None = None

    @property
    def papers(self) -> int:
        return len(self.walks)

    def relations(self) -> tuple[str, ...]:
        """The relations that have an edge."""
        absent = {"supported_by": self.challenges.all(), "challenged_by": not self.challenges.any()}
        return tuple(
            name
            for name, (_, child) in RELATIONS.items()
            if child in self.features and not absent.get(name)
        )

    def edges(self, relation: str) -> np.ndarray:
        """(parent, child) rows of a relation's edges, of shape (2, edges)."""
        kind = RELATIONS[relation][1]
        children = np.arange(len(self.features[kind]))
        edges = np.stack([self.parents.get(kind, children), children])
        if kind == "evidence":
            return edges[:, self.challenges == (relation == "challenged_by")]
        return edges

    def aspect_means(self) -> np.ndarray:
        """The mean features of each aspect, (papers, aspects, width)."""
        starts = self.starts["claim"]
        sums = np.add.reduceat(self.features["claim"][: starts[-1]], starts[:-1])
        claims = sums / np.diff(starts).astype(np.float32)[:, None]
        return np.stack([claims, self.features["method"], self.features["result"]], axis=1)


def build_graphs(corpus: Corpus, features: Mapping[str, np.ndarray]) -> Graphs:
    """The graphs of a corpus, given features that follow `corpus.texts()`."""
    claims = [claim for paper in corpus.papers for claim in paper.claims]
    counts = {
        "claim": [len(paper.claims) for paper in corpus.papers],
        "evidence": [len(claim.supports) + len(claim.challenges) for claim in claims],
        "implication": [len(claim.implications) for claim in claims],
    }
    ends = {kind: np.cumsum([0, *n], dtype=np.int32) for kind, n in counts.items() if any(n)}
    leaves = [[sum(map(len, claim[1:])) for claim in paper.claims] for paper in corpus.papers]
    sides = [[False] * len(claim.supports) + [True] * len(claim.challenges) for claim in claims]
    walk = functools.cache(return_probabilities)
    return Graphs(
        features=dict(features),
        starts={k: end if k == "claim" else end[ends["claim"]] for k, end in ends.items()},
        parents={k: np.repeat(np.arange(len(counts[k]), dtype=np.int32), counts[k]) for k in ends},
        challenges=np.array([side for claim in sides for side in claim], bool),
        walks=np.stack([walk(tuple(sorted(counts))) for counts in leaves]),
    )


def return_probabilities(leaves: tuple[int, ...]) -> np.ndarray:
    """For each aspect, how likely a walk is to be back at its node after 1 to 16 steps.

    The graph is one paper's without its paper node; `leaves` counts each claim's own nodes.
    """
    claims = np.arange(len(leaves)) + 2  # After the result and the method.
    parents = np.concatenate([np.zeros(1 + len(leaves), int), np.repeat(claims, leaves)])
    adjacency = np.zeros((len(parents) + 1,) * 2)
    adjacency[np.arange(1, len(adjacency)), parents] = 1
    adjacency += adjacency.T
    # D⁻¹A is similar to the symmetric D^−½ A D^−½, and their powers have equal diagonals.
    scale = adjacency.sum(1) ** -0.5
    values, vectors = np.linalg.eigh(scale[:, None] * adjacency * scale)
    returns = vectors**2 @ values[:, None] ** np.arange(1, WALK_STEPS + 1)
    by_aspect = {"claim": returns[claims].mean(0), "method": returns[1], "result": returns[0]}
    return np.stack([by_aspect[aspect] for aspect in ASPECTS]).astype(np.float32)


def _counts(graphs: Graphs, papers: Any) -> dict[str, Any]:
    return {kind: starts[papers + 1] - starts[papers] for kind, starts in graphs.starts.items()}


def take(graphs: Graphs, papers: Any, room: Mapping[str, int] | None = None) -> Graphs:
    """These papers' graphs, with each ragged type padded to its `room`, which they must fit."""
    xp = jnp if isinstance(papers, jax.Array) else np
    counts = _counts(graphs, papers)
    room = room or {kind: int(count.sum()) for kind, count in counts.items()}
    starts = {k: xp.cumulative_sum(n, include_initial=True) for k, n in counts.items()}
    moved = {kind: graphs.starts[kind][papers] - starts[kind][:-1] for kind in starts}

    rows, parents = {}, {}
    for kind in starts:
        slots = xp.arange(room[kind])
        real = slots < starts[kind][-1]
        paper = xp.where(real, xp.searchsorted(starts[kind], slots, side="right") - 1, 0)
        rows[kind] = xp.where(real, slots + moved[kind][paper], 0)
        if kind == "claim":
            parents[kind] = xp.where(real, paper, len(papers))
        else:
            claim = graphs.parents[kind][rows[kind]] - moved["claim"][paper]
            parents[kind] = xp.where(real, claim, room["claim"])
    return Graphs(
        features={kind: x[rows.get(kind, papers)] for kind, x in graphs.features.items()},
        starts=starts,
        parents=parents,
        challenges=graphs.challenges[rows["evidence"]] if "evidence" in rows else graphs.challenges,
        walks=graphs.walks[papers],
    )


def chunks(
    graphs: Graphs, papers: np.ndarray, most: int, near: Callable | None = None
) -> Iterator[tuple[Graphs, int]]:
    """The papers in order, as batches of one shape, each with how many of its papers count."""
    size = min(most, len(papers))
    rows = np.resize(papers, (math.ceil(len(papers) / size), size))
    room = {kind: int(n.sum(1).max()) for kind, n in _counts(graphs, rows).items()}
    for i, row in enumerate(rows):
        yield (
            take(graphs, row, room)._replace(neighbours=near(graphs, row) if near else None),
            min(size, len(papers) - i * size),
        )


def sampler(
    graphs: Graphs, batch: int, pool: np.ndarray | None = None, near: Partial | None = None
) -> Partial:
    """A batch function of a key, whose cost doesn't depend on the number of papers.

    A batch has room for three standard deviations over its mean number of nodes, and for the
    largest paper. The rare one that wouldn't fit is drawn again, so no paper is ever cut short.
    Every device holds a copy of the features, so over 256 MiB of them are kept in bfloat16.

    Args:
      graphs: all the papers that a batch may hold.
      batch: how many are drawn.
      pool: those to draw from; by default all.
      near: from `links.neighbourhood`, if papers are linked.
    """
    if sum(x.nbytes for x in graphs.features.values()) > _HALVED_PAST:
        # As integers, or a CPU would widen the whole table before it gathers from it.
        halved = {
            kind: x.astype(jnp.bfloat16).view(np.uint16) for kind, x in graphs.features.items()
        }
        graphs = graphs._replace(features=halved)
    pool = np.arange(graphs.papers, dtype=np.int32) if pool is None else pool.astype(np.int32)
    batch, room = min(batch, len(pool)), {}
    for kind, n in _counts(graphs, pool).items():
        likely = batch * n.mean() + 3 * math.sqrt(batch) * n.std() + n.max()
        room[kind] = int(min(likely, np.sort(n)[-batch:].sum()))
    return Partial(functools.partial(_sample, batch=batch, room=room), graphs, pool, near)


def _sample(
    graphs: Graphs,
    pool: Any,
    near: Partial | None,
    key: jax.Array,
    *,
    batch: int,
    room: Mapping[str, int],
) -> Graphs:
    graphs, pool, near = jax.tree.map(jnp.asarray, (graphs, pool, near))
    bounds = np.arange(batch + 1) * len(pool) // batch

    def draw(attempt: jax.Array) -> jax.Array:
        # One paper from each arc of a ring that is turned at random: distinct, with no sort.
        turn, pick = jax.random.split(jax.random.fold_in(key, attempt))
        picked = jax.random.randint(pick, (batch,), bounds[:-1], bounds[1:])
        return pool[(picked + jax.random.randint(turn, (), 0, len(pool))) % len(pool)]

    def overflows(state: tuple[jax.Array, jax.Array]) -> jax.Array:
        counts = _counts(graphs, state[1])
        return jnp.stack([counts[kind].sum() > room[kind] for kind in room]).any() | (state[0] == 0)

    start = jnp.int32(0), jnp.zeros(batch, jnp.int32)
    _, papers = jax.lax.while_loop(overflows, lambda s: (s[0] + 1, draw(s[0])), start)
    taken = take(graphs, papers, room)._replace(neighbours=near(graphs, papers) if near else None)
    return jax.tree.map(_widen, taken)


def _widen(x: jax.Array) -> jax.Array:
    return x.view(jnp.bfloat16).astype(jnp.float32) if x.dtype == jnp.uint16 else x


@dataclasses.dataclass(frozen=True)
class Scaling:
    """By node type, a mean and then a vector of scales or a matrix. Other types pass unchanged."""

    maps: dict[str, tuple[np.ndarray, np.ndarray]]

    def __call__(self, graphs: Graphs) -> Graphs:
        features = dict(graphs.features)
        for kind, (mean, scale) in self.maps.items():
            x, features[kind] = features[kind], np.empty_like(features[kind])
            for span in spans(len(x), _SCALED_AT_ONCE):
                block = x[span] - mean
                features[kind][span] = block @ scale if scale.ndim == 2 else block * scale
        return graphs._replace(features=features)


def fit_scaling(graphs: Graphs, papers: np.ndarray, inputs: str) -> Scaling:
    """The scaling that these papers' nodes call for. No other paper has a say."""
    require_choice("inputs", inputs, INPUTS)
    chosen, maps = np.isin(np.arange(graphs.papers), papers), {}
    for kind, x in graphs.features.items():
        ragged = kind in graphs.starts
        rows = np.flatnonzero(np.repeat(chosen, np.diff(graphs.starts[kind]) if ragged else 1))
        if inputs == "raw" or len(rows) < 2:
            continue
        blocks = np.array_split(rows, 1 + len(rows) // _SCALED_AT_ONCE)
        mean = sum(x[block].sum(0, np.float64) for block in blocks) / len(rows)
        centred = (x[block] - mean for block in blocks)
        if inputs == "whitened":
            values, vectors = np.linalg.eigh(sum(c.T @ c for c in centred) / len(rows))
            scale = vectors / np.sqrt(np.maximum(values, 0) + _ZCA_EPSILON) @ vectors.T
        else:
            spread = np.sqrt(sum(np.square(c).sum(0) for c in centred) / len(rows))
            # A constant coordinate keeps its scale, or its rounding noise would become signal.
            scale = 1 / np.where(spread > 1e-6 * np.abs(mean).max(), spread, 1)
        maps[kind] = np.asarray(mean, np.float32), np.asarray(scale, np.float32)
    return Scaling(maps)
