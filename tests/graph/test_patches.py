import functools

import jax
import numpy as np
import pytest
from scipy import sparse, special

from jepa_readability.graph.patches import batches, evaluate
from jepa_readability.graph.patches.objective import PatchJEPA
from jepa_readability.graph.patches.tu import read_tu
from jepa_readability.objectives.protocol import Context, apply_with_state, init_variables
from tests.graph.tu_sets import awkward_parts, write_set

COUNT, KEY = 6, jax.random.key(0)
CHOSEN = np.array([3, 1, 0, 7])  # With the largest graph, and the one of a single node.
ROOM = batches.Room(70, 130, 170, 220)
MODEL = PatchJEPA(1, 3, width=16, depth=1)


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    return read_tu(write_set(tmp_path_factory.mktemp("set"), awkward_parts()))


@pytest.fixture(scope="module")
def store(graphs):
    return batches.build_store(
        graphs, count=COUNT, drop=0.3, draws=3, walk_steps=4, attributes=True
    )


@pytest.fixture(scope="module")
def batch(store):
    return jax.jit(MODEL.prepare)(KEY, batches.gather(store, CHOSEN, np.full(4, 2), COUNT, ROOM))


@pytest.fixture(scope="module")
def weights(batch):
    """Random parameters, another EMA copy, and statistics."""
    rng, (params, state) = (
        np.random.default_rng(0),
        jax.eval_shape(functools.partial(init_variables, MODEL), KEY, batch),
    )

    def fill(shapes, low=-0.3, high=0.3):
        return jax.tree.map(lambda x: rng.uniform(low, high, x.shape).astype("f4"), shapes)

    return fill(params), {"transformer": fill(params["transformer"])}, fill(state, 0.5, 1)


def ring(nodes):
    return sparse.csr_array(np.roll(np.eye(nodes), 1, 0) + np.roll(np.eye(nodes), -1, 0))


def test_walks_on_a_ring_return_as_a_coin_does():
    returns = batches.return_probabilities(sparse.block_diag([ring(9), [[0]]], "csr"), 4)
    np.testing.assert_allclose(returns, [[0, 2 / 4, 0, 6 / 16]] * 9 + [[0] * 4], atol=1e-6)


def test_metis_cuts_a_ring_into_arcs_that_grow_by_one_hop():
    rng = np.random.default_rng(0)
    whole, dropped = (batches.partition(ring(40), 4, drop, rng) for drop in (0, 1))
    assert batches.grow(ring(40), whole, 4).sum(0).tolist() == [12] * 4
    assert (dropped != np.roll(dropped, 1)).sum() > 8  # With no edges, METIS can't see the ring.
    assert batches.partition(ring(3), 4, 0.3, rng).tolist() == [0, 1, 2]


def affine(layer, x):
    return x @ layer["layers"]["0"]["kernel"] + layer["layers"]["0"]["bias"]


def relu(x):
    return np.maximum(x, 0)


def mlp(layers, x):
    for i, name in enumerate(sorted(layers)):
        x = affine(layers[name], relu(x) if i else x)
    return x


def norm(layer, x, mean, var):
    return (x - mean) / np.sqrt(var + 1e-5) * layer["scale"] + layer["bias"]


def transformer(p, x, scale):
    def layer_norm(name):
        return norm(p[name], x, x.mean(1, keepdims=True), x.var(1, keepdims=True))

    q, k, v = (
        affine(p["qkv0"], layer_norm("attention_norm0")).reshape(-1, 3, 8, 2).transpose(1, 2, 0, 3)
    )
    heads = special.softmax(q @ k.mT / 2**0.5, -1) * scale @ v
    x = x + affine(p["out0"], np.concatenate(heads, 1))
    return x + mlp(p["mlp0"], layer_norm("mlp_norm0"))


def plain_patches(p, graphs, store, statistics=None):
    """The patch encoder as it is described: loops over sets of nodes, and no padding."""
    member = np.unpackbits(store.members[2], axis=1, count=COUNT)
    sets = {
        (g, i): set(nodes)
        for g in CHOSEN
        for i in range(COUNT)
        if len(nodes := np.flatnonzero(member[:, i] * (graphs.graph_of == g)))
    }
    copies = [(patch, node) for patch, nodes in sets.items() for node in nodes]
    same_patch, same_node = (
        np.array([[a[i] == b[i] for b in copies] for a in copies]) for i in (0, 1)
    )
    x = p["nodes"]["table"][0] + affine(p["nodes"]["attributes"], store.nodes.attributes)
    x, edges = x[[node for _, node in copies]], p["edges"]["table"][store.edges.labels[:, 0]]
    for i in range(2):
        if i:
            x = x + relu(affine(p["summary"], same_patch @ x / same_patch.sum(1)[:, None]))
            x = same_node @ x / same_node.sum(1)[:, None]
        heard = x.copy()
        for patch, nodes in sets.items():
            for (u, v), e in zip(graphs.edges, edges, strict=True):
                if {u, v} <= nodes:
                    heard[copies.index((patch, v))] += relu(x[copies.index((patch, u))] + e)
        h = mlp(p[f"gine{i}"]["mlp"], heard)
        moments = (
            statistics[f"gine{i}"]["norm"] if statistics else {"mean": h.mean(0), "var": h.var(0)}
        )
        x = affine(p[f"linear{i}"], x + relu(norm(p[f"gine{i}"]["norm"], h, **moments)))
    return sets, {patch: x[[c[0] == patch for c in copies]].mean(0) for patch in sets}


def run(weights, batch, method=None):
    def call(params, ema, state, batch):
        return apply_with_state(MODEL, params, ema, batch, Context(state), method)[0]

    return jax.jit(call)(*weights, batch)


def test_the_loss_matches_plain_loops(graphs, store, batch, weights):
    p, ema, _ = weights
    (sets, patches), errors = plain_patches(p["encoder"], graphs, store), []
    for graph, chosen in zip(CHOSEN, batch.chosen.tolist(), strict=True):
        context, *targets = picked = [(graph, i) for i in chosen if (graph, i) in sets]
        assert len(set(picked)) == min(4, sum(g == graph for g, _ in sets))
        if targets:
            cues = relu(
                affine(p["position"], np.array([store.walks[list(sets[a])].max(0) for a in picked]))
            )
            seen = transformer(p["transformer"], patches[context] + cues[:1], 1)
            overlap = [[len(sets[a] & sets[b]) for b in targets] for a in targets]
            hidden = np.array([patches[a] for a in targets])
            angles = transformer(ema["transformer"], hidden, overlap).mean(1)
            answers = np.stack([np.cosh(angles), np.sinh(angles)], 1)
            errors += list(special.huber(1, mlp(p["predictor"], seen + cues[1:]) - answers))
    assert run(weights, batch) == pytest.approx(np.mean(errors), rel=1e-4)


def test_embeddings_match_plain_loops(graphs, store, batch, weights):
    p, ema, state = weights
    sets, patches = plain_patches(p["encoder"], graphs, store, state["batch_stats"]["encoder"])
    for graph, embedding in zip(CHOSEN, run(weights, batch, "read")[0], strict=True):
        own = [patch for patch in sets if patch[0] == graph]
        x = [
            patches[a] + relu(affine(p["position"], store.walks[list(sets[a])].mean(0)))
            for a in own
        ]
        overlap = [[len(sets[a] & sets[b]) for b in own] for a in own]
        expected = transformer(ema["transformer"], np.array(x), overlap).mean(0)
        np.testing.assert_allclose(embedding, expected, atol=1e-4)


@pytest.mark.parametrize("size", [5, 16, 24])
def test_every_draw_fits_its_room_and_every_graph_is_as_likely(store, size):
    order, room = batches.size_buckets(store, size)
    drawn = order[jax.vmap(lambda key: batches.draw(key, 24, size))(jax.random.split(KEY, 4000))]
    np.testing.assert_allclose(np.bincount(drawn.ravel()) / 4000, size / 24, atol=0.04)
    most = store.sizes[1:].max(0)
    assert (most[drawn].sum(1) <= room).all()
    assert room.copies <= size * most[:, 2].mean() + 2 * most[:, 2].max()


def test_chunks_hold_every_graph_whole(store):
    seen = []
    for chosen, chunk in batches.chunks(store, COUNT, 7):
        np.testing.assert_array_equal(chunk.sizes.sum(1), store.sizes[0, chosen, 2])
        assert (chunk.receivers < len(chunk.node_of)).sum() == store.sizes[0, chosen, 3].sum()
        seen += chosen.tolist()
    assert sorted(seen) == list(range(24))


def test_without_labels_the_counts_are_of_degrees(graphs):
    # A lone node; a ring of 39 beside an isolated node.
    assert evaluate.label_counts(graphs)[:2].tolist() == [[1, 0, 0], [1, 0, 39]]
    assert evaluate.controls(graphs)["counts"]["correct"].count(0) <= 1


def test_a_class_that_only_the_attributes_show_is_read_by_their_control(graphs):
    classes = np.random.default_rng(0).permutation(graphs.classes)
    nodes = graphs.node_features._replace(attributes=classes[graphs.graph_of, None] * 1.0)
    scores = evaluate.controls(graphs._replace(classes=classes, node_features=nodes))
    assert np.mean(scores["attributes"]["folds"]) == 1 > 0.8 > np.mean(scores["counts"]["folds"])


def test_a_held_out_graph_has_no_say_in_its_classifier():
    noise, classes = np.random.default_rng(0).normal(size=(100, 300)), np.arange(100) % 2
    assert np.mean(evaluate.cross_validate(noise, classes)["folds"]) < 0.65


@pytest.mark.parametrize(
    ("name", "expected"), [("MUTAG", (0.862, 0.851, 0.665)), ("PROTEINS", (0.732, 0.741, 0.596))]
)
def test_controls_match_an_independent_prototype(shared, name, expected):
    scores = evaluate.controls(read_tu(shared / "data" / "tu" / f"{name}.zip"))
    np.testing.assert_allclose(
        [np.mean(scores[name]["folds"]) for name in ("size", "counts", "majority")],
        expected,
        atol=0.02,
    )
