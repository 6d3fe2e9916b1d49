import numpy as np
import pytest

from jepa_readability.graph.papers.corpus import Claim, Corpus, Paper, read_corpus
from jepa_readability.graph.papers.evaluate import aspect_probe, reasoning_probes
from jepa_readability.graph.papers.graphs import build_graphs
from jepa_readability.graph.papers.synthetic import PLACEHOLDER, Synthetic
from jepa_readability.graph.papers.target_audits import gates, genericness, reducibility, templating

WITHIN_PAPER = {"has_claim", "has_method", "has_result", "produces", "grounds"}


def generate(**recipe):
    corpus, features = Synthetic(**recipe).generate()
    return corpus, build_graphs(corpus, features)


def structure(corpus):
    return build_graphs(corpus, {k: np.ones((len(t), 2)) for k, t in corpus.texts().items()})


def reducible(graphs):
    return {name for name, found in reducibility(graphs).items() if found["reducible"]}


def test_a_relation_is_reducible_only_if_every_claim_has_it():
    graphs = generate(papers=50, supports=1, challenges=0.5, implications=0.5)[1]
    assert reducible(graphs) == WITHIN_PAPER | {"supported_by"}
    graphs = generate(papers=50, supports=0.5, challenges=1, implications=1)[1]
    assert reducible(graphs) == WITHIN_PAPER | {"challenged_by", "implies"}


def test_totals_that_agree_by_chance_are_not_reducible():
    claims = (Claim("a", ("x", "y"), ("z",)), Claim("b"))
    found = reducibility(structure(Corpus("", (Paper("1", "", "", "m", "r", claims),))))
    assert found["supported_by"]["totals_agree"]
    assert not found["supported_by"]["reducible"]


def test_the_trial_abstracts_have_only_reducible_relations_and_no_evidence(shared):
    corpus = read_corpus(shared / "data" / "trial_abstracts.jsonl")
    graphs = structure(corpus)
    assert (graphs.papers, len(graphs.features["claim"]), corpus.left_out) == (1522, 2773, 0)
    assert reducible(graphs) == set(graphs.relations()) == WITHIN_PAPER
    found = gates(corpus, graphs)
    assert (found["status"], found["reason"]) == ("unavailable", "This corpus has no evidence.")


@pytest.mark.parametrize(
    ("recipe", "statuses", "overall"),
    [
        ({"placeholders": 0.05}, ["pass", "pass", "pass"], "pass"),
        ({"placeholders": 0.4}, ["pass", "fail", "fail"], "fail"),
        ({"placeholders": 0.05, "challenges": 0.5}, ["fail", "pass", "pass"], "fail"),
        ({"placeholders": 0.05, "supports": 0}, ["pass", "pass", "unavailable"], "unavailable"),
    ],
)
def test_gates(recipe, statuses, overall):
    found = gates(*generate(**{"papers": 500, "challenges": 1} | recipe))
    assert [gate["status"] for gate in found["gates"].values()] == statuses
    assert found["status"] == overall
    assert found["gates"]["duplicates"]["value"] == pytest.approx(recipe["placeholders"], abs=0.03)
    assert found["repeated"][0][0] == PLACEHOLDER


def test_genericness_is_the_mean_cosine_to_the_centroid():
    features = np.array([[3.0, 0], [9, 9], [0, 0.5]])
    assert genericness(features, np.array([0, 2])) == pytest.approx(np.cos(np.pi / 4))


@pytest.mark.parametrize("rate", [0, 0.5, 1])
def test_the_templating_index_is_the_share_of_templated_texts(rate):
    found = templating(generate(papers=200, claims=1, templating=rate)[0].papers)
    assert found["index"] == pytest.approx(rate, abs=0.08)
    assert (found["phrases"]["claim"][0][0] == "it may be that") == (rate > 0)


@pytest.mark.parametrize("signal", [0, 1])
def test_the_claim_probe_finds_a_challenge_only_if_the_features_show_it(signal):
    graphs = generate(papers=400, width=16, challenge_signal=signal)[1]
    found = reasoning_probes(graphs, graphs.aspect_means(), graphs.features["claim"])
    for split in ("claim_by_paper", "claim_by_claim"):
        assert found[split]["auc"] == pytest.approx(1 if signal else 0.5, abs=0.07)


@pytest.mark.parametrize("knows", [False, True])
def test_the_paper_probe_is_void_unless_it_can_count(knows):
    corpus, graphs = generate(papers=400, width=8, supports=0.5, challenges=0.45)
    leads = [sum(len(c.challenges) - len(c.supports) for c in p.claims) for p in corpus.papers]
    patches = graphs.aspect_means() + knows * np.array(leads)[:, None, None]
    found = reasoning_probes(graphs, patches, graphs.features["claim"])["paper"]
    assert found["void"] != knows
    assert (found["accuracy"] > 0.97) == knows


def test_collapsed_targets_pass_the_aspect_probe():
    assert aspect_probe(np.broadcast_to(np.eye(3), (40, 3, 3)))["aspect"]["accuracy"] == 1
