import functools

import jax
import numpy as np
import optax
import pytest
from scipy import special

from jepa_readability.graph.layers import Linear
from jepa_readability.graph.papers.corpus import ASPECTS, Claim
from jepa_readability.graph.papers.encoder import (
    GinLayer,
    Pooling,
    attend_in_pairs,
    with_neighbours,
)
from jepa_readability.graph.papers.evaluate import allocation
from jepa_readability.graph.papers.graphs import RELATIONS, build_graphs, take
from jepa_readability.graph.papers.objective import GraphJEPA, GraphJEPAConfig, GraphOptimizerConfig
from jepa_readability.graph.papers.synthetic import Synthetic
from jepa_readability.objectives import losses
from jepa_readability.objectives.protocol import apply, init_params

CORPUS, FEATURES = Synthetic(papers=30, width=8, supports=0.7, implications=0.5).generate()
GRAPHS = build_graphs(CORPUS, FEATURES)
ROOM = {"claim": 60, "evidence": 80, "implication": 40}
KEY = jax.random.key(0)


def batch_of(graphs, papers=(0, 1, 2, 3)):
    return take(graphs, np.array(papers), ROOM)


def random_like(shapes):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(np.float32), shapes)


def mlp(first, second, x):
    x = x @ first["kernel"] + first["bias"]
    return (x * special.ndtr(x)) @ second["kernel"] + second["bias"]


@functools.cache
def model(leaks):
    """From a batch to its latents, with every path for text open: attention, a skip, two hops."""
    skip = "projected" if leaks == "none" else "none"
    config = GraphJEPAConfig(leaks=leaks, cue="aspect", width=8, pooling="attention", skip=skip)
    objective = GraphJEPA(GRAPHS.relations(), config)
    params = random_like(jax.eval_shape(lambda: init_params(objective, KEY, batch_of(GRAPHS))))
    latents = jax.jit(lambda params, batch: apply(objective, params, {}, batch, "pairs"))
    return lambda batch: jax.device_get(latents(params, batch))


def rewritten(kinds):
    """The batch with other text in every node of these types."""
    changed = {kind: x[::-1] + 1 for kind, x in FEATURES.items() if kind in kinds}
    return batch_of(GRAPHS._replace(features=FEATURES | changed))


@pytest.mark.parametrize("leaks", ["none", "context", "target"])
@pytest.mark.parametrize("hidden", ASPECTS)
def test_text_crosses_only_where_a_leak_is_open(leaks, hidden):
    at, before = ASPECTS.index(hidden), model(leaks)(batch_of(GRAPHS))
    gone = {hidden, "evidence", "implication"} if hidden == "claim" else {hidden}
    new_hidden = model(leaks)(rewritten(gone))
    new_rest = model(leaks)(rewritten(FEATURES.keys() - {hidden}))

    def same(after, side):
        return np.array_equal(getattr(after, side)[:, at], getattr(before, side)[:, at])

    assert same(new_hidden, "query") == (leaks != "context")
    assert same(new_rest, "candidate") == (leaks != "target")
    assert not same(new_hidden, "candidate")
    assert not same(new_rest, "query")


def test_a_sealed_query_cannot_count_the_hidden_claims():
    papers = tuple(
        paper._replace(claims=(Claim("x", ("y",), (), ("z",)),)) for paper in CORPUS.papers
    )
    ones = {kind: FEATURES[kind][:30] for kind in FEATURES}
    fewer = build_graphs(type(CORPUS)("fewer", papers), ones)
    before, after = (model("none")(batch_of(graphs)) for graphs in (GRAPHS, fewer))
    np.testing.assert_array_equal(after.query[:, 0], before.query[:, 0])
    assert not np.allclose(after.query[:, 1], before.query[:, 1])


@pytest.mark.parametrize("leaks", ["none", "context", "target"])
def test_a_paper_is_unaffected_by_its_batch_and_its_padding(leaks):
    one, other = (model(leaks)(batch_of(GRAPHS, p)) for p in [(5, 1, 2, 3), (9, 8, 7, 5)])
    for first, second in zip(one[:2], other[:2], strict=True):
        np.testing.assert_allclose(first[0], second[3], rtol=1e-4, atol=1e-5)


def test_the_untrained_encoder_already_spends_its_variance_on_aspect():
    graphs = build_graphs(
        *Synthetic(papers=30, width=384, supports=0, challenges=0, implications=0).generate()
    )
    start = functools.partial(
        GraphJEPA(graphs.relations()).init_with_output, method="whole_patches"
    )
    patches = np.asarray(jax.jit(lambda *both: start(*both)[0])(KEY, graphs))
    assert allocation(graphs.aspect_means())["aspect_share"] < 0.05
    assert allocation(patches)["aspect_share"] > 0.99


def test_a_gin_layer_matches_dense_adjacency_matrices():
    layer = GinLayer(tuple(RELATIONS), 8)
    variables = random_like(jax.eval_shape(layer.init, KEY, GRAPHS, FEATURES))
    weights = (variables["params"]["mlps"][str(i)] for i in range(4 * len(RELATIONS)))
    expected = dict.fromkeys(FEATURES, 0)
    for name, (parent, child) in RELATIONS.items():
        joined = np.zeros((len(FEATURES[parent]), len(FEATURES[child])))
        joined[tuple(GRAPHS.edges(name))] = 1
        for to, source, matrix in ((child, parent, joined.T), (parent, child, joined)):
            summed = FEATURES[to] + matrix @ FEATURES[source]
            expected[to] += mlp(next(weights), next(weights), summed)
    found = jax.jit(layer.apply)(variables, GRAPHS, FEATURES)
    for kind in FEATURES:
        np.testing.assert_allclose(found[kind], expected[kind], atol=1e-4)


@pytest.mark.parametrize("method", ["mean", "sum", "deepsets", "attention"])
def test_pooling(method):
    batch, pooling = batch_of(GRAPHS), Pooling(method)
    x = batch.features["claim"]
    variables = random_like(jax.eval_shape(lambda: pooling.init(KEY, batch, "claim", x)))

    def net(name, x):
        return mlp(*(layer["layers"]["0"] for layer in variables["params"][name].values()), x)

    expected = {
        "mean": lambda own: own.mean(0),
        "sum": lambda own: own.sum(0),
        "deepsets": lambda own: net("rho", net("phi", own).sum(0)),
        "attention": lambda own: special.softmax(net("score", own)[:, 0]) @ own,
    }[method]
    found = jax.jit(lambda v, b, x: pooling.apply(v, b, "claim", x))(variables, batch, x)
    papers = np.split(x, batch.starts["claim"][1:])[:-1]
    np.testing.assert_allclose(found, list(map(expected, papers)), atol=1e-5)


def test_the_rel_hetero_target_follows_each_paper_s_edges():
    batch = batch_of(GRAPHS, (7, 2, 11, 4))
    targets = jax.jit(with_neighbours)(batch, batch.features)
    for row, paper in enumerate((7, 2, 11, 4)):
        alone = take(GRAPHS, np.array([paper]))
        for at, aspect in enumerate(ASPECTS):
            near = {
                (kinds[1 - side], node)
                for name, kinds in RELATIONS.items()
                for side in (0, 1)
                if kinds[side] == aspect and kinds[1 - side] != "paper"
                for node in alone.edges(name)[1 - side]
            }
            x = alone.features[aspect].mean(0) + np.mean([alone.features[k][i] for k, i in near], 0)
            np.testing.assert_allclose(targets[row, at], (x - x.mean()) / x.std(), atol=1e-3)


def test_attention_in_pairs_is_softmax_attention():
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 5, 4, 6)).astype(np.float32)
    weights = special.softmax(np.einsum("qnhd,knhd->qknh", q, k) / 6**0.5, axis=1)
    expected = np.einsum("qknh,knhd->qnhd", weights, v)
    np.testing.assert_allclose(jax.jit(attend_in_pairs)(q, k, v), expected, atol=1e-5)


def test_weights_and_biases_start_uniform():
    layer = jax.jit(Linear(500).init)(KEY, np.zeros((1, 100)))["params"]["layers"]["0"]
    for values in map(np.asarray, layer.values()):
        assert 0.098 < np.abs(values).max() <= 0.1
        assert values.std() == pytest.approx(0.1 / 3**0.5, rel=0.06)


def test_one_point_per_aspect_satisfies_regression_but_not_same_aspect_infonce():
    collapsed = np.broadcast_to(np.eye(3, dtype=np.float32), (8, 3, 3))
    assert jax.jit(losses.cosine)(collapsed, collapsed) == pytest.approx(0, abs=1e-6)
    assert jax.jit(losses.info_nce)(collapsed, collapsed, 0.07) == pytest.approx(
        np.log(8), abs=1e-4
    )
    # With mixed negatives the collapse earns log 3 of the log 24.
    mixed = jax.jit(losses.mixed_info_nce)(collapsed, collapsed, 0.07)
    assert mixed == pytest.approx(np.log(24) - np.log(3), abs=1e-4)


def test_info_nce_is_cross_entropy_in_both_directions():
    q, t = np.random.default_rng(0).normal(size=(2, 6, 3, 4))
    q, t = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, t))
    logits = [q[:, a] @ t[:, a].T / 0.5 for a in range(3)]
    terms = [-special.log_softmax(x, axis).diagonal() for x in logits for axis in (0, 1)]
    assert jax.jit(losses.info_nce)(3 * q, t, 0.5) == pytest.approx(np.mean(terms), rel=1e-5)


def test_vicreg():
    # Two equal coordinates of variance ¼: each falls ½ short of 1, and their covariance is ¼.
    patches = np.outer([-0.5, 0, 0.5], [1, 1])
    queries, targets = np.eye(2)[:, None, None]
    expected = 0.1 * 1 + 25 * 0.5 + 2 * 0.25**2 / 2
    assert jax.jit(losses.vicreg)(queries, targets, patches) == pytest.approx(expected, rel=1e-3)
    # Both coordinates are off by 1, for a Huber loss of ½.
    with_huber = losses.vicreg(queries, targets, patches, losses.huber)
    assert with_huber == pytest.approx(expected - 0.1 * 0.5, rel=1e-3)


def test_hyperbolic_targets():
    x, code = np.array([[0.1, 0.2, 0.3, 0.6]]), jax.jit(losses.on_hyperbola, static_argnums=1)
    np.testing.assert_allclose(code(x, 0), [[np.cosh(0.3), np.sinh(0.3)]], rtol=1e-5)
    cosh, sinh = np.split(np.asarray(code(x, 4)), 2, axis=1)
    np.testing.assert_allclose(cosh**2 - sinh**2, 1, rtol=1e-5)
    assert np.linalg.norm(np.arcsinh(sinh)) == pytest.approx(np.linalg.norm(x), rel=1e-5)


def test_the_penalty_goes_through_adam_and_the_ema_rises_on_a_cosine():
    recipe, params = GraphOptimizerConfig(90, 0, (1e-3,) * 3), {"encoder": np.float32([2, -2])}
    optimizer = recipe.optimizer(("encoder",))
    updates, state = optimizer.update({"encoder": np.zeros(2)}, optimizer.init(params), params)
    # Adam's first step has the length of the rate, however small the gradient.
    np.testing.assert_allclose(updates["encoder"], [-1e-3, 1e-3], rtol=1e-3)
    moved = 0.996 * params["encoder"] + 0.004 * optax.apply_updates(params, updates)["encoder"]
    np.testing.assert_allclose(state["ema"].params["encoder"], moved, rtol=2e-7)
    np.testing.assert_allclose(recipe.ema_decay_at(np.array([0, 30, 90])), [0.996, 0.997, 1], 1e-6)
