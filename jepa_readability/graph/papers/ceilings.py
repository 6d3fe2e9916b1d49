"""What the task gives away without any training."""

from collections.abc import Iterator

import numpy as np

from jepa_readability.graph.papers.bm25 import bm25_scorers
from jepa_readability.graph.papers.corpus import ASPECTS, Corpus
from jepa_readability.graph.papers.graphs import Graphs
from jepa_readability.graph.papers.inputs import fit_scaling
from jepa_readability.graph.papers.retrieval_task import RetrievalTask, Scores


def oracle_queries(means: np.ndarray, paper: np.ndarray | None = None) -> np.ndarray:
    """For each hidden aspect, the mean of the other two `means` and, if given, the paper node."""
    total = np.roll(means, 1, axis=1)
    total += np.roll(means, 2, axis=1)
    if paper is not None:
        total += paper[:, None]
    total /= 2 if paper is None else 3
    return total


def ceilings(corpus: Corpus, graphs: Graphs, task: RetrievalTask) -> Iterator[tuple[str, Scores]]:
    """Each training-free system's scores. Means and whitening come from the training papers."""
    graphs = graphs._replace(features={k: graphs.features[k] for k in ("paper", *ASPECTS)})
    train = corpus.splits["train"]
    for inputs, name in (("raw", "oracle"), ("whitened", "oracle_whitened")):
        scaled = fit_scaling(graphs, train, inputs)(graphs)
        means, paper = scaled.aspect_means(), scaled.features["paper"]
        del scaled
        yield name, task.score(oracle_queries(means), means)
        yield f"{name}_with_paper", task.score(oracle_queries(means, paper), means)
    means = graphs.aspect_means()
    yield "cheat", task.score(means, means)
    means -= means[train].mean(0)
    yield "oracle_centred", task.score(oracle_queries(means), means)
    for name, scorer in bm25_scorers(corpus.papers).items():
        yield name, task.score_with(scorer)
