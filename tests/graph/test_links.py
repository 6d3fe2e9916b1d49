"""Linked papers in batches, against message passing over the whole graph in NumPy."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from scipy import special

from jepa_readability import InputError
from jepa_readability.graph.papers.corpus import ASPECTS, read_corpus
from jepa_readability.graph.papers.encoder import with_neighbours
from jepa_readability.graph.papers.evaluate import EmbeddedCorpus, Papers, Weights
from jepa_readability.graph.papers.graphs import RELATIONS, chunks
from jepa_readability.graph.papers.links import LINKS, Sample, citations, field_names
from jepa_readability.graph.papers.objective import GraphJEPA, GraphJEPAConfig
from jepa_readability.graph.papers.synthetic import Synthetic
from jepa_readability.objectives.protocol import apply, init_params
from jepa_readability.runtime.plan import Plan

SLOW = pytest.mark.slow
GENERATOR = Synthetic(papers=30, width=8, claims=2, citations=1)
CORPUS, FEATURES = GENERATOR.generate()
CORPUS = dataclasses.replace(
    CORPUS, papers=(CORPUS.papers[0]._replace(field=""), *CORPUS.papers[1:])
)
CITES, EVERY = citations(CORPUS), np.arange(30)


def linked(features=FEATURES, **choices):
    config = GraphJEPAConfig(width=8, **choices)
    data = EmbeddedCorpus(CORPUS, features, "synthetic", None, GENERATOR.hubs(), CITES)
    return Papers(data, "raw", LINKS, 100, config), GraphJEPA(
        data.graphs.relations(), config, LINKS
    )


def initial(source, objective):
    return jax.jit(lambda key: init_params(objective, key, source.batches(4, Plan())(key)))(
        jax.random.key(0)
    )


def gelu(x):
    return x * special.ndtr(x)


def whole_graph(params, graphs, depth):
    """Every node's latent, with the hubs and citations as relations like any other."""

    def affine(layer, x):
        return x @ np.float64(layer["kernel"]) + np.float64(layer["bias"])

    names = field_names(CORPUS)
    fields = np.array([(names.index(p.field), i) for i, p in enumerate(CORPUS.papers) if p.field]).T
    features = graphs.features | {"field": GENERATOR.hubs()}
    nodes = {k: gelu(affine(params[f"inputs_{k}"]["layers"]["0"], x)) for k, x in features.items()}
    for i in range(depth):
        nodes = {kind: gelu(x) for kind, x in nodes.items()} if i else nodes
        own = params[f"layers_{i}"]["mlps"]
        relations = [
            (*RELATIONS[r], graphs.edges(r), own, 4 * j) for j, r in enumerate(graphs.relations())
        ]
        # No weights exist for links in the last layer, from which they could reach no aspect.
        links = params.get(f"link_layers_{i}", {"mlps": own})["mlps"]
        relations += [
            ("field", "paper", fields, links, 0),
            ("paper", "paper", CITES.T[::-1], links, 4),
        ]
        out = dict.fromkeys(nodes, 0)
        for parent, child, edges, mlps, at in relations:
            for sender, hearer, (tails, heads), first in (
                (parent, child, edges, at),
                (child, parent, edges[::-1], at + 2),
            ):
                x = nodes[hearer].copy()
                np.add.at(x, heads, nodes[sender][tails])
                out[hearer] += affine(mlps[str(first + 1)], gelu(affine(mlps[str(first)], x)))
        nodes = out
    return nodes


@pytest.mark.parametrize(
    ("depth", "target"),
    [(2, "patch"), pytest.param(3, "patch", marks=SLOW), pytest.param(2, "rel_hetero", marks=SLOW)],
)
def test_batches_equal_the_whole_graph(depth, target):
    source, objective = linked(depth=depth, target=target)
    params, graphs = initial(source, objective), source.data.graphs
    nodes = whole_graph(params["encoder"], graphs, depth)
    expected = graphs._replace(features=nodes).aspect_means()
    if target == "rel_hetero":
        joined = np.zeros((30, 30))
        joined[*CITES.T] = joined[*CITES.T[::-1]] = 1
        cited = np.einsum("pq,qaw->paw", joined, expected) / joined.sum(1).clip(1)[:, None, None]
        expected = with_neighbours(graphs, jax.tree.map(np.float32, nodes), np.float32(cited))
    encode = jax.jit(
        lambda batch: apply(objective, params, {}, batch, lambda m, b, _: m.targets(b))
    )
    found = [encode(batch)[:count] for batch, count in chunks(graphs, EVERY, 7, source._near(7))]
    np.testing.assert_allclose(np.concatenate(found), expected, atol=2e-4)
    drawn = jax.jit(source.batches(5, Plan()))(jax.random.key(1))
    rows = [
        np.abs(graphs.features["paper"] - x).sum(1).argmin()
        for x in np.asarray(drawn.features["paper"])
    ]
    np.testing.assert_allclose(encode(drawn), np.asarray(expected)[rows], atol=2e-4)


@SLOW
def test_sealed_contexts_hear_no_hidden_or_held_out_text():
    choices = {"depth": 3, "leaks": "none", "cue": "aspect"}
    source, objective = linked(**choices)
    weights, graphs, train = (
        Weights(initial(source, objective), {}),
        source.data.graphs,
        CORPUS.splits["train"],
    )
    inference = source.inference(objective)

    def contexts(kinds, papers):
        features = {kind: x.copy() for kind, x in FEATURES.items()}
        for kind in kinds:
            counts = np.diff(graphs.starts[kind]) if kind in graphs.starts else 1
            features[kind][np.repeat(np.isin(EVERY, papers), counts)] += 1
        changed = dataclasses.replace(inference, graphs=graphs._replace(features=features))
        changed.__dict__["_apply"] = inference._apply  # Spares a compilation.
        return changed.latents(weights, EVERY)[0]

    before = contexts((), ())
    for hidden, kinds in enumerate(
        (("claim", "evidence", "implication"), ("method",), ("result",))
    ):
        same = (contexts(kinds, EVERY) == before).all((0, 2))
        assert same.tolist() == [i == hidden for i in range(len(ASPECTS))]
    for paper in np.setdiff1d(EVERY, train):
        assert np.flatnonzero((contexts(FEATURES, [paper]) != before).any((1, 2))).tolist() == [
            paper
        ]
    # The links do carry a training paper's text to others.
    assert (contexts(["paper"], train[:1]) != before).any((1, 2)).sum() > 1


def test_a_sample_of_neighbours_is_scaled_to_their_number():
    sample = Sample.of(np.array([0] * 10 + [2] * 2), np.arange(12), 3, 4)
    assert sample.weights.sum(1).tolist() == [10, 0, 2] and len(set(sample.rows[0])) == 4
    assert set(sample.rows[0]) < set(range(10)) and set(sample.rows[2, :2]) == {10, 11}


def write(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


def test_citations_that_are_dropped_are_counted(tmp_path, warned):
    cells = {0: ["1", "1", "0", "elsewhere"], 1: "2; 3", 2: 5}
    records = [
        {"id": i, "method": "m", "result": "r", "claims": "c", "cites": cells.get(i)}
        for i in range(30)
    ]
    assert citations(read_corpus(write(tmp_path / "a.jsonl", records))).tolist() == [
        [0, 1],
        [1, 2],
        [1, 3],
        [2, 5],
    ]
    assert "1 outside the corpus, 1 of the paper itself, 1 repeated" in warned[-1]


def test_abstracts_as_lists_of_sentences_and_labels(tmp_path):
    labels = ["BACKGROUND", "Methods", 7, "RESULTS", "CONCLUSIONS", "CONCLUSIONS"]
    file = write(
        tmp_path / "a.jsonl",
        [{"sentences": [*"abcde", str(i)], "labels": labels} for i in range(30)],
    )
    with pytest.raises(InputError, match=r"line 1: the label '7' is unknown.*`sections="):
        read_corpus(file)
    paper = read_corpus(file, sections={"7": "method"}).papers[4]
    assert (paper.overview, paper.method, paper.result) == ("a", "b c", "d")
    assert [claim.text for claim in paper.claims] == ["e", "4"]


@SLOW
def test_a_linked_study_runs_and_keeps_to_its_links(tmp_path, command, refusal):
    words = (
        "graph",
        f"--workdir={tmp_path}",
        "--settings=sealed",
        "--steps=3",
        "--config.synthetic.papers=40",
    )
    assert "sealed" in command(*words, "--config.links=field,cites")
    assert "links was field,cites and is now field" in refusal(*words, "--config.links=field")
