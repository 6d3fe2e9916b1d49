"""The part of the audit that is cheap enough to repeat during training."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jepa_readability.audit import summaries
from jepa_readability.audit.blocks import fitting_threads, sample_rows
from jepa_readability.audit.retrieval import ranks
from jepa_readability.audit.spectra import rank_within, shared_mean
from jepa_readability.audit.variance import shares
from jepa_readability.audit.verdict import verdict

_FIGURES = (
    "bits",
    "bits_max",
    "category_share",
    "instance_share",
    "dc_ratio",
    "query_rank",
    "candidate_rank",
)
_MOST_SPECTRA = 64


def glance(
    query: ArrayLike,
    candidate: ArrayLike,
    category: ArrayLike | None = None,
    instance: ArrayLike | None = None,
) -> dict[str, Any]:
    """The audit's main figures and its verdict, by the same definitions.

    Args:
        query: (rows, width), or (instances, tokens, width) with the token as the category.
        candidate: of the same shape, row-aligned.
        category: (rows,) names, for flat rows.
        instance: (rows,) names, for flat rows.

    Returns:
        `bits`, `bits_max`, the queries' `category_share`, `instance_share` and `dc_ratio`,
        `query_rank`, `candidate_rank` and `verdict`. A share is None without its names. With over
        64 categories, the two ranks are averaged over a fixed sample of 64. If there are no rows,
        or a run has diverged, every figure is None and the verdict is `undecided`.
    """
    queries, candidates = np.asarray(query), np.asarray(candidate)
    if queries.shape != candidates.shape:
        raise ValueError(f"Queries are {queries.shape}, but candidates {candidates.shape}.")
    if not (queries.size and np.isfinite(queries).all() and np.isfinite(candidates).all()):
        return dict.fromkeys(_FIGURES) | {"verdict": "undecided"}
    width = queries.shape[-1]
    if queries.ndim == 3:
        instance, category = np.indices(queries.shape[:2]).reshape(2, -1)
        queries, candidates = queries.reshape(-1, width), candidates.reshape(-1, width)

    with fitting_threads(len(queries), width):
        rows = sample_rows(len(queries))
        ranked = ranks(queries, candidates, rows=rows, category=category, instance=instance)
        spread = shares(queries, category=category, instance=instance)
        ratio, energy = shared_mean(queries)
        used = [rank_within(side, category, most=_MOST_SPECTRA) for side in (queries, candidates)]
    bits = summaries.bits(ranked)
    figures = (bits, summaries.bits_max(ranked), spread.category, spread.instance, ratio, *used)
    outcome = verdict(bits, float(np.median(ranked.pool)), spread, energy)
    return dict(zip(_FIGURES, figures, strict=True)) | {"verdict": outcome}
