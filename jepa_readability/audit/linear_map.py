"""Is identity there to be read? Retrieval through a ridge regression onto the candidates."""

import numpy as np

from jepa_readability.audit.blocks import encode, members, sample_rows
from jepa_readability.audit.frames import Rescaling
from jepa_readability.audit.moments import mean_row
from jepa_readability.audit.probe import held_out
from jepa_readability.audit.retrieval import Ranks, by_category, in_order, pool_ranks
from jepa_readability.audit.similarity import Comparison

_MOST_ROWS = 10_000
_PENALTY = 1e-3  # Of the mean variance.


def mapped_ranks(
    context: np.ndarray,
    candidate: np.ndarray,
    *,
    rows: np.ndarray,
    category: np.ndarray | None = None,
    instance: np.ndarray | None = None,
    seed: int = 0,
) -> Ranks | None:
    """The ranks of those `rows` whose instances the fit didn't see, or None if there are too few.

    Both sides lose their category's mean, and one map serves all categories. The means are part of
    the fit: rows that were centred together sum to zero, so the others would give a test row away.
    """
    count = len(candidate)
    owner, codes = encode(instance, np.arange(count)), encode(category, np.zeros(count))
    test = held_out(owner, seed)
    fit = np.flatnonzero(~test)
    asking = rows[test[rows] & np.isin(codes[rows], codes[fit])]
    if len(fit) < 2 or not len(asking):
        return None
    fit = fit[sample_rows(len(fit), _MOST_ROWS, seed)]
    fitted = [pool[~test[pool]] for pool in members(codes, count)]

    def centred(matrix: np.ndarray, index: np.ndarray) -> np.ndarray:
        present, local = np.unique(codes[index], return_inverse=True)
        means = np.array([mean_row(matrix, fitted[code]) for code in present])
        return matrix[index].astype(np.float64) - means[local]

    x, x_test = np.split(centred(context, np.concatenate([fit, asking])), [len(fit)])
    if len(x) < x.shape[1]:  # The solution lies in the span of the rows.
        basis = np.linalg.qr(x.T)[0]
        x, x_test = x @ basis, x_test @ basis
    gram = x.T @ x
    gram += (_PENALTY * gram.diagonal().mean() or 1) * np.eye(len(gram))
    predicted = x_test @ np.linalg.solve(gram, x.T @ centred(candidate, fit))

    parts = []
    for at, pool in by_category(asking, codes, count):
        # The mean goes back in, so that a prediction of rounding noise is seen to be one.
        mean = mean_row(candidate, fitted[codes[pool[0]]])
        frame = Rescaling(mean, np.zeros((0, len(mean))), np.zeros(0), 1.0)
        comparison = Comparison(predicted[at] + mean, candidate, asking[at], pool, owner, frame)
        parts.append((at, pool_ranks(comparison, owner)))
    return in_order(parts)
