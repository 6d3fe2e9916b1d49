"""A corpus of papers as a source."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from jepa_readability.data.source import BatchFunction, ProbeSet, Source
from jepa_readability.data.statistics import Splits
from jepa_readability.graph.papers import text
from jepa_readability.graph.papers.ceilings import ceilings
from jepa_readability.graph.papers.corpus import Corpus
from jepa_readability.graph.papers.evaluate import Inference, Weights, allocation
from jepa_readability.graph.papers.graphs import Graphs, build_graphs, sampler, take
from jepa_readability.graph.papers.inputs import Scaling, fit_scaling
from jepa_readability.graph.papers.retrieval_task import RetrievalTask
from jepa_readability.graph.papers.target_audits import audit_target
from jepa_readability.probes.protocol import Evaluator
from jepa_readability.runtime.plan import Plan


@dataclasses.dataclass(frozen=True, eq=False)
class EmbeddedCorpus:
    """Papers with their nodes' features: `vectors`, or else the text model's, on first use."""

    corpus: Corpus
    vectors: text.Features
    origin: str  # `synthetic`, `precomputed`, or the text model.
    synthetic: dict | None = None  # The config of a synthetic corpus.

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

    @property
    def identity(self) -> Mapping[str, Any]:
        return self.data.identity

    @functools.cached_property
    def scaling(self) -> Scaling:
        return fit_scaling(self.data.graphs, self.data.corpus.splits["train"], self.inputs)

    def batches(self, size: int, plan: Plan) -> BatchFunction:
        return sampler(self.scaling(take(self.data.graphs, self.data.corpus.splits["train"])), size)

    def probe_set(self, size: int, plan: Plan) -> ProbeSet:
        corpus = self.data.corpus
        fields = {"field": np.array([paper.field for paper in corpus.papers])}
        return ProbeSet(self.data.graphs, fields, Splits(*corpus.splits.values()))


class Retrieval(Evaluator):
    """The full audit, with one row for a model before training and one for after."""

    name = "retrieval"

    def rows(self, model: tuple[Inference, Weights, Weights], source: Any) -> list[dict]:
        (inference, *weights), task = model, source.data.task
        rows = [inference.measure(w, task, trained=i > 0) for i, w in enumerate(weights)]
        return rows if all(rows) else []  # type: ignore[return-value]


def _digest(parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]
