"""Known-answer checks of the estimators, run on this machine before they measure anything."""

import functools
from collections.abc import Iterator

import numpy as np

from jepa_readability.audit import retrieval, summaries

_CEILINGS = {3: 0.862, 1_001: 8.531, 20_000: 12.845, 57_903: 14.379}
_Check = tuple[str, float, float, float]  # Name, value, expected and tolerance.


class SelfTestError(RuntimeError):
    """An estimator gave a wrong answer to a known case, so no measurement can be trusted."""


@functools.cache
def self_test() -> tuple[str, ...]:
    """The names of the checks, all passed, or else `SelfTestError`. It runs once per process."""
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
        yield f"the ceiling of a pool of {pool:,}", float(summaries.ceiling(pool)), expected, 5e-4

    # One size for NumPy's path and one for the device's.
    for count, width in ((512, 32), (2048, 64)):
        rows, others = rng.standard_normal((2, count, width), np.float32)
        top, same = float(summaries.ceiling(count)), np.tile(rows[0], (count, 1))
        for name, query, candidate, expected, tolerance in (
            ("perfect", rows, rows, top, 1e-9),
            ("offset", rows + 1000, rows + 1000, top, 1e-9),
            ("random", others, rows, 0, 6 / np.sqrt(count)),
            ("constant", same, same, top - np.log2((count + 1) / 2), 1e-9),
        ):
            value = summaries.bits(retrieval.ranks(query, candidate))
            yield f"{name} retrieval among {count:,}", value, expected, tolerance
