import jax
import numpy as np
import pytest
import torch
from flax import traverse_util
from scipy import special

from experiments.speed.torch_probes import AttentionProbe
from jepa_readability.data.source import Labels
from jepa_readability.models.transformer import normalise
from jepa_readability.probes import attention
from jepa_readability.probes.attention import Fit, ProbeConfig, loss_and_gradients
from jepa_readability.probes.networks import position_features, token_centres
from jepa_readability.runtime.devices import on_threads
from jepa_readability.showers.attention import NETWORKS, attention_probe


def shapes_of(name, width):
    inputs = np.zeros((1, 16, width), "f"), np.zeros((1, 1, 2), "f")
    return jax.eval_shape(NETWORKS[name].init, jax.random.key(0), *inputs)


@pytest.mark.parametrize(
    ("name", "count"),
    [("attention", 85_189), ("single", 85_059), ("standardised", 84_997), ("small", 7_811)],
)
def test_parameter_counts_are_the_papers(name, count):
    assert sum(x.size for x in jax.tree.leaves(shapes_of(name, 96))) == count


def random_case(name):
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda s: rng.normal(0, 0.2, s.shape).astype("f"), shapes_of(name, 6))
    live = np.arange(2) < np.array([1, 1, 1, 2])[:, None]
    position, targets = (rng.uniform(-1, 1, (4, 2, n)).astype("f") for n in (2, 3))
    return (
        params,
        rng.normal(2, 3, (4, 16, 6)).astype("f"),
        attention.Rows(np.arange(4), position, targets, live),
    )


def as_torch(params):
    names = {"kernel": "weight", "scale": "weight", "fc1": "0", "fc2": "2"}
    flat = traverse_util.flatten_dict(params["params"])
    return {
        ".".join(names.get(p, p) for p in k): torch.tensor(np.array(v).T) for k, v in flat.items()
    }


@pytest.mark.parametrize("microbatch", [0, 2])
def test_the_folded_probe_is_the_plain_one(microbatch):
    params, tokens, rows = random_case("attention")
    plain = AttentionProbe(6)
    plain.load_state_dict(as_torch(params))
    expected = plain(*map(torch.tensor, (tokens, *rows[1:])))
    expected.backward()
    ours = jax.jit(loss_and_gradients, static_argnums=(0, 4))
    loss, gradients = ours(NETWORKS["attention"], params, normalise(tokens), rows, microbatch)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    for name, gradient in as_torch(gradients).items():
        np.testing.assert_allclose(gradient, plain.get_parameter(name).grad, rtol=2e-3, atol=2e-7)


def test_the_small_probe_matches_numpy():
    params, tokens, rows = random_case("small")
    p = params["params"]

    def dense(name, x):
        return np.asarray(x, float) @ p[name]["kernel"] + p[name]["bias"]

    memory = tokens * p["token_norm"]["scale"] + p["token_norm"]["bias"]
    memory = memory + dense("places", position_features(token_centres(16), 1))
    logits = dense("query", position_features(rows.position, 1)) @ dense("key", memory).mT / 8
    found = jax.jit(NETWORKS["small"].apply)(params, tokens, rows.position)
    np.testing.assert_allclose(
        found, dense("head", special.softmax(logits, -1) @ memory), atol=1e-5
    )


@pytest.fixture(scope="module")
def planted():
    """Each particle's z₁ is written in the token above it, and nowhere else."""
    rng = np.random.default_rng(0)
    tokens, place = rng.standard_normal((1800, 4, 8), "f"), rng.integers(4, size=(1800, 1))
    targets = rng.standard_normal((1800, 1, 3), "f")
    targets[..., 0] = np.take_along_axis(tokens[..., 0], place, 1)
    return tokens, Labels(np.ones((1800, 1), bool), np.asarray(token_centres(4))[place], targets)


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_it_reads_what_is_there_and_stops_when_nothing_improves(planted):
    fits = attention_probe(*planted, "standardised", ProbeConfig(10**6, (0, 1), patience=100))
    for fit in fits.values():
        assert fit.scores["z1"].score > 0.4 and abs(fit.scores["z2"].score) < 0.15
    assert fits[0].scores != fits[1].scores and fits[0].best_step % 100 == 0


def test_streamed_tokens_and_other_neighbours_change_nothing(planted):
    tokens, truth = planted
    found = []
    for seeds, limit in (((7,), 2**30), ((1, 2, 3, 4, 7), 0)):
        fit = Fit(NETWORKS["small"], attention.scaled(tokens, 1500, False), truth, seeds, limit)
        fit.advance(5)
        found.append(fit.predict(slice(1500, 1650)))
    np.testing.assert_allclose(found[0][0], found[1][4], atol=1e-5)
    assert not np.allclose(found[1][0], found[1][4], atol=1e-2)


@pytest.mark.parametrize(("seeds", "shards"), [((0,), 4), ((0, 1), 2)])
def test_devices_that_split_uneven_events_fit_as_one_does(seeds, shards, monkeypatch):
    rng = np.random.default_rng(0)
    tokens, mask = rng.standard_normal((240, 4, 6), "f"), np.arange(9) < rng.zipf(2, (240, 1))
    truth = Labels(mask, *(rng.standard_normal((240, 9, n), "f") for n in (2, 3)))

    def predictions():
        fit = Fit(NETWORKS["small"], tokens, truth, seeds)
        fit.advance(5)
        fit.restore(fit.snapshot())
        return fit.predict(slice(200))

    assert attention.layout(len(seeds)).shards == shards
    split = predictions()
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    np.testing.assert_allclose(split, predictions(), atol=1e-5)


def test_fits_on_threads_keep_their_batches_whole():
    assert [layout.shards for layout in on_threads(attention.layout, [1, 2])] == [1, 1]


@pytest.mark.parametrize("rows", [50, 128, 300])
def test_each_epoch_holds_every_row_once_wherever_a_fit_resumes(rows):
    batches = attention.shuffled_epochs(rows, 0, 0, rows)
    epochs = batches.reshape(attention.BATCH, rows)
    assert (np.sort(epochs) == np.arange(rows)).all()
    assert len(np.unique(epochs, axis=0)) == len(epochs)
    np.testing.assert_array_equal(attention.shuffled_epochs(rows, 0, 7, 5), batches[7:12])
    assert (attention.shuffled_epochs(rows, 1, 0, rows) != batches).any()


def test_standardising_uses_the_fit_set_alone(planted):
    tokens = planted[0] * 1e6 + np.arange(1800)[:, None, None] * 1e3
    expected = (tokens - tokens[:900].mean((0, 1))) / tokens[:900].std((0, 1))
    np.testing.assert_allclose(attention.scaled(tokens, 900, True), expected, rtol=1e-3, atol=1e-4)
