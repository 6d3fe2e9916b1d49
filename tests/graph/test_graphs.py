import dataclasses

import jax
import numpy as np
import pytest

from jepa_readability.graph.papers.evaluate import allocation
from jepa_readability.graph.papers.graphs import (
    build_graphs,
    chunks,
    fit_scaling,
    return_probabilities,
    sampler,
    take,
)
from jepa_readability.graph.papers.synthetic import Synthetic


def numbered(corpus):
    """Graphs whose one feature is the node's row in the whole corpus."""
    rows = {kind: np.arange(len(texts))[:, None] for kind, texts in corpus.texts().items()}
    return build_graphs(corpus, rows)


def edges(graphs, kind):
    """A ragged type's (parent, child) pairs, by their features, and without padding."""
    parents = graphs.features["paper" if kind == "claim" else "claim"][:, 0]
    real = graphs.parents[kind] < len(parents)
    pairs = parents[graphs.parents[kind][real]], graphs.features[kind][real, 0]
    return set(zip(*(side.tolist() for side in pairs), strict=True))


@pytest.fixture(scope="module")
def corpus():
    return Synthetic(papers=50, width=8, supports=0.6, implications=0.3).generate()[0]


def test_taking_papers_equals_building_them_alone(corpus):
    papers = np.array([7, 3, 49, 0])
    taken = take(numbered(corpus), papers)
    subset = dataclasses.replace(corpus, papers=tuple(corpus.papers[i] for i in papers))
    alone = numbered(subset)
    jax.tree.map(np.testing.assert_array_equal, tuple(taken)[1:], tuple(alone)[1:])
    for kind, texts in corpus.texts().items():
        assert [texts[i] for i in taken.features[kind][:, 0]] == subset.texts()[kind]


def test_batches_hold_distinct_whole_papers_at_equal_rates(corpus):
    graphs = numbered(corpus)
    draw = jax.jit(sampler(graphs, 16))
    batches = [jax.device_get(draw(jax.random.key(seed))) for seed in range(1000)]
    papers = np.stack([batch.features["paper"][:, 0] for batch in batches]).astype(int)
    assert all(len(set(row)) == 16 for row in papers)
    np.testing.assert_allclose(np.bincount(papers.ravel()) / 1000, 16 / 50, atol=0.06)
    for i, batch in enumerate(batches[:20]):
        for kind in graphs.parents:
            assert edges(batch, kind) == edges(take(graphs, papers[i]), kind)


def test_a_batch_that_would_overflow_is_drawn_again(corpus):
    big = corpus.papers[0]._replace(claims=corpus.papers[0].claims[:1] * 200)
    small = corpus.papers[0]._replace(claims=big.claims[:1])
    graphs = numbered(dataclasses.replace(corpus, papers=(big, *[small] * 199) * 3))
    draw = jax.jit(jax.vmap(sampler(graphs._replace(features={}), 6)))
    batches = draw(jax.random.split(jax.random.key(0), 20_000))
    used, room = batches.starts["claim"][:, -1], batches.parents["claim"].shape[1]
    # Two big papers meet in about 6 of these draws, and don't fit.
    assert used.max() == 205 < room < 404


def test_chunks_cover_the_papers_in_one_shape(corpus):
    parts = list(chunks(numbered(corpus), np.arange(50), 16))
    assert len({part.features["evidence"].shape for part, _ in parts}) == 1
    found = np.concatenate([part.features["paper"][:count, 0] for part, count in parts])
    np.testing.assert_array_equal(found, np.arange(50))


def test_return_probabilities_are_powers_of_the_transition_matrix():
    # The method, the result, two claims, and the second claim's two leaves.
    adjacency = np.zeros((6, 6))
    for i, j in [(0, 1), (1, 2), (1, 3), (3, 4), (3, 5)]:
        adjacency[i, j] = adjacency[j, i] = 1
    step = adjacency / adjacency.sum(1, keepdims=True)
    back = np.stack([np.linalg.matrix_power(step, n).diagonal() for n in range(1, 17)], axis=1)
    expected = [back[2:4].mean(0), back[0], back[1]]
    np.testing.assert_allclose(return_probabilities((0, 2)), expected, atol=1e-6)


@pytest.mark.parametrize("inputs", ["standardised", "whitened"])
def test_scaling_is_fitted_on_the_chosen_papers_alone(inputs):
    corpus, features = Synthetic(papers=200, width=8).generate()
    graphs, train = build_graphs(corpus, features), corpus.splits["train"]
    chosen = take(graphs, train)
    scaled = fit_scaling(graphs, train, inputs)(chosen)
    for kind, x in scaled.features.items():
        np.testing.assert_allclose(x.mean(0), 0, atol=1e-5)
        if inputs == "standardised":
            np.testing.assert_allclose(x.std(0), 1, atol=1e-4)
        else:
            before = np.cov(chosen.features[kind].T, bias=True)
            expected = before @ np.linalg.inv(before + 1e-3 * np.eye(8))
            np.testing.assert_allclose(np.cov(x.T, bias=True), expected, atol=1e-4)


@pytest.mark.parametrize(("aspect", "paper"), [(0.02, 0.8), (0.9, 0.05)])
def test_the_synthetic_corpus_has_the_shares_it_was_given(aspect, paper):
    recipe = Synthetic(papers=300, aspect_share=aspect, paper_share=paper, claims=1, challenges=0)
    found = allocation(build_graphs(*recipe.generate()).aspect_means())
    assert found["aspect_share"] == pytest.approx(aspect, abs=0.01)
    # A paper's mean of three rows keeps a third of their noise.
    assert found["paper_share"] == pytest.approx(paper + (1 - aspect - paper) / 3, abs=0.01)


def test_a_large_table_is_stored_at_half_size_and_drawn_in_float32(monkeypatch):
    monkeypatch.setattr("jepa_readability.graph.papers.graphs._HALVED_PAST", 0)
    graphs = build_graphs(*Synthetic(papers=30, width=8).generate())
    batches = sampler(graphs, 4)
    assert {x.itemsize for x in batches.args[0].features.values()} == {2}
    drawn = np.asarray(jax.jit(batches)(jax.random.key(0)).features["method"])
    assert drawn.dtype == np.float32
    assert np.abs(drawn[:, None] - graphs.features["method"]).max(2).min(1).max() < 0.005
