import math

import numpy as np
import pytest

from jepa_readability.graph.papers.corpus import ASPECTS, Corpus
from jepa_readability.graph.papers.graphs import build_graphs
from jepa_readability.graph.papers.synthetic import Synthetic
from jepa_readability.graph.papers.task import (
    Index,
    RetrievalTask,
    ceilings,
    oracle_queries,
    tokens,
    without_overlap,
)


def test_bm25_follows_its_formula():
    texts = ["A b, b c", "b_d", "e e e e a É", "?"]
    documents, query = list(map(tokens, texts)), ["b", "a", "b", "é", "unseen"]
    assert documents[1:] == [["b", "d"], [*"eeeeaé"], []]

    def term(word, document):
        df, tf = sum(word in other for other in documents), document.count(word)
        idf = math.log(1 + (4 - df + 0.5) / (df + 0.5))
        return idf * tf * 2.5 / (tf + 1.5 * (0.25 + 0.75 * len(document) / 3))

    expected = [sum(term(word, document) for word in query) for document in documents]
    np.testing.assert_allclose(Index(texts).scores([query, []]), [expected, [0] * 4])


def test_only_runs_of_five_count_as_overlap():
    assert without_overlap([*"xabcdefyabcd"], [*"abcdefg"]) == [*"xyabcd"]


def test_the_oracle_averages_what_is_visible():
    means, paper = np.array([[[1.0], [10.0], [100.0]]]), np.array([[1000.0]])
    np.testing.assert_allclose(oracle_queries(means).ravel(), [55, 50.5, 5.5])
    np.testing.assert_allclose(oracle_queries(means, paper).ravel(), [370, 367, 337])


def test_both_kinds_of_scorer_match_a_direct_count():
    corpus, features = Synthetic(papers=100, width=16).generate()
    graphs = build_graphs(corpus, features)
    exam, means = RetrievalTask.create(corpus, graphs), graphs.aspect_means()
    queries = oracle_queries(means)
    unit = means / np.linalg.norm(means, axis=-1, keepdims=True)
    match = np.einsum("qad,cad->aqc", queries, unit)
    ranks = (match >= np.einsum("aqq->aq", match)[..., None]).sum(-1)
    bits = math.log2(math.factorial(100)) / 100 - np.log2(ranks)

    by_cosine = exam.score(queries, means)
    by_scorer = exam.score_with(lambda aspect, papers: match[ASPECTS.index(aspect), papers])
    for split, papers in corpus.splits.items():
        for found in (by_cosine[split], by_scorer[split]):
            np.testing.assert_allclose(found["by_paper"], bits[:, papers].mean(0), atol=1e-9)
            assert found["aspects"]["method"]["bits"] == pytest.approx(bits[1, papers].mean())
        for size, hard in by_cosine[split]["hard_pools"].items():
            assert by_scorer[split]["hard_pools"][size]["bits"] == pytest.approx(hard["bits"])
    # A field has 12 papers or more, so the ten hardest distractors all come from it.
    assert (exam.hard[:, :10] // 3 % 8 == exam.rows[:, None] // 3 % 8).all()


def test_each_ceiling_sees_only_its_own_kind_of_signal():
    # The features know nothing of the paper, and a method's text is a copy of the result's.
    corpus, features = Synthetic(papers=150, width=16, paper_share=0, challenges=0).generate()
    copied = [
        paper._replace(result=f"r{i} s t u v", method=f"r{i} s t u v")
        for i, paper in enumerate(corpus.papers)
    ]
    corpus = Corpus("copied", tuple(copied))
    graphs = build_graphs(corpus, features)
    found = {
        n: s["train"] for n, s in ceilings(corpus, graphs, RetrievalTask.create(corpus, graphs))
    }
    top = found["cheat"]["bits_max"]
    assert found["cheat"]["bits"] == pytest.approx(top)
    assert all(abs(score["bits"]) < 0.3 for name, score in found.items() if "oracle" in name)
    assert found["bm25"]["aspects"]["method"]["bits"] == pytest.approx(top)
    assert found["bm25_no_overlap"]["aspects"]["method"]["bits"] <= 0


def test_a_large_corpus_asks_with_a_sample_against_the_whole_pool(monkeypatch):
    monkeypatch.setattr("jepa_readability.graph.papers.task._ALL_ASK_UP_TO", 99)
    monkeypatch.setattr("jepa_readability.graph.papers.task._SAMPLE", 15)
    corpus, features = Synthetic(papers=100, width=16).generate()
    graphs = build_graphs(corpus, features)
    scores = RetrievalTask.create(corpus, graphs).score(
        graphs.aspect_means(), graphs.aspect_means()
    )
    assert [(s["queries"], s["pool"]) for s in scores.values()] == [(45, 100), (30, 100), (45, 100)]
