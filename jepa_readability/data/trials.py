"""Quick readings of a factor from a sketch of the rows, which settle how the data are understood.

No score that we report comes from here.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from jepa_readability.data.sketches import squared_distances
from jepa_readability.data.statistics import generator

_MOST_ROWS = 3000
_NEIGHBOURS = 3
_PENALTIES = (1e-4, 1e-1, 10)  # In units of the columns' mean variance.


def sample(levels: np.ndarray, most_each: int) -> np.ndarray:
    """Rows in their order, taken a level at a time, so that each keeps some of its fellows."""
    if len(levels) <= _MOST_ROWS:
        return np.arange(len(levels))
    rng = generator()
    _, codes = np.unique(levels, return_inverse=True)
    turns = rng.permutation(codes.max() + 1)[codes]
    order = np.lexsort((rng.random(len(levels)), turns))
    places = np.arange(len(order)) - np.searchsorted(turns[order], turns[order])
    return np.sort(order[places < most_each][:_MOST_ROWS])


class Trial(NamedTuple):
    """Some rows of a sketch."""

    x: np.ndarray
    distances: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray) -> Self:
        return cls(x - x.mean(0, np.float64), squared_distances(x).astype(np.float32))

    def nearest(self, groups: np.ndarray) -> np.ndarray:
        """Each row's nearest in another group."""
        return np.where(groups == groups[:, None], np.inf, self.distances).argmin(1)

    def merits(self, y: np.ndarray, parts: np.ndarray) -> np.ndarray:
        """Each row's part in R² or accuracy, when its part is held out.

        It is that of the best of a few ridge regressions and the nearest neighbours.
        """
        is_number = y.dtype.kind == "f"
        if is_number:
            y = (y - y.mean()) / (np.ptp(y) or 1)
            targets = sparse.csr_array(y[:, None])
        else:
            targets = sparse.eye_array(y.max() + 1, format="csr")[y]
        guesses = np.zeros((1 + len(_PENALTIES), len(y)))
        for part in np.unique(parts) if np.ptp(parts) else ():
            test, train = np.flatnonzero(parts == part), np.flatnonzero(parts != part)
            outputs = self._outputs(targets[train], train, test)
            guesses[:, test] = outputs[..., 0] if is_number else outputs.argmax(2)
        merits = 1 - np.square(guesses - y) / (y.var() or 1) if is_number else 1.0 * (guesses == y)
        return merits[merits.mean(1).argmax()]

    def _outputs(self, y: sparse.csr_array, train: np.ndarray, test: np.ndarray) -> np.ndarray:
        count = min(_NEIGHBOURS, len(train) - 1) or 1
        near = np.argpartition(self.distances[np.ix_(test, train)], count - 1)[:, :count]
        outputs = [sum(y[column].toarray() for column in near.T) / count]

        centre = self.x[train].mean(0)
        known, asked = self.x[train] - centre, self.x[test] - centre
        gram, products = known.T @ known, (y.T @ known).T
        unit = np.eye(len(gram)) * (gram.diagonal().mean() or 1)
        for penalty in _PENALTIES:
            outputs.append(asked @ np.linalg.solve(gram + penalty * unit, products) + y.mean(0))
        return np.stack(outputs)


class Evidence(NamedTuple):
    """What the rows' features say of a column's values.

    Attributes:
      sketches: (rows, width), one for each encoder.
      groups: each row's code. A row of its own group is no evidence about a row.
    """

    sketches: list[np.ndarray]
    groups: np.ndarray

    def shows_classes(self, values: np.ndarray) -> bool | None:
        """Whether whole numbers are codes of classes or a quantity, or None if nothing shows it.

        A quantity can be read at values that were held out. The rows of a class lie together, and
        no nearer to the next code's than to any other's.
        """
        known = np.flatnonzero(~np.isnan(values))
        rows = known[sample(values[known], max(_MOST_ROWS // len(np.unique(values[known])), 5))]
        _, codes, counts = np.unique(values[rows], return_inverse=True, return_counts=True)
        shares = counts / len(rows)
        same_by_chance, next_by_chance = shares @ shares, 2 * shares[1:] @ shares[:-1]
        for sketch in self.sketches:
            trial = Trial.of(sketch[rows])
            between = trial.merits(values[rows], codes % 6)
            steps = np.abs(codes - codes[trial.nearest(self.groups[rows])])
            same, beside = np.mean(steps == 0), np.mean(steps == 1)
            is_common = same > same_by_chance + 0.15
            stands_apart = same / same_by_chance > 3 * beside / next_by_chance
            if between.mean() > 0.9:
                return False
            if is_common and stands_apart:
                return True
            if between.mean() > 0.1 + 3 * between.std() / np.sqrt(len(rows)):
                return False
        return None

    def sets_apart(self, marked: np.ndarray) -> bool:
        """Whether the `marked` rows lie together, as a class's do and unlabelled ones don't."""
        rows = sample(marked, _MOST_ROWS // 2)
        marked = marked[rows]
        if min(marked.sum(), (~marked).sum()) < 10:
            return False
        for sketch in self.sketches:
            is_near_one = marked[Trial.of(sketch[rows]).nearest(self.groups[rows])]
            if is_near_one[marked].mean() - is_near_one[~marked].mean() > 0.6:
                return True
        return False
