"""The kinds of collapse that one matrix can show: complete, dimensional and category."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jepa_readability.audit.bank import is_finite, make_bank
from jepa_readability.audit.blocks import fitting_threads
from jepa_readability.audit.moments import Covariance, covariance
from jepa_readability.audit.spectra import effective_rank, spectra
from jepa_readability.audit.variance import Groups, split_variance
from jepa_readability.audit.verdict import THRESHOLDS
from jepa_readability.runtime.errors import require

KINDS = ("complete", "dimensional", "category")


def collapse_figures(embeddings: Any, label: Any = None) -> dict[str, Any]:
    """The kinds of collapse in one matrix and their figures, for the cost of one covariance.

    Args:
        embeddings: (rows, width), or tokens or a feature map, from NumPy, JAX or PyTorch.
        label: (rows,) classes, which are tested for a category collapse.

    Returns:
        What `audit` reports for one side: `collapse`, a list of kinds; `standardised_rank`;
        `directions` that hold 99% of the standardised variance, of `possible_directions`;
        `pooled_rank`, `rankme`, `alpha_req`, `dc_ratio` and `dc_energy`.

    Raises:
        InputError: for NaN, infinity or a shape that can't be audited.
    """
    bank = make_bank(None, embeddings, {"label": label})
    rows = bank.candidate
    require(is_finite(rows), "The embeddings hold NaN or infinity. Look for a diverged run.")
    with fitting_threads(*rows.shape):
        spread = covariance(rows)
        groups = {
            role: split_variance(rows, codes)
            for role, codes in (("category", bank.category), ("label", bank.label))
            if codes is not None and codes.max() >= 0
        }
        return judge(spread, groups) | spectra(spread, spread.moments(axes=True))


def judge(spread: Covariance, groups: Mapping[str, Groups]) -> dict[str, Any]:
    """One matrix's `collapse`, and its directions. `groups` may have a category and a label."""
    spectrum = spread.standardised()
    held = np.cumsum(spectrum) / spectrum.sum()
    rank, possible = effective_rank(spectrum), min(len(spread.mean), spread.rows - 1)
    directions = int(np.sum(held < THRESHOLDS.variance) + 1) if len(held) else 0
    few = directions <= THRESHOLDS.directions * possible or rank < THRESHOLDS.standardised_rank
    classes = [groups[role] for role in ("category", "label") if role in groups]
    present = {
        "dimensional": few and possible >= THRESHOLDS.possible_directions,
        # A single category that is a point may be one by design, as a start token is.
        "category": any(map(are_points, classes))
        or ("label" in groups and len(shrunken(groups["label"]))),
    }
    return {
        "collapse": ["complete"] if spread.constant else [k for k in present if present[k]],
        "standardised_rank": rank,
        "directions": directions,
        "possible_directions": possible,
    }


def are_points(classes: Groups) -> bool:
    """Whether the classes take nearly all the variance, and not just because most have one row."""
    return bool(classes.share > THRESHOLDS.variance and classes.counts.mean() >= 2)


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
