import jax
import numpy as np
import pytest
from scipy import stats

from jepa_readability.simulator import World, profiles, streams
from jepa_readability.simulator.jets import log_gamma
from jepa_readability.simulator.views import sample_truth


@pytest.fixture(scope="module")
def truth():
    keys = streams(jax.random.key(0), np.arange(8000))
    return jax.device_get(jax.jit(jax.vmap(lambda k: sample_truth(k, World())))(keys))


def test_jets_follow_their_distributions(truth):
    jets, _ = truth
    count, total = jets.mask.sum(1), jets.energy.sum(1)
    assert (count.min(), count.max()) == (5, 20)
    assert stats.chisquare(np.bincount(count)[5:]).pvalue > 1e-3
    assert stats.kstest(total, lambda e: (1e-5 - 1 / e) / (1e-5 - 2e-6)).pvalue > 1e-3
    # One share of a Dirichlet(5) over n slots is Beta(5, 5 (n − 1)).
    uniform = stats.beta.cdf(jets.energy[:, 0] / total, 5, 5 * (count - 1))
    assert stats.kstest(uniform, "uniform").pvalue > 1e-3
    apart = (jets.xy[:, 0] - jets.xy[:, 1]).ravel()
    assert stats.kstest(apart, stats.norm(scale=0.7 * 2**0.5).cdf).pvalue > 1e-3
    assert jets.xy[:, 0].var() == pytest.approx(6**2 / 12 + 0.7**2, rel=0.03)
    assert not jets.energy[~jets.mask].any()


@pytest.mark.parametrize("shape", [0.3, 5.0])
def test_gamma_sampler(shape):
    rng = np.random.default_rng(0)
    draws = np.exp(log_gamma(shape, rng.random((9, 20_000)), rng.normal(size=(8, 20_000))))
    assert stats.kstest(draws, stats.gamma(shape).cdf).pvalue > 1e-3


def test_depth_of_the_maximum_matches_the_reference_statistics(truth):
    jets, shapes = truth
    depth = shapes.t_max[jets.mask]
    # The references are from 2,000 events, whose quantiles scatter by about 0.02.
    np.testing.assert_allclose(np.quantile(depth, [0.05, 0.5, 0.95]), [4.89, 6.61, 8.53], atol=0.05)
    assert (depth < 5).mean() == pytest.approx(0.062, abs=0.006)


def test_profiles_match_the_formulas_in_float64():
    energy, (z1, z2) = 20_000.0, (0.7, -1.2)
    log_y, log_e = np.log(energy / 7.43), np.log(energy)
    rho, mean_alpha = 0.705 - 0.023 * log_y, 0.81 + (0.458 + 2.26 / 82) * log_y
    a, b = np.sqrt((1 + rho) / 2), np.sqrt((1 - rho) / 2)
    t_max = (log_y - 0.812) * np.exp((a * z1 + b * z2) / (1.26 * log_y - 1.4))
    alpha = mean_alpha * np.exp((a * z1 - b * z2) / (0.86 * log_y - 0.58))
    beta = (alpha - 1) / t_max
    tau = np.array([2.5, 7.5, 12.5, 17.5]) * beta / alpha * mean_alpha / (mean_alpha - 1)
    q = (0.401 + 0.00187 * 82 - tau) / (1.313 - 0.0686 * log_e)
    tails = np.exp(-2.59 * (tau - 0.645)) + np.exp((0.3585 + 0.0421 * log_e) * (tau - 0.645))
    expected = [
        energy * np.diff(stats.gamma.cdf([0, 5, 10, 15, 20], alpha, scale=1 / beta)),
        0.0251 + 0.00319 * log_e + (0.1162 - 0.000381 * 82) * tau,
        (0.659 - 0.00309 * 82) * tails,
        np.clip((2.632 - 0.00094 * 82) * np.exp(q - np.exp(q)), 0, 1),
    ]
    np.testing.assert_allclose(np.array(_deposits([energy], [[z1, z2]]))[:, 0], expected, rtol=1e-4)


def test_soft_and_extreme_particles_stay_finite():
    energy = np.repeat([0.0, 1.0, 7.43, 30.0, 100.0, 1e9], 3)
    found = np.array(_deposits(energy, np.tile([[-6.0, 6.0], [0, 0], [6, -6]], (6, 1))))
    assert np.isfinite(found).all() and (found >= 0).all()


@jax.jit
def _deposits(energy, z):
    energy, world = jax.numpy.array(energy), World()
    shape = profiles.shape_from_factors(jax.numpy.array(z), energy, world.material)
    return profiles.deposits(energy, shape, world)
