import itertools

import numpy as np
import pytest
from scipy import stats

from jepa_readability.audit import summaries
from jepa_readability.audit.retrieval import Ranks, ranks


def given(rank, pool, instance=None):
    rank = np.asarray(rank, float)
    instance = np.arange(len(rank)) if instance is None else instance
    return Ranks(rank, np.broadcast_to(pool, rank.shape), np.zeros(len(rank)), instance)


@pytest.mark.parametrize("pool", [1, 3, 1001, 57_903])
def test_chance_levels_are_means_over_uniform_ranks(pool):
    rank = np.arange(1, pool + 1)
    assert summaries.ceiling(pool) == pytest.approx(np.log2(rank).mean())
    assert summaries.chance_mrr(pool) == pytest.approx((1 / rank).mean())


def test_pools_of_different_sizes_are_averaged_over_queries():
    found = given([1, 1.5, 4, 11], [2, 2, 4, 12])
    top = np.mean([np.log2(np.arange(1, n + 1)).mean() for n in found.pool])
    summary = summaries.summarise(found)
    assert tuple(summary) == summaries.KEYS
    assert summary["bits_max"] == pytest.approx(top)
    assert summary["bits"] == pytest.approx(top - np.log2(1 * 1.5 * 4 * 11) / 4)
    assert summary["mrr"] == pytest.approx((1 + 1 / 1.5 + 1 / 4 + 1 / 11) / 4)
    assert (summary["hits_at_1"], summary["hits_at_10"]) == (0.25, 0.75)
    curve = summaries.distribution(found)
    at = curve["rank"].index(3)
    assert (curve["found"][at], curve["chance"][at]) == (0.5, (1 + 1 + 3 / 4 + 3 / 12) / 4)


@pytest.mark.parametrize("rank", [(1, 2, 1, 3), (2, 3, 4, 2), (5, 5, 7, 9)])
def test_p_value_agrees_with_enumeration(rank):
    pool = (5, 5, 7, 9)
    totals = (1 / np.array(list(itertools.product(*(range(1, n + 1) for n in pool))))).sum(1)
    exact = np.mean(totals >= sum(1 / r for r in rank) - 1e-9)
    error = 3 * np.sqrt(exact * (1 - exact) / 2000)
    assert summaries.p_value(given(rank, pool)) == pytest.approx(exact, abs=error + 1e-9)


def test_tiny_p_values_bound_the_exact_ones():
    # In pools of two, the number of first places is binomial.
    found = summaries.p_value(given([1] * 160 + [2] * 40, 2))
    exact = stats.binom.sf(159, 200, 0.5)
    assert exact <= found < 100 * exact


def test_random_queries_give_no_bits_and_uniform_p_values():
    rng = np.random.default_rng(0)
    found = [ranks(*rng.standard_normal((2, 2000, 8)), rows=np.arange(60)) for _ in range(100)]
    assert abs(np.mean([summaries.bits(f) for f in found])) < 3 * 1.44 / np.sqrt(6000)
    values = [summaries.p_value(f, seed=seed) for seed, f in enumerate(found)]
    assert stats.kstest(values, "uniform").pvalue > 0.01


def test_bootstrap_resamples_instances():
    values = np.random.default_rng(0).exponential(size=200)
    wanted = stats.bootstrap([values], np.mean, method="percentile", random_state=0)
    # Ten copies of each value are no more evidence than one.
    found = summaries.mean_interval(values.repeat(10), np.arange(200).repeat(10))
    assert found.value == pytest.approx(values.mean())
    np.testing.assert_allclose(found[1:], wanted.confidence_interval, atol=0.02)


def test_paired_bootstrap_sees_a_difference_far_below_the_spread():
    rank = np.random.default_rng(0).integers(1, 500, 100)
    found = summaries.paired_bootstrap(given(rank, 1000), given(rank * 1.01, 1000))
    np.testing.assert_allclose(found, np.log2(1.01))
    with pytest.raises(ValueError, match="same queries"):
        summaries.paired_bootstrap(given(rank, 1000), given(rank[:50], 1000))
