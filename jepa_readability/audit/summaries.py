"""What a set of ranks amounts to: bits, MRR, their chance levels, and their uncertainty."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from jepa_readability.audit.retrieval import Ranks, ranks
from jepa_readability.data.statistics import bootstrap

KEYS = (
    *("bits", "bits_low", "bits_high", "bits_max"),
    *("mrr", "mrr_low", "mrr_high", "mrr_chance", "p_value"),
    *("hits_at_1", "hits_at_10", "median_rank", "margin", "queries", "pool"),
)
"""What `summarise` returns."""
_RESAMPLES = 1000
_NULL_DRAWS = 1999
_CEILINGS = {3: 0.862, 1_001: 8.531, 20_000: 12.845, 57_903: 14.379}
_Check = tuple[str, float, float, float]  # Name, value, expected and tolerance.


class Interval(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float

    def named(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def ceiling(pool: ArrayLike) -> np.ndarray:
    """log₂(N!)/N: the mean log₂ of a uniform rank, and so the bits of perfect retrieval."""
    n = np.asarray(pool, np.float64)
    return special.gammaln(n + 1) / np.log(2) / n


def chance_mrr(pool: ArrayLike) -> np.ndarray:
    """H_N/N: the mean reciprocal of a uniform rank."""
    n = np.asarray(pool, np.float64)
    return (special.digamma(n + 1) + np.euler_gamma) / n


def query_bits(ranks: Ranks) -> np.ndarray:
    """log₂(N!)/N − log₂ rank, per query."""
    return ceiling(ranks.pool) - np.log2(ranks.rank)


def bits(ranks: Ranks) -> float:
    """The bits of identity that the queries recover. Chance is 0."""
    return float(query_bits(ranks).mean())


def bits_max(ranks: Ranks) -> float:
    return float(ceiling(ranks.pool).mean())


def bits_summary(ranks: Ranks, *, seed: int = 0) -> dict[str, float]:
    """The bits, their interval and their ceiling."""
    interval = mean_interval(query_bits(ranks), ranks.instance, seed=seed)
    return interval.named("bits") | {"bits_max": bits_max(ranks)}


def summarise(ranks: Ranks, *, seed: int = 0) -> dict[str, Any]:
    """Every summary, as plain numbers. `pool` is the median, and `_low`, `_high` are intervals."""
    return {
        **bits_summary(ranks, seed=seed),
        **mean_interval(1 / ranks.rank, ranks.instance, seed=seed).named("mrr"),
        "mrr_chance": float(chance_mrr(ranks.pool).mean()),
        "p_value": p_value(ranks, seed=seed),
        "hits_at_1": float(np.mean(ranks.rank <= 1)),
        "hits_at_10": float(np.mean(ranks.rank <= 10)),
        "median_rank": float(np.median(ranks.rank)),
        "margin": float(ranks.margin.mean()),
        "queries": len(ranks.rank),
        "pool": int(np.median(ranks.pool)),
    }


def distribution(ranks: Ranks) -> dict[str, list]:
    """The share of queries at or above each of some ranks, as `found` and by `chance`."""
    levels = np.unique(np.geomspace(1, ranks.pool.max(), 48).round().astype(int))
    return {
        "rank": levels.tolist(),
        "found": [float(np.mean(ranks.rank <= level)) for level in levels],
        "chance": [float(np.minimum(level / ranks.pool, 1).mean()) for level in levels],
    }


def p_value(ranks: Ranks, *, seed: int = 0) -> float:
    """The probability that independent uniform ranks reach this MRR.

    One lucky first place can double a chance MRR, so no normal approximation holds. The null is
    simulated, and Chernoff's upper bound takes over beyond the simulation's reach.
    """
    total = np.sum(1 / ranks.rank)
    sizes, counts = np.unique(ranks.pool, return_counts=True)
    reciprocal = 1 / np.arange(1, sizes[-1] + 1)
    exponents = [
        counts @ (np.log(np.cumsum(np.exp(t * reciprocal))[sizes - 1] / sizes)) - t * total
        for t in np.geomspace(1e-2, 1e2, 24)
    ]
    bound = max(np.exp(min(0, *exponents)), np.finfo(float).tiny)
    if bound < 1 / (_NULL_DRAWS + 1):
        return float(bound)
    rng = np.random.default_rng(seed)
    null = [
        np.sum(1 / np.ceil(ranks.pool * (1 - rng.random(len(ranks.pool)))))
        for _ in range(_NULL_DRAWS)
    ]
    return float((1 + np.sum(np.array(null) >= total * (1 - 1e-12))) / (_NULL_DRAWS + 1))


def mean_interval(values: ArrayLike, instance: ArrayLike, *, seed: int = 0) -> Interval:
    """The mean of per-query `values`, with a percentile interval from resampling instances."""
    values = np.asarray(values, np.float64)
    codes = np.unique(np.asarray(instance), return_inverse=True)[1]
    sums, counts = np.bincount(codes, values), np.bincount(codes)
    ends = bootstrap(lambda at: sums[at].sum() / counts[at].sum(), len(sums), _RESAMPLES, seed)
    return Interval(float(values.mean()), *ends.tolist())


def paired_bootstrap(first: Ranks, second: Ranks, *, seed: int = 0) -> Interval:
    """The bits of `first` less those of `second`, two systems that answered the same queries."""
    if not np.array_equal(first.instance, second.instance):
        raise ValueError("A paired bootstrap needs the same queries in the same order.")
    return mean_interval(query_bits(first) - query_bits(second), first.instance, seed=seed)


class SelfTestError(RuntimeError):
    """An estimator gave a wrong answer to a known case, so no measurement can be trusted.

    Examples:
      >>> issubclass(jr.audit.SelfTestError, jr.InputError)  # No input can cause it.
      False
    """


@functools.cache
def self_test() -> tuple[str, ...]:
    """Tries retrieval on known answers, once per process, and returns the checks' names."""
    checks = list(_checks())
    for name, value, expected, tolerance in checks:
        if not abs(value - expected) <= tolerance:
            raise SelfTestError(
                f"The audit's self-test failed: {name} gave {value:.4g}, not {expected:.4g}. "
                "Nothing was measured. Try JAX_PLATFORMS=cpu, or reinstall JAX and NumPy."
            )
    return tuple(check[0] for check in checks)


def _checks() -> Iterator[_Check]:
    rng = np.random.default_rng(0)
    for pool, expected in _CEILINGS.items():
        yield f"the ceiling of a pool of {pool:,}", float(ceiling(pool)), expected, 5e-4

    # One size for NumPy's path and one for the device's.
    for count, width in ((512, 32), (2048, 64)):
        rows, others = rng.standard_normal((2, count, width), np.float32)
        top, same = float(ceiling(count)), np.tile(rows[0], (count, 1))
        for name, query, candidate, expected, tolerance in (
            ("perfect", rows, rows, top, 1e-9),
            ("offset", rows + 1000, rows + 1000, top, 1e-9),
            ("random", others, rows, 0, 6 / np.sqrt(count)),
            ("constant", same, same, top - np.log2((count + 1) / 2), 1e-9),
        ):
            value = bits(ranks(query, candidate))
            yield f"{name} retrieval among {count:,}", value, expected, tolerance
