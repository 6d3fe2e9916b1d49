"""Retrieval by shared words, which needs neither training nor a text model."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer

from jepa_readability.graph.papers.corpus import ASPECTS, Paper
from jepa_readability.graph.papers.retrieval_task import Scorer

_K1, _B = 1.5, 0.75
_OVERLAP = 5
_TOKEN = re.compile(r"[^\W_]+")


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
    """Σ over the query's tokens of idf · tf (k₁ + 1) / (tf + k₁ (1 − b + b · length / mean))."""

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
