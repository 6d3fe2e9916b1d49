"""Links between papers, through a hub for each field and through citations.

Papers still batch independently. Each brings copies of its neighbours, and they bring theirs, as
far as a message can travel in the encoder's layers.
"""

import functools
import re
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import Partial

from jepa_readability.graph.papers.corpus import Corpus, texts_of
from jepa_readability.graph.papers.graphs import Graphs, Neighbours, take
from jepa_readability.runtime.config import coerce
from jepa_readability.runtime.errors import require, require_choice, warn

LINKS = ("field", "cites")
_SEPARATOR = re.compile(r"[;,|\s]+")


def link_kinds(text: str) -> tuple[str, ...]:
    """From the config key `links`."""
    kinds = coerce("links", text, ("",))
    for kind in kinds:
        require_choice("Each of links", kind, LINKS)
    return tuple(kind for kind in LINKS if kind in kinds)


def field_names(corpus: Corpus) -> list[str]:
    names = sorted({paper.field for paper in corpus.papers} - {""})
    require(names, f"links=field needs a `field`, which no paper of {corpus.name} has.")
    return names


def citations(corpus: Corpus) -> np.ndarray:
    """(citing, cited) pairs of papers. Those that are dropped are counted in a warning."""
    rows = {paper.id: i for i, paper in enumerate(corpus.papers)}
    pairs = []
    dropped = Counter[str]()
    for citing, cell in enumerate(corpus.cites):
        # One cell may list its ids as text.
        ids = [
            x
            for item in texts_of(cell, "cites")
            for x in ([item] if item in rows else _SEPARATOR.split(item))
            if x
        ]
        cited = [rows[name] for name in ids if name in rows]
        others = [row for row in cited if row != citing]
        dropped["outside the corpus"] += len(ids) - len(cited)
        dropped["of the paper itself"] += len(cited) - len(others)
        dropped["repeated"] += len(others) - len(set(others))
        pairs += [(citing, row) for row in sorted(set(others))]
    require(
        pairs, f"links=cites needs a column `cites`, with ids of other papers in {corpus.name}."
    )
    if dropped := +dropped:
        warn(f"Citations left out: {', '.join(f'{n:,} {why}' for why, n in dropped.items())}.")
    return np.array(pairs)


class Sample(NamedTuple):
    """Some papers for each owner, (owners, most). The weights scale their sum up to that of all."""

    rows: Any
    weights: Any

    @classmethod
    def of(cls, owners: np.ndarray, papers: np.ndarray, count: int, most: int) -> "Sample":
        order = np.lexsort((np.random.default_rng(0).random(len(owners)), owners))
        owners, papers, sizes = owners[order], papers[order], np.bincount(owners, minlength=count)
        place = np.arange(len(owners)) - (np.cumsum(sizes) - sizes)[owners]
        shape, kept = (count, max(min(most, sizes.max()), 1)), place < most
        rows, weights = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        at = owners[kept], place[kept]
        rows[at], weights[at] = papers[kept], np.maximum(sizes / most, 1)[owners[kept]]
        return cls(rows, weights)


class Links(NamedTuple):
    """A corpus's links. Whatever is absent is None.

    Attributes:
      hubs: (fields, width) features.
      field: each paper's hub, or −1.
      members: of each hub.
      linked: (papers, neighbours): the papers that each cites, and then those that cite it.
      weights: (papers, 2, neighbours) of those, for each of the two directions.
    """

    hubs: Any = None
    field: Any = None
    members: Sample | None = None
    linked: Any = None
    weights: Any = None


def build_links(
    corpus: Corpus,
    hubs: np.ndarray | None,
    cites: np.ndarray | None,
    heard: Collection[int],
    most: int,
) -> Links:
    """Only the papers in `heard` send messages. A node hears from at most `most` of each kind."""
    count, links = len(corpus.papers), Links()
    sends = np.isin(np.arange(count), list(heard))
    if hubs is not None:
        codes = {name: i for i, name in enumerate(field_names(corpus))}
        field = np.array([codes.get(paper.field, -1) for paper in corpus.papers], np.int32)
        senders = np.flatnonzero(sends & (field >= 0))
        links = Links(hubs, field, Sample.of(field[senders], senders, len(hubs), most))
    if cites is not None:
        ends = (pairs[sends[pairs[:, 1]]].T for pairs in (cites, cites[:, ::-1]))
        out, back = (Sample.of(owners, papers, count, most) for owners, papers in ends)
        weights = np.hstack([out.weights, back.weights])
        outward = np.arange(weights.shape[1]) < out.rows.shape[1]
        both = np.stack([weights * outward, weights * ~outward], 1)
        links = links._replace(linked=np.hstack([out.rows, back.rows]), weights=both)
    return links


def neighbourhood(graphs: Graphs, links: Links, batch: int, depth: int, aspects: bool) -> Partial:
    """A function from `graphs` and at most `batch` distinct papers to their `Neighbours`.

    An aspect hears its paper node one layer late, and that node its neighbours one layer later. So
    at `depth` 2 only their first features count. With `aspects`, the linked papers' own aspects are
    to be encoded too.
    """
    rooms, sizes = [], {kind: np.diff(starts) for kind, starts in graphs.starts.items()}
    for _ in range(depth + 1 if links.linked is not None else 0):
        sizes = {kind: size[links.linked].sum(1) for kind, size in sizes.items()}
        rooms.append(
            {kind: max(int(np.sort(size)[-batch:].sum()), 1) for kind, size in sizes.items()}
        )
    return Partial(functools.partial(_gather, rooms, depth - 1, aspects), links)


def _gather(
    rooms: list[dict], layers: int, aspects: bool, links: Links, graphs: Graphs, papers: Any
) -> Neighbours | None:
    """What these papers' own nodes need, to be right after this many `layers`."""
    if layers < 1 and not aspects:
        return None
    near = Neighbours()
    if links.members is not None and layers > 0:
        field = links.field[papers]
        near = near._replace(hub=links.hubs[field], in_field=field[:, None] >= 0)
        if layers > 1:
            rows, weights = (x[field] for x in links.members)
            near = near._replace(members=graphs.features["paper"][rows], member_weights=weights)
    if links.linked is not None:
        rows, theirs = links.linked[papers].ravel(), layers if aspects else layers - 1
        if theirs > 0 or aspects:
            further = _gather(rooms[1:], theirs, False, links, graphs, rows)
            linked = take(graphs, rows, rooms[0])._replace(neighbours=further)
        else:
            linked = Graphs({"paper": graphs.features["paper"][rows]}, {}, {}, None, None)
        near = near._replace(linked=linked, weights=links.weights[papers])
    return near
