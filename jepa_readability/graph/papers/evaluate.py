"""Running a model over papers, and auditing what comes out."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jepa_readability.audit import retrieval, spectra, summaries
from jepa_readability.audit.glance import glance
from jepa_readability.audit.probe import ProbeResult, linear_probe
from jepa_readability.audit.variance import shares
from jepa_readability.audit.verdict import verdict
from jepa_readability.graph.papers.graphs import Graphs, chunks, take
from jepa_readability.graph.papers.inputs import Scaling
from jepa_readability.graph.papers.objective import GraphJEPA, skip_gate
from jepa_readability.graph.papers.retrieval_task import RetrievalTask, flat, row_names, rows_of
from jepa_readability.objectives.protocol import Objective, apply

_CHUNK = 512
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
    ratio, energy = spectra.shared_mean(rows)
    return {
        "aspect_share": spread.category,
        "paper_share": spread.instance,
        "rank": spectra.rank_within(rows, names["category"]),
        "pooled_rank": spectra.rank_within(rows),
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

    @functools.cached_property
    def _apply(self) -> Callable:
        return jax.jit(functools.partial(apply, self.objective), static_argnums=3)

    def _run(self, method: Any, weights: Weights, papers: np.ndarray) -> list[tuple]:
        """For each chunk: its results on the host, and how many papers and claims of it count."""
        weights, parts = jax.device_put(weights), []
        with jax.default_matmul_precision("highest"):
            for batch, count in chunks(self.graphs, papers, _CHUNK):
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
            point["pooled_rank"] = spectra.rank_within(flat(targets))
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
        spread, energy = shares(flat(queries), **row_names(len(queries))), of_queries["dc_energy"]
        for score in scores.values():
            score["verdict"] = verdict(score["bits"], score["pool"], spread, energy)
        return {
            "scores": scores,
            "queries": of_queries,
            "targets": allocation(targets),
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
    paper = _plain(linear_probe(patches.mean(1), lead >= 0))
    return {
        "paper": paper and paper | {"void": paper["accuracy"] < VOID_BELOW},
        "claim_by_paper": _plain(linear_probe(claims, challenged, instance=papers)),
        "claim_by_claim": _plain(linear_probe(claims, challenged)),
    }


def aspect_probe(targets: np.ndarray) -> dict[str, Any]:
    """The stand-in where there is no evidence: a check that a collapsed model passes too."""
    names = row_names(len(targets))
    result = linear_probe(flat(targets), names["category"], instance=names["instance"])
    return {"aspect": _plain(result)}


def _plain(result: ProbeResult | None) -> dict[str, Any] | None:
    return result._asdict() if result else None
