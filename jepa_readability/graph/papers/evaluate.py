"""A corpus as a source, running a model over it, and auditing what comes out."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial
from tqdm.auto import tqdm

from jepa_readability.audit import retrieval, summaries
from jepa_readability.audit.geometry import rank_within, shared_mean, shares
from jepa_readability.audit.glance import glance
from jepa_readability.audit.probe import labelled_examples, linear_probe
from jepa_readability.audit.verdict import verdict
from jepa_readability.data.source import BatchFunction, Source
from jepa_readability.graph.papers import text
from jepa_readability.graph.papers.corpus import Corpus
from jepa_readability.graph.papers.graphs import (
    Graphs,
    Scaling,
    build_graphs,
    chunks,
    fit_scaling,
    sampler,
    take,
)
from jepa_readability.graph.papers.links import Links, build_links, neighbourhood
from jepa_readability.graph.papers.objective import GraphJEPA, GraphJEPAConfig, skip_gate
from jepa_readability.graph.papers.target_audits import audit_target
from jepa_readability.graph.papers.task import RetrievalTask, ceilings, flat, row_names, rows_of
from jepa_readability.objectives.protocol import Objective, apply
from jepa_readability.probes.protocol import Evaluator
from jepa_readability.runtime.plan import Plan

_CHUNK, _LINKED_CHUNK = 512, 128
_CURVE_PAPERS = 2000
_PROBED_PAPERS = 4000
VOID_BELOW = 0.7


class Weights(NamedTuple):
    params: dict
    ema: dict

    @classmethod
    def of(cls, checkpoint: dict) -> "Weights":
        return cls(checkpoint["params"], checkpoint["opt_state"]["ema"].get("params", {}))


def allocation(latents: np.ndarray) -> dict[str, Any]:
    """What (papers, aspects, width) spend their variance on, and in how many directions."""
    rows, names = flat(latents), row_names(len(latents))
    spread = shares(rows, **names)
    ratio, energy = shared_mean(rows)
    return {
        "aspect_share": spread.category,
        "paper_share": spread.instance,
        "rank": rank_within(rows, names["category"]),
        "pooled_rank": rank_within(rows),
        "dc_ratio": ratio,
        "dc_energy": energy,
    }


def _probed(_: GraphJEPA, batch: Graphs, target: GraphJEPA) -> tuple:
    return target.whole_patches(batch), target.claims_without_evidence(batch)


@dataclasses.dataclass(frozen=True, eq=False)
class Inference:
    """Measures one objective on one corpus, in float32 and a chunk of papers at a time."""

    objective: Objective
    graphs: Graphs
    splits: Mapping[str, np.ndarray]
    scaling: Scaling
    near: Callable[[int], Partial] | None = (
        None  # From a number of papers to their `neighbourhood`.
    )

    @functools.cached_property
    def _apply(self) -> Callable:
        return jax.jit(functools.partial(apply, self.objective), static_argnums=3)

    def _run(self, method: Any, weights: Weights, papers: np.ndarray) -> list[tuple]:
        """For each chunk: its results on the host, and how many papers and claims of it count."""
        weights, parts = jax.device_put(weights), []
        size = _LINKED_CHUNK if self.near else _CHUNK
        near = self.near(size) if self.near else None
        with jax.default_matmul_precision("highest"):
            for batch, count in chunks(self.graphs, papers, size, near):
                outputs = jax.device_get(self._apply(*weights, self.scaling(batch), method))
                parts.append((outputs, count, batch.starts["claim"][count]))
        return parts

    def latents(self, weights: Weights, papers: np.ndarray) -> tuple[np.ndarray, ...]:
        parts = self._run("pairs", weights, papers)
        return tuple(np.concatenate([both[i][:n] for both, n, _ in parts]) for i in range(2))

    def _answers(self, targets: np.ndarray, train: np.ndarray) -> np.ndarray:
        """The targets as the loss saw them, with the training papers in place of a batch."""
        if isinstance(self.objective, GraphJEPA) and self.objective.config.center:
            return targets - targets[train].mean(0, np.float64).astype(np.float32)
        return targets

    def curve_point(self, weights: Weights) -> dict[str, Any]:
        """A few figures from a pool of at most 2,000 papers, so at a cost that is bounded."""
        share = min(1, _CURVE_PAPERS / self.graphs.papers)
        some = {split: papers[: int(share * len(papers))] for split, papers in self.splits.items()}
        papers = np.sort(np.concatenate(list(some.values())))
        at = {split: np.searchsorted(papers, chosen) for split, chosen in some.items()}
        queries, targets = self.latents(weights, papers)
        answers, names = self._answers(targets, at["train"]), row_names(len(papers))
        point = glance(queries, answers)
        if point["bits"] is not None:
            point["target_share"] = shares(flat(targets), **names).category
            point["pooled_rank"] = rank_within(flat(targets))
            for split in ("train", "held_out"):
                rows = rows_of(at[split])
                ranks = retrieval.ranks(flat(queries), flat(answers), rows=rows, **names)
                point[f"bits_{split}"] = summaries.bits(ranks)
        return point | {"gate": skip_gate(weights.params)}

    def measure(
        self, weights: Weights, task: RetrievalTask, *, trained: bool
    ) -> dict[str, Any] | None:
        """The full audit, or None after divergence. Frames and probes are for `trained` ones."""
        queries, targets = self.latents(weights, np.arange(self.graphs.papers))
        if not (np.isfinite(queries).all() and np.isfinite(targets).all()):
            return None
        scores = task.score(queries, self._answers(targets, self.splits["train"]), frames=trained)
        of_queries = allocation(queries)
        of_targets = allocation(targets)
        spread = shares(flat(queries), **row_names(len(queries)))
        energies = of_queries["dc_energy"], of_targets["dc_energy"]
        for score in scores.values():
            score["verdict"] = verdict(score["bits"], score["pool"], spread, *energies)
        return {
            "scores": scores,
            "queries": of_queries,
            "targets": of_targets,
            "gate": skip_gate(weights.params),
            "probes": self._probes(weights, targets) if trained else {},
        }

    def _probes(self, weights: Weights, targets: np.ndarray) -> dict[str, Any]:
        if not isinstance(self.objective, GraphJEPA):
            return {}
        papers = np.concatenate(list(self.splits.values()))[:_PROBED_PAPERS]
        if not self.graphs.challenges.any():
            return aspect_probe(targets[papers])
        parts = self._run(_probed, weights, papers)
        patches = np.concatenate([outputs[0][:count] for outputs, count, _ in parts])
        claims = np.concatenate([outputs[1][:count] for outputs, _, count in parts])
        structure = take(self.graphs._replace(features={}), papers)
        return reasoning_probes(structure, patches, claims)


def reasoning_probes(graphs: Graphs, patches: np.ndarray, claims: np.ndarray) -> dict[str, Any]:
    """What a model knows of the evidence against a claim. A probe is None if a split has one class.

    Args:
      graphs: some papers that have evidence among them.
      patches: their (papers, aspects, width), encoded on the whole graph.
      claims: their claims' (claims, width), encoded without the evidence.
    """
    papers, of_claim = graphs.parents["claim"], graphs.parents["evidence"]
    lead = np.bincount(papers[of_claim], np.where(graphs.challenges, 1, -1), graphs.papers)
    challenged = np.bincount(of_claim, graphs.challenges, len(papers)) > 0
    paper = _probe(patches.mean(1), lead >= 0)
    return {
        "paper": paper and paper | {"void": paper["accuracy"] < VOID_BELOW},
        "claim_by_paper": _probe(claims, challenged, instance=papers),
        "claim_by_claim": _probe(claims, challenged),
    }


def aspect_probe(targets: np.ndarray) -> dict[str, Any]:
    """The stand-in where there is no evidence: a check that a collapsed model passes too."""
    names = row_names(len(targets))
    # A collapsed model's targets are copies of one point for each aspect.
    rows = flat(targets)
    return {"aspect": _probe(rows, names["category"], instance=names["instance"], copies=True)}


def _probe(features: np.ndarray, label: np.ndarray, **split: Any) -> dict[str, Any] | None:
    result = linear_probe(labelled_examples(features, label, **split))
    return result._asdict() if result else None


@dataclasses.dataclass(frozen=True, eq=False)
class EmbeddedCorpus:
    """Papers with their nodes' features: `vectors`, or else the text model's, on first use."""

    corpus: Corpus
    vectors: text.Features
    origin: str  # `synthetic`, `precomputed`, or the text model.
    synthetic: dict | None = None  # The config of a synthetic corpus.
    hubs: np.ndarray | None = None  # The features of `field_names`, if papers link through them.
    cites: np.ndarray | None = None  # The `citations`, if papers link through them.

    @functools.cached_property
    def identity(self) -> dict[str, str]:
        arrays = [x.data for x in self.vectors.values()]
        return {
            "papers": _digest(repr(paper).encode() for paper in self.corpus.papers),
            "features": _digest(arrays) if arrays else text.model_identity(self.origin),
        }

    @functools.cached_property
    def graphs(self) -> Graphs:
        vectors = self.vectors or text.embed_texts(self.corpus.texts(), self.origin)
        return build_graphs(self.corpus, vectors)

    @functools.cached_property
    def task(self) -> RetrievalTask:
        return RetrievalTask.create(self.corpus, self.graphs)

    def references(self) -> dict[str, Any]:
        """Everything that no model has a part in."""
        corpus, graphs = self.corpus, self.graphs
        return {
            "corpus": {
                "name": corpus.name,
                "papers": len(corpus.papers),
                "left_out": corpus.left_out,
                "lacking": corpus.lacking,
                "splits": {split: len(papers) for split, papers in corpus.splits.items()},
                "nodes": {kind: len(x) for kind, x in graphs.features.items()},
                "fields": len({paper.field for paper in corpus.papers} - {""}),
                "features": self.origin,
                "synthetic": self.synthetic,
            },
            "inputs": allocation(graphs.aspect_means()),
            "controls": dict(tqdm(ceilings(corpus, graphs, self.task), "ceilings", unit="system")),
            "target": audit_target(corpus, graphs),
        }


@dataclasses.dataclass(frozen=True, eq=False)
class Papers(Source):
    """The corpus, with its features scaled as `inputs` says."""

    data: EmbeddedCorpus
    inputs: str
    links: tuple[str, ...] = ()
    neighbours: int = 0  # The most that a node hears from, of each kind.
    model: GraphJEPAConfig = GraphJEPAConfig()  # noqa: RUF009

    @property
    def identity(self) -> Mapping[str, Any]:
        return self.data.identity

    @functools.cached_property
    def scaling(self) -> Scaling:
        return fit_scaling(self.data.graphs, self.data.corpus.splits["train"], self.inputs)

    @functools.cached_property
    def links_digest(self) -> str:
        """Of the citations. The hubs follow from the papers and the features."""
        return _digest([] if self.data.cites is None else [self.data.cites.tobytes()])

    @functools.cached_property
    def _scaled(self) -> Graphs:
        return self.scaling(self.data.graphs)

    @functools.cached_property
    def _links(self) -> Links:
        """Outside the published protocol, only training papers are anyone's neighbours."""
        data, hubs = self.data, self.data.hubs
        if hubs is not None:  # A field's name is scaled as a paper's title is.
            only = Scaling({k: x for k, x in self.scaling.maps.items() if k == "paper"})
            hubs = only(data.graphs._replace(features={"paper": hubs})).features["paper"]
        published = self.model.leaks == "both"
        heard = range(data.graphs.papers) if published else data.corpus.splits["train"]
        return build_links(data.corpus, hubs, data.cites, heard, self.neighbours)

    def _near(self, batch: int) -> Partial:
        aspects = self.model.target == "rel_hetero" and "cites" in self.links
        return neighbourhood(self._scaled, self._links, batch, self.model.depth, aspects)

    def batches(self, size: int, plan: Plan) -> BatchFunction:
        train = self.data.corpus.splits["train"]
        if self.links:
            return sampler(self._scaled, size, train, self._near(size))
        return sampler(self.scaling(take(self.data.graphs, train)), size)

    def inference(self, objective: Objective) -> Inference:
        splits = self.data.corpus.splits
        if self.links:
            return Inference(objective, self._scaled, splits, Scaling({}), self._near)
        return Inference(objective, self.data.graphs, splits, self.scaling)


class Retrieval(Evaluator):
    """The full audit, with one row for a model before training and one for after."""

    name = "retrieval"

    def rows(self, model: tuple[Inference, list[dict]], source: Any) -> list[dict]:
        inference, task, weights = model[0], source.data.task, map(Weights.of, model[1])
        rows = [inference.measure(w, task, trained=i > 0) for i, w in enumerate(weights)]
        return [] if None in rows else list(filter(None, rows))


def _digest(parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]
