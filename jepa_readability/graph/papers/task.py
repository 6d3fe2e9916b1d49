"""The retrieval task on which every model is scored, and what it gives away with no training."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer

from jepa_readability.audit import retrieval, summaries
from jepa_readability.audit.frames import ranks_in_frames
from jepa_readability.audit.retrieval import Ranks
from jepa_readability.graph.papers.corpus import ASPECTS, Corpus, Paper
from jepa_readability.graph.papers.graphs import Graphs, fit_scaling

_ALL_ASK_UP_TO = 2500  # Papers.
_SAMPLE = 444  # Of each split of a larger corpus, for 4,000 queries in all.
_SCORES_AT_ONCE = 2**22

Scores = dict[str, dict[str, Any]]  # By split.
# From an aspect and some papers to the scores (those papers, all papers) of their queries.
Scorer = Callable[[str, np.ndarray], np.ndarray]
_K1, _B = 1.5, 0.75
_OVERLAP = 5
_TOKEN = re.compile(r"[^\W_]+")


def flat(latents: np.ndarray) -> np.ndarray:
    """From (papers, aspects, width) to the rows that the audit takes."""
    return latents.reshape(-1, latents.shape[-1])


def row_names(papers: int) -> dict[str, Any]:
    """Each flat row's aspect and paper, under the audit's names for them."""
    instance, category = np.indices((papers, len(ASPECTS))).reshape(2, -1)
    return {"category": category, "instance": instance}


def rows_of(papers: np.ndarray) -> np.ndarray:
    return (len(ASPECTS) * papers[:, None] + np.arange(len(ASPECTS))).ravel()


@dataclasses.dataclass(frozen=True)
class RetrievalTask:
    """Some papers of each split ask for each of their aspects, among those of all the papers."""

    papers: int
    asking: Mapping[str, np.ndarray]
    hard: np.ndarray  # For each of `rows`, its nearest rows in the same field, hardest first.

    @classmethod
    def create(cls, corpus: Corpus, graphs: Graphs) -> "RetrievalTask":
        most = None if graphs.papers <= _ALL_ASK_UP_TO else _SAMPLE
        asking = {split: papers[:most] for split, papers in corpus.splits.items()}
        hard = retrieval.hard_pools(
            flat(graphs.aspect_means()),
            rows=rows_of(np.concatenate(list(asking.values()))),
            group=np.unique([p.field for p in corpus.papers], return_inverse=True)[1].repeat(3),
            size=min(retrieval.POOL_SIZES[-1], graphs.papers - 1),
            **row_names(graphs.papers),
        )
        return cls(graphs.papers, asking, hard)

    @property
    def rows(self) -> np.ndarray:
        return rows_of(np.concatenate(list(self.asking.values())))

    @property
    def _sizes(self) -> list[int]:
        return [size for size in retrieval.POOL_SIZES if size < self.papers]

    def score(self, queries: np.ndarray, targets: np.ndarray, *, frames: bool = False) -> Scores:
        """Scores arrays of (papers, aspects, width) by cosine."""
        sides, names = (flat(queries), flat(targets)), {"rows": self.rows, **row_names(self.papers)}
        return self._summarise(
            retrieval.ranks(*sides, **names),
            retrieval.ranks_in_pools(*sides, self.hard, sizes=self._sizes, **names),
            ranks_in_frames(*sides, **names) if frames else {},
        )

    def score_with(self, scorer: Scorer) -> Scores:
        """Scores any other kind of match."""
        by_size: dict[int, list] = {size: [] for size in (0, *self._sizes)}
        for first, aspect in enumerate(ASPECTS):
            own = np.arange(first, len(self.hard), len(ASPECTS))
            for at in np.array_split(own, 1 + len(own) * self.papers // _SCORES_AT_ONCE):
                gold = self.rows[at] // len(ASPECTS)
                scores, hard = scorer(aspect, gold), self.hard[at] // len(ASPECTS)
                for size, parts in by_size.items():
                    pool = hard[:, :size] if size else None
                    parts.append((at, retrieval.ranks_from_scores(scores, gold, pools=pool)))
        ranks = {size: retrieval.in_order(parts) for size, parts in by_size.items()}
        return self._summarise(ranks.pop(0), ranks, {})

    def _summarise(self, ranks: Ranks, hard: dict[int, Ranks], frames: dict[str, Ranks]) -> Scores:
        scores = {}
        for split, papers in self.asking.items():
            at = np.flatnonzero(np.isin(ranks.instance, papers))
            own, by_aspect = ranks.take(at), at.reshape(-1, len(ASPECTS)).T
            scores[split] = summaries.summarise(own) | {
                "aspects": {
                    a: _brief(ranks.take(i)) for a, i in zip(ASPECTS, by_aspect, strict=True)
                },
                "hard_pools": {str(size): _brief(r.take(at)) for size, r in hard.items()},
                "frames": {name: _brief(r.take(at)) for name, r in frames.items()},
                # For paired comparisons between systems.
                "by_paper": summaries.query_bits(own).reshape(len(papers), -1).mean(1).tolist(),
            }
        return scores


def _brief(ranks: Ranks) -> dict[str, float]:
    return {
        "bits": summaries.bits(ranks),
        "bits_max": summaries.bits_max(ranks),
        "median_rank": float(np.median(ranks.rank)),
        "margin": float(ranks.margin.mean()),
    }


def tokens(text: str) -> list[str]:
    """Lower-case runs of letters and digits."""
    return _TOKEN.findall(text.lower())


def grams(words: Sequence[str], size: int) -> list[tuple[str, ...]]:
    return list(zip(*(words[i:] for i in range(size)), strict=False))


def without_overlap(words: Sequence[str], gold: Sequence[str]) -> list[str]:
    """`words`, less every run of five that is also in `gold`."""
    shared = set(grams(gold, _OVERLAP))
    starts = [i for i, gram in enumerate(grams(words, _OVERLAP)) if gram in shared]
    copied = {start + i for start in starts for i in range(_OVERLAP)}
    return [word for i, word in enumerate(words) if i not in copied]


class Index:
    """BM25: Σ over the tokens of idf · tf (k₁ + 1) / (tf + k₁ (1 − b + b · length / mean))."""

    def __init__(self, documents: Sequence[str]) -> None:
        self._counter = CountVectorizer(analyzer=list, dtype=np.float64)
        # A last, dropped document keeps the vocabulary from being empty.
        counts = self._counter.fit_transform(map(tokens, [*documents, "a"]))[:-1]
        terms, lengths = sparse.coo_array(counts), np.asarray(counts.sum(1)).ravel()
        holding = np.bincount(terms.col, minlength=terms.shape[1])
        idf = np.log1p((len(documents) - holding + 0.5) / (holding + 0.5))
        damping = _K1 * (1 - _B + _B * lengths[terms.row] / (lengths.mean() or 1))
        terms.data = idf[terms.col] * terms.data * (_K1 + 1) / (terms.data + damping)
        self._weights = terms.T.tocsr()

    def scores(self, queries: Iterable[Sequence[str]]) -> np.ndarray:
        """(queries, documents), for queries that are lists of tokens."""
        return (self._counter.transform(queries) @ self._weights).toarray()


def bm25_scorers(papers: Sequence[Paper]) -> dict[str, Scorer]:
    """The visible aspects' text as the query; that less what it copies; that with the overview."""
    indexes = {aspect: Index([paper.text(aspect) for paper in papers]) for aspect in ASPECTS}

    def scorer(overlap: bool = True, overview: bool = False) -> Scorer:
        def query(hidden: str, paper: Paper) -> list[str]:
            texts = [paper.text(a) for a in ASPECTS if a != hidden] + [paper.overview] * overview
            gold = [] if overlap else tokens(paper.text(hidden))
            return [word for text in texts for word in without_overlap(tokens(text), gold)]

        return lambda hidden, asking: indexes[hidden].scores(
            query(hidden, papers[i]) for i in asking
        )

    return {
        "bm25": scorer(),
        "bm25_no_overlap": scorer(overlap=False),
        "bm25_with_paper": scorer(overview=True),
    }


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
