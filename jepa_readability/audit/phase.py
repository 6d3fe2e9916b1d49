"""Rabby and Auer's model of how a category's share of the variance costs bits.

With category vectors u, instance vectors v and noise n, all standard normal:

    candidate = √ρ · u[its category] + √(1 − ρ) · v
    query     = √ρ · mean(u) + √(1 − ρ) · (v + ε n)

The variances of v fall as i^−κ, and all candidates form one pool.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jepa_readability.audit import summaries
from jepa_readability.audit.geometry import TOP
from jepa_readability.audit.linalg import group_means, moments, sample_rows, unit
from jepa_readability.audit.retrieval import Ranks, concatenate, ranks

POOL = 20_000
MATCH = 1.0  # Bits.
_WIDTH = 256
_CATEGORIES = 3
_MOST_NOISE = 100.0


def simulate(
    shares: Iterable[float],
    *,
    kappa: float = 0.0,
    epsilon: float = 0.0,
    pool: int = POOL,
    queries: int = 512,
    seed: int = 0,
) -> Iterator[Ranks]:
    """The ranks at each share ρ, in one draw of the model."""
    rng = np.random.default_rng(seed)
    u = rng.standard_normal((_CATEGORIES, _WIDTH), np.float32)
    variances = np.arange(1.0, _WIDTH + 1) ** -kappa
    v = rng.standard_normal((pool, _WIDTH), np.float32)
    v *= np.sqrt(variances / variances.mean())
    own = u[rng.integers(_CATEGORIES, size=pool)]
    noisy = v[:queries] + epsilon * rng.standard_normal(v[:queries].shape, np.float32)
    for share in shares:
        a, b = float(np.sqrt(share)), float(np.sqrt(1 - share))
        yield ranks(a * u.mean(0) + b * noisy, a * own + b * v, rows=np.arange(len(noisy)))


def predict(shares: Iterable[float], *, draws: int = 4, **model: Any) -> np.ndarray:
    """Bits as (draws, shares), with the options of `simulate`. They vary with the draw of u."""
    shares = list(shares)
    samples = (simulate(shares, seed=seed, **model) for seed in range(draws))
    return np.array([[summaries.bits(r) for r in draw] for draw in samples])


def critical_share(*, draws: int = 4, queries: int = 4000, **model: Any) -> float:
    """ρ*, at which the mean MRR falls below twice chance, by bisection of log(1 − ρ)."""
    low, high = -8.0, 0.0
    for _ in range(8):
        middle = (low + high) / 2
        ranked = concatenate(
            next(simulate([1 - 10**middle], queries=queries, seed=seed, **model))
            for seed in range(draws)
        )
        lost = np.mean(1 / ranked.rank) < 2 * summaries.chance_mrr(ranked.pool).mean()
        low, high = (middle, high) if lost else (low, middle)
    return 1 - 10 ** ((low + high) / 2)


def estimate(
    query: np.ndarray | None, candidate: np.ndarray, category: np.ndarray
) -> tuple[float, float]:
    """κ and ε, from a sample of unit rows less their categories' means.

    κ is minus the log-log slope of the candidates' top 256 eigenvalues. In the model, what is left
    of a query and of its candidate correlate by r = 1/√(1 + ε²), which gives ε. Without queries it
    is 0.
    """
    rows = sample_rows(len(candidate), 8192)
    codes = np.unique(category[rows], return_inverse=True)[1]

    def residuals(matrix: np.ndarray) -> np.ndarray:
        x = unit(matrix[rows])
        x -= x.mean(0)
        return x - np.vstack([means for _, means in group_means(x.__getitem__, codes)])[codes]

    c = residuals(candidate)
    top = np.log(moments(c).eigenvalues[:TOP])
    kappa = float(-np.polyfit(np.log1p(np.arange(len(top))), top, 1)[0]) if len(top) > 1 else 0.0
    if query is None:
        return kappa, 0.0
    q = residuals(query)
    shared, size = np.vdot(q, c), np.linalg.norm(q) * np.linalg.norm(c)
    if shared * _MOST_NOISE <= size:
        return kappa, _MOST_NOISE
    return kappa, float(np.sqrt(max((size / shared) ** 2 - 1, 0)))
