"""Linear probes for what a model knows of the evidence against a claim."""

from typing import Any

import numpy as np

from jepa_readability.audit.probe import ProbeResult, linear_probe
from jepa_readability.graph.papers.graphs import Graphs
from jepa_readability.graph.papers.retrieval_task import flat, row_names

VOID_BELOW = 0.7


def reasoning_probes(graphs: Graphs, patches: np.ndarray, claims: np.ndarray) -> dict[str, Any]:
    """Probes for papers and for claims. Each is None if a side of its split has one class.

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
