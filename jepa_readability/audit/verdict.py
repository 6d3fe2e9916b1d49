"""The thresholds, fixed in advance, and the verdict that follows from them."""

from typing import NamedTuple

from jepa_readability.audit.variance import Shares
from jepa_readability.data.statistics import ALPHA


class Thresholds(NamedTuple):
    """The first four are Rabby and Auer's (arXiv:2608.20516)."""

    bits: float = 1.0  # Separates failure from capability, for models and controls alike.
    identity_bits: float = 4.0  # Above it, the input of a linear map does hold identity.
    alpha: float = ALPHA
    control_gap: float = 0.001  # A control within this many bits of the model is no control.
    share: float = 0.9  # Of the queries' variance or energy, for a collapse.
    pool: int = 16  # Smaller pools decide nothing.
    dc_ratio: float = 100.0  # Above it, embeddings are nearly constant.
    saturation: float = 0.95  # Of the ceiling. A control above it leaves no room to rank models.
    # Where the usual checks would pass. These only word the explanation.
    probe: float = 0.7  # Balanced accuracy.
    rank: float = 10.0
    cosine: float = 0.9  # Between a query and its own candidate.
    # The kinds of collapse.
    possible_directions: int = 32  # With fewer, a dimensional collapse isn't judged.
    variance: float = 0.99  # A collapse, if the classes or few directions hold this much.
    directions: float = 0.1  # "Few", as a share of the possible directions.
    standardised_rank: float = 3.0  # Under it, the collapse is dimensional.
    shrunken: float = 0.01  # Of the variance within classes. A class with less is a point.
    class_rows: int = 5  # Smaller classes aren't judged.
    dc_energy: float = 0.99  # Above it, a shared mean gets a warning.


THRESHOLDS = Thresholds()


def verdict(bits: float | None, pool: float, shares: Shares, dc_energy: float) -> str:
    """The retrieval verdict: `informative`, `collapsed`, `unmatched` or `undecided`.

    Args:
        bits: None if there was only one matrix.
        pool: the median pool size.
        shares: of the queries, from `variance.shares`.
        dc_energy: of the queries, from `spectra.shared_mean`.
    """
    if bits is None or pool < THRESHOLDS.pool:
        return "undecided"
    if bits >= THRESHOLDS.bits:
        return "informative"
    if shares.constant or max(shares.category or 0, dc_energy) > THRESHOLDS.share:
        return "collapsed"
    return "unmatched"
