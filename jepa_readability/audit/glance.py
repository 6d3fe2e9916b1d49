"""The part of the audit that is cheap enough to repeat during training."""

import math
from typing import Any

import numpy as np

from jepa_readability.audit import summaries
from jepa_readability.audit.geometry import allocate, dc_figures, rank_within
from jepa_readability.audit.inputs import Embeddings, is_finite, make_embeddings
from jepa_readability.audit.linalg import covariance, fitting_threads, sample_rows
from jepa_readability.audit.retrieval import ranks
from jepa_readability.audit.verdict import combine, judge, unless_faint, verdict
from jepa_readability.data.arrays import to_numpy

_FIGURES = (
    *("bits", "bits_max", "category_share", "instance_share", "dc_ratio"),
    *("query_rank", "candidate_rank", "standardised_rank", "collapse"),
)
_MOST_SPECTRA = 64


def glance(
    query: Any,
    candidate: Any,
    category: Any = None,
    instance: Any = None,
    *,
    mask: Any = None,
    channel_axis: int | None = None,
) -> dict[str, Any]:
    """The audit's main figures, by the same definitions. It takes arrays as `audit` does.

    Args:
        query: (rows, width), (instances, tokens, width) with the token as the category, or a
            feature map.
        candidate: of the same shape, row-aligned.
        category: names per row.
        instance: names per row.
        mask: 1 for each real token or row, and 0 for padding.
        channel_axis: the axis of the width, as in `audit`.

    Returns:
        `bits`, `bits_max`, the queries' `category_share`, `instance_share` and `dc_ratio`,
        `query_rank`, `candidate_rank`, the lower side's `standardised_rank`, by which the kinds of
        `collapse` are judged, and the retrieval `verdict`. The
        kinds don't change that verdict, since a small healthy model may have a low rank. A share is
        None without its names. With over 64 categories, the two ranks are averaged over a fixed
        sample of 64. If there are under two rows or columns, or a run has diverged, every figure is
        None and the verdict is `undecided`.

    Examples:
      >>> from jepa_readability.audit.glance import glance
      >>> z = np.random.default_rng(0).normal(size=(200, 16))
      >>> glance(z + 0.1 * z[::-1], z)["verdict"]
      'informative'
    """
    undecided = dict.fromkeys(_FIGURES) | {"verdict": "undecided"}
    query, candidate = to_numpy("query", query), to_numpy("candidate", candidate)
    plain = query.shape == candidate.shape and query.ndim in (2, 3) and channel_axis is None
    if plain and min(math.prod(query.shape[:-1]), query.shape[-1]) < 2:
        return undecided
    names = {"category": category, "instance": instance}
    data = make_embeddings(query, candidate, names, mask=mask, channel_axis=channel_axis)
    assert data.query is not None
    sides = (data.query, data.candidate)
    if not all(map(is_finite, sides)):
        return undecided

    with fitting_threads(*data.candidate.shape):
        found = look(data, sample_rows(len(data.candidate)))
        used = [rank_within(side, data.category, most=_MOST_SPECTRA) for side in sides]
    found |= dict(zip(("query_rank", "candidate_rank"), used, strict=True))
    return {key: found[key] for key in (*_FIGURES, "verdict")}


def look(data: Embeddings, asking: np.ndarray, *, on_host: bool = False) -> dict[str, Any]:
    """The retrieval verdict and the kinds of collapse of one finite matrix, or of two.

    The figures are the queries', but `standardised_rank` is that of the lower side.
    """
    sides = [_side(x, data) for x in (data.query, data.candidate) if x is not None]
    own, theirs = sides[0], sides[-1]
    bits = bits_max = None
    pool = 0.0
    if data.query is not None:
        ranked = ranks(data.query, data.candidate, rows=asking, on_host=on_host, **data.names)
        bits, bits_max = summaries.bits(ranked), summaries.bits_max(ranked)
        pool = float(np.median(ranked.pool))
    outcome = verdict(bits, pool, own["shares"], own["dc_energy"], theirs["dc_energy"])
    found = [unless_faint(x) if outcome == "informative" else x["collapse"] for x in (own, theirs)]
    return own | {
        "bits": bits,
        "bits_max": bits_max,
        "category_share": own["shares"].category,
        "instance_share": own["shares"].instance,
        "standardised_rank": min(x["standardised_rank"] for x in sides),
        "collapse": combine(found[0], found[1], outcome),
        "verdict": outcome,
        "sides": sides,
    }


def _side(matrix: np.ndarray, data: Embeddings) -> dict[str, Any]:
    shares, groups = allocate(matrix, **data.names)
    spread = covariance(matrix)
    ratio, energy = dc_figures(spread)
    figures = {"shares": shares, "spread": spread, "dc_ratio": ratio, "dc_energy": energy}
    return judge(matrix, spread, groups, **data.names) | figures
