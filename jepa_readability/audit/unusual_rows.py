"""What a covariance can't show: a few rows that dwarf the others, and many rows at one point."""

from typing import NamedTuple

import numpy as np

from jepa_readability.audit.linalg import lengths, mean_row, sample_rows, spans, widen

_LONG, _FAR = 2.0, 4.0  # An outlier's length and distance from the others, over their medians.
_MOST_OUTLIERS = 0.2  # Of the rows.
_LEAST_SWAY = 0.2  # Of the squared distances. Outliers with less mislead no rule.
_NEAR = 0.05  # Of the root mean square distance between rows.
_CLEARING = 3.0  # Hardly any row lies between `_NEAR` and this many times as far from a point.
_SEARCHED, _ASKING, _SKETCH = 8192, 128, 32


def outliers(matrix: np.ndarray) -> np.ndarray:
    """Marks the rows that are far longer than the others, such as a Transformer's sink tokens."""

    def distances(centre: np.ndarray | int) -> np.ndarray:
        return np.concatenate([lengths(widen(matrix[x]) - centre) for x in spans(len(matrix))])

    length, none = distances(0), np.zeros(len(matrix), bool)
    long = length > _LONG * np.median(length)
    if not long.any():
        return none
    distance = distances(mean_row(matrix, np.flatnonzero(~long)))
    usual = np.median(distance)
    found = long & (distance > _FAR * usual)
    sways = np.square(distance[found]).sum() > _LEAST_SWAY * np.square(distance).sum()
    # Beside rows that are equal, those that differ are all that is left of the embedding.
    others_vary = usual > 1e-3 * np.median(length)
    return found if sways and others_vary and found.mean() <= _MOST_OUTLIERS else none


class Points(NamedTuple):
    """Of a sample of the rows."""

    rows: int
    distinct: int
    largest: int  # The rows at the commonest point.


def crowded_points(
    matrix: np.ndarray, kept: np.ndarray, instance: np.ndarray | None, crowd: int, share: float
) -> Points | None:
    """The points, if over `share` of the `kept` rows each meet `crowd` of other instances at one.

    A point has a clearing around it, so close neighbours on a curve or a surface are none.
    """
    index = kept[sample_rows(len(kept), _SEARCHED)]
    owner = index if instance is None else instance[index]
    rows = widen(matrix[index])
    rows = rows - rows.mean(0)
    if rows.shape[1] > _SKETCH:
        rows = rows @ np.random.default_rng(0).standard_normal((rows.shape[1], _SKETCH), np.float32)
    rows = (rows / (np.abs(rows).max() or 1)).astype(np.float32)
    squares = np.vecdot(rows, rows)
    near = _NEAR**2 * 2 * squares.mean()

    def apart(asking: np.ndarray | slice) -> np.ndarray:
        return squares[asking, None] + squares - 2 * rows[asking] @ rows.T

    asking = sample_rows(len(index), _ASKING)
    distance = np.where(owner[asking, None] == owner, np.inf, apart(asking))
    inside, around = ((distance <= limit).sum(1) for limit in (near, _CLEARING**2 * near))
    if np.mean((inside >= crowd) & (inside >= 0.9 * around)) <= share:
        return None
    sizes = np.concatenate([(apart(span) <= near).sum(1) for span in spans(len(index), 512)])
    return Points(len(index), round(np.sum(1 / sizes.clip(1))), int(sizes.max()))
