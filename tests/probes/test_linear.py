import jax
import numpy as np
import pytest
import torch

from experiments.gpu.programs import linear_programs
from experiments.speed import torch_probes
from jepa_readability.data.source import Labels
from jepa_readability.encoders.flax_modules import raw_model
from jepa_readability.showers.linear import LinearProbe, linear_probe
from jepa_readability.showers.score import readability, score
from jepa_readability.showers.source import labels_of, simulate


def test_the_score_of_a_constant_and_of_a_perfect_guess():
    y = np.random.default_rng(0).normal(size=100_001)
    assert readability(y, np.full_like(y, np.median(y))) == 0
    assert readability(y, y) == pytest.approx(0.6745, abs=0.01)


def test_the_interval_resamples_events_and_not_particles():
    y, noise = np.random.default_rng(0).normal(size=(2, 300, 1, 1))
    (single,) = score(y, y + noise / 2, np.ones((300, 1), bool))
    (copied,) = score(y.repeat(9, 1), (y + noise / 2).repeat(9, 1), np.ones((300, 9), bool))
    assert single.low < single.score < single.high and copied == pytest.approx(single)


@pytest.fixture(scope="module")
def planted():
    """z₁ is loud in every token, z₂ is faint, and energy is absent."""
    rng = np.random.default_rng(0)
    tokens = rng.standard_normal((4800, 16, 8), np.float32) * np.float32([0.3, 1e-3, *[0] * 6])
    targets = rng.standard_normal((4800, 1, 3), np.float32)
    tokens += np.pad(targets[..., :2] * np.float32([1, 3e-3]), [(0, 0), (0, 0), (0, 6)])
    tokens[..., 2:] += 3 * rng.standard_normal((16, 6), np.float32)
    position = rng.uniform(-1, 1, (4800, 4, 2)).astype("f")
    return tokens, Labels(rng.random((4800, 4)) < 0.8, position, targets.repeat(4, 1))


def in_float64(tokens, truth):
    data = (torch.tensor(x, dtype=torch.float64) for x in (tokens, truth.position, truth.targets))
    return torch_probes.linear_probe(*data, torch.tensor(truth.mask))


def test_it_matches_a_plain_float64_ridge(planted):
    tokens, truth = planted
    tokens = tokens + 100 + 1e-3 * np.random.default_rng(1).standard_normal(tokens.shape, "f")
    found = [s.score for s in linear_probe(tokens, truth, [0, 0.1]).scores[0].values()]
    np.testing.assert_allclose(found, in_float64(tokens, truth), atol=2e-3)


@pytest.mark.parametrize("strong", [2, 24])
def test_it_reads_a_direction_that_a_float32_gram_matrix_rounds_away(planted, strong):
    _, truth = planted
    rng = np.random.default_rng(2)
    loud = rng.standard_normal((4800, 16, strong)) @ rng.standard_normal((strong, 96)) / strong**0.5
    faint = (truth.targets[:, :1, :1] + 0.3 * rng.standard_normal((4800, 16, 1))) * rng.normal(
        size=96
    )
    tokens = np.float32(loud + 3e-4 * faint)
    found = [s.score for s in linear_probe(tokens, truth, [0]).scores[0].values()]
    np.testing.assert_allclose(found, in_float64(tokens, truth), atol=2e-3)
    assert found[0] > 0.4


def test_noise_tells_a_faint_factor_from_a_loud_one(planted):
    tokens, truth = planted
    reading = linear_probe(tokens, truth, [0, 0.1])
    clean, noisy = ({k: s.score for k, s in reading.scores[n].items()} for n in (0, 0.1))
    assert min(clean["z1"], clean["z2"], noisy["z1"]) > 0.4
    assert max(abs(noisy["z2"]), abs(clean["energy"])) < 0.05
    x = (tokens - tokens.mean(-1, keepdims=True))[:4000] / tokens.std(-1, keepdims=True)[:4000]
    share = x.mean(0).var(0).sum() / x.var((0, 1)).sum()
    assert reading.position_share == pytest.approx(share, abs=1e-3)


def test_only_the_noise_changes_along_the_curve(planted):
    tokens, truth = planted
    # Each token's length now holds the energy, which normalising takes away.
    tokens = tokens * np.exp(0.1 * truth.targets[:, :1, 2:])
    rows = LinearProbe(noise=(0.0, 1e-9)).fit(tokens, truth)
    clean, faint = (row for row in rows if row["target"] == "energy")
    assert clean["score"] > 0.4 and abs(faint["score"]) < 0.05
    assert faint["normalised_score"] == faint["score"]
    assert clean["normalised_score"] == pytest.approx(faint["score"], abs=1e-3)
    assert "normalised_score" not in next(LinearProbe(noise=(0.0,)).fit(tokens, truth))


def test_constant_tokens_score_nothing(planted):
    tokens, truth = planted
    found = linear_probe(np.ones_like(tokens), truth, [0, 0.1]).scores
    assert all(abs(s.score) < 0.05 for scores in found.values() for s in scores.values())


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_shape_is_readable_from_raw_patches_at_the_papers_size():
    events = simulate(12_000)
    truth = labels_of(events.mask, events.xy, events.z, events.energy, 10)

    def shape_score(tokens):
        return linear_probe(tokens, truth, [0]).scores[0]["z1"].score

    raw = raw_model(4).tokens(events.image)
    assert shape_score(raw) >= 0.34
    assert abs(shape_score(np.roll(raw, 1, axis=0))) < 0.02


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_every_product_asks_for_the_highest_precision(platform):
    def products(function, *arguments):
        text = jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
        return ["HIGHEST" in line for line in text.splitlines() if "dot_general" in line]

    found = [p for _, *program in linear_programs((4, 5), [0, 0.1]) for p in products(*program)]
    assert set(found) == {True}
    assert products(lambda x: x.mT @ x, np.ones((9, 5), "f")) == [False]
