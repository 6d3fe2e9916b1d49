"""The thresholds, fixed in advance, and the verdict and kinds of collapse that follow."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jepa_readability.audit.geometry import (
    Groups,
    NoiseFloor,
    Shares,
    dc_figures,
    effective_rank,
    group_variances,
    noise_floor,
    spectra,
    within,
)
from jepa_readability.audit.inputs import is_finite, make_embeddings
from jepa_readability.audit.linalg import Covariance, covariance, fitting_threads
from jepa_readability.audit.unusual_rows import crowded_points, outliers
from jepa_readability.data.statistics import ALPHA
from jepa_readability.runtime.errors import require

KINDS = ("complete", "dimensional", "category", "instance", "cluster")


class Thresholds(NamedTuple):
    """The first four are Rabby and Auer's (arXiv:2608.20516)."""

    bits: float = 1.0  # Separates failure from capability, for models and controls alike.
    identity_bits: float = 4.0  # Above it, the input of a linear map does hold identity.
    alpha: float = ALPHA
    control_gap: float = 0.001  # A control within this many bits of the model is no control.
    share: float = 0.9  # Of the queries' variance or energy, for a collapse.
    narrower: float = 0.25  # A shared mean counts if it leaves this much of the candidates' rest.
    pool: int = 16  # Smaller pools decide nothing.
    dc_ratio: float = 100.0  # Above it, embeddings are nearly constant.
    saturation: float = 0.95  # Of the ceiling. A control above it leaves no room to rank models.
    # Where the usual checks would pass. These only word the explanation.
    probe: float = 0.7  # Balanced accuracy.
    rank: float = 10.0
    cosine: float = 0.9  # Between a query and its own candidate.
    # The kinds of collapse.
    possible_directions: int = 4  # With fewer, a dimensional collapse isn't judged.
    variance: float = 0.99  # A collapse, if the classes or few directions hold this much.
    directions: float = 0.1  # "Few", as a share of the width, up to half of those possible.
    standardised_rank: float = 3.0  # Under it, and 1 + a 16th of the directions: dimensional.
    spike: float = 1.5  # Times the largest eigenvalue of pure noise.
    spike_share: float = 0.5  # Of the variance. Few spikes with more, over a flat rest, collapse.
    flat: float = 1.3  # The most that a flat rest's spread is, over that of pure noise.
    cliff: float = 3.0  # The last spike over the next eigenvalue, where the spikes are many.
    within_instances: float = 0.05  # Of the variance. With less, tokens or steps are one point.
    crowd: int = 10  # Rows of other instances at a row's own point,
    crowded: float = 0.5  # for over this share of the rows, are a cluster collapse.
    shrunken: float = 0.01  # Of the variance within classes. A class with less is a point.
    class_rows: int = 5  # Smaller classes aren't judged.
    dc_energy: float = 0.99  # Above it, a shared mean gets a warning.


class SequenceThresholds(NamedTuple):
    slow_skill: float = 0.5  # An episode is no point if what little changes is predicted so well.
    gain: float = 0.02  # In squared error. Less is no skill, and no use of the action.


THRESHOLDS, OF_SEQUENCES = Thresholds(), SequenceThresholds()


def verdict(
    bits: float | None, pool: float, shares: Shares, dc_energy: float, of_candidates: float
) -> str:
    """The retrieval verdict: `informative`, `collapsed`, `unmatched` or `undecided`.

    Args:
        bits: None if there was only one matrix.
        pool: the median pool size.
        shares: of the queries, from `geometry.shares`.
        dc_energy: of the queries, from `geometry.shared_mean`.
        of_candidates: theirs. Healthy embeddings may have any mean, so long as both sides do.
    """
    if bits is None or pool < THRESHOLDS.pool:
        return "undecided"
    if bits >= THRESHOLDS.bits:
        return "informative"
    narrower = 1 - dc_energy < THRESHOLDS.narrower * (1 - of_candidates)
    mean_share = dc_energy if narrower else 0
    if shares.constant or max(shares.category or 0, mean_share) > THRESHOLDS.share:
        return "collapsed"
    return "unmatched"


def collapse_figures(embeddings: Any, label: Any = None) -> dict[str, Any]:
    """The kinds of collapse in one matrix and their figures, for the cost of one covariance.

    Args:
        embeddings: (rows, width), or tokens or a feature map, from NumPy, JAX or PyTorch.
        label: (rows,) classes, which are tested for a category collapse.

    Returns:
        What `audit` reports for one side: `collapse`, a list of kinds; `standardised_rank`;
        `directions` that hold 99% of the standardised variance, of `possible_directions`;
        `pooled_rank`, `rankme`, `alpha_req`, `dc_ratio` and `dc_energy`; the number of `outliers`;
        and in a cluster collapse, its `points`.

    Raises:
        InputError: for NaN, infinity or a shape that can't be audited.

    Examples:
      >>> z = np.random.default_rng(0).normal(size=(200, 16))
      >>> jr.audit.collapse_figures(z)["collapse"]
      []
    """
    data = make_embeddings(None, embeddings, {"label": label})
    rows = data.candidate
    require(is_finite(rows), "The embeddings hold NaN or infinity. Look for a diverged run.")
    with fitting_threads(*rows.shape):
        spread = covariance(rows)
        groups = group_variances(rows, **data.names, label=data.label)
        figures = judge(rows, spread, groups, **data.names)
        return figures | spectra(spread, spread.moments(axes=True))


def judge(
    matrix: np.ndarray,
    spread: Covariance,
    groups: Mapping[str, Groups],
    category: np.ndarray | None,
    instance: np.ndarray | None,
) -> dict[str, Any]:
    """One matrix's `collapse` and its figures, given its covariance and its `group_variances`.

    Outliers would pass for the only direction that varies, so the others are judged without them.
    Tokens' positions add directions that say nothing of the input, so the directions are counted
    within categories too, and the worse count stands.
    """
    t, kept = THRESHOLDS, np.flatnonzero(~outliers(matrix))
    if len(kept) < len(matrix):
        spread = covariance(matrix, kept)
    inner = within(matrix, kept, spread, category)
    views = [_directions(x) for x in (spread, inner) if x is not None]
    few, figures = min(views, key=lambda view: (not view[0], view[1]["standardised_rank"]))
    figures |= {"outliers": len(matrix) - len(kept), "points": None}
    pooled = views[0][1]
    noise = pooled["flat"] and not pooled["spikes"] and dc_figures(spread)[0] > t.dc_ratio
    if spread.constant or noise:
        return {"collapse": ["complete"], **figures}

    classes = [groups[role] for role in ("category", "label") if role in groups]
    # Without positions, an instance's rows are its views, which ought to agree.
    has_tokens = category is not None and category.max() > 0 and "instance" in groups
    present = {
        "dimensional": few,
        # A single category that is a point may be one by design, as a start token is.
        "category": any(map(are_points, classes))
        or ("label" in groups and len(shrunken(groups["label"]))),
        "instance": has_tokens and are_points(groups["instance"], 1 - t.within_instances),
    }
    points = (
        None if present["category"] else crowded_points(matrix, kept, instance, t.crowd, t.crowded)
    )
    if points:
        present["cluster"], figures["points"] = True, points._asdict()
    return {"collapse": [kind for kind in present if present[kind]], **figures}


def few_directions(width: int, possible: int) -> float:
    """Fewer rows than columns cap the count, but a spectrum that ends well before that does end."""
    return min(THRESHOLDS.directions * width, possible / 2)


def rank_limit(possible: int) -> float:
    return min(THRESHOLDS.standardised_rank, 1 + possible / 16)


def _directions(spread: Covariance) -> tuple[bool, dict[str, Any]]:
    """Whether the rows use few directions, and the figures that say so."""
    t, spectrum = THRESHOLDS, spread.standardised()
    rank = effective_rank(spectrum)
    possible = min(len(spread.mean), spread.rows - spread.categories)
    directions, floor = 0, NoiseFloor(0, 0.0, 1.0, 1.0)
    if len(spectrum):
        directions = int(np.sum(np.cumsum(spectrum) / spectrum.sum() < t.variance) + 1)
        floor = noise_floor(spread, spread.moments().eigenvalues, t.spike)
    flat, few = floor.rest <= t.flat, few_directions(len(spread.mean), possible)
    # On few rows any tail looks flat, so many spikes must also stand clear of it.
    most = max(few if floor.cliff > t.cliff else t.directions * possible, min(3, possible / 4))
    spiked = flat and floor.spikes <= most and floor.share > t.spike_share
    low = directions <= few or rank < rank_limit(possible) or spiked
    figures = {"standardised_rank": rank, "directions": directions, "possible_directions": possible}
    figures |= {"spikes": floor.spikes, "spike_share": floor.share, "flat": flat, "spiked": spiked}
    return low and possible >= t.possible_directions, figures


def unless_faint(side: Mapping[str, Any]) -> list[str]:
    """A side's kinds, once retrieval has shown that its faint differences are not noise."""
    return [] if side["collapse"] == ["complete"] and side["directions"] else side["collapse"]


def are_points(classes: Groups, share: float = THRESHOLDS.variance) -> bool:
    """Whether the classes take nearly all the variance, and not just because most have one row."""
    return bool(classes.share > share and classes.counts.mean() >= 2)


def shrunken(classes: Groups) -> np.ndarray:
    """The codes of the classes that have shrunk to a point while others have not."""
    freedom = classes.counts - 1
    if classes.constant or are_points(classes) or not freedom.any():
        return np.zeros(0, int)
    small = classes.within < THRESHOLDS.shrunken * freedom * classes.within.sum() / freedom.sum()
    return np.flatnonzero(small & (classes.counts >= THRESHOLDS.class_rows))


def combine(query: Sequence[str], candidate: Sequence[str], retrieval_verdict: str) -> list[str]:
    """The kinds of either side, and `category` where retrieval shows queries that know no more."""
    present = {*query, *candidate}
    if retrieval_verdict == "collapsed" and "complete" not in query:
        present.add("category")
    return [kind for kind in KINDS if kind in present]


def verdict_word(verdict: str, kinds: object = None) -> str:
    """The retrieval verdict in a study, with the kinds of collapse if a list of them was logged."""
    return f"{verdict} ({', '.join(kinds)})" if isinstance(kinds, list) and kinds else verdict
