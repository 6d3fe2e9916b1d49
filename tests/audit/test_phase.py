import numpy as np
import pytest

from jepa_readability.audit import phase, summaries


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_published_figures_lie_within_the_spread_over_draws():
    assert phase.predict([0.5], draws=1) == pytest.approx(12.845, abs=5e-4)
    plain = phase.predict([0.9, 0.99, 0.999], draws=16)
    measured = phase.predict([0.9961], kappa=0.942, epsilon=1.515, draws=16)
    bits, published = np.hstack([plain, measured]), [12.2, 3.83, 0.84, 1.80]
    assert ((bits.min(0) < published) & (published < bits.max(0))).all()
    np.testing.assert_allclose(bits.mean(0), published, atol=phase.MATCH)


def test_mrr_crosses_twice_chance_at_the_critical_share():
    size = {"pool": 300, "queries": 300}
    rest = 1 - phase.critical_share(draws=2, **size)
    before, after = phase.simulate([1 - 5 * rest, 1 - rest / 5], seed=9, **size)
    assert np.mean(1 / before.rank) > 2 * summaries.chance_mrr(300) > np.mean(1 / after.rank)


def test_estimate_recovers_kappa_and_epsilon():
    rng = np.random.default_rng(0)
    variances = np.arange(1.0, 65) ** -0.9
    v = rng.standard_normal((4000, 64)) * np.sqrt(variances / variances.mean())
    category = rng.integers(3, size=4000)
    centre = 15 * rng.standard_normal((3, 64))[category]
    query = centre + v + 1.5 * rng.standard_normal(v.shape)
    assert phase.estimate(query, centre + v, category) == pytest.approx((0.9, 1.5), abs=0.05)
