"""Which rows a probe learns from and is tested on, in each of its fits."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from jepa_readability.data.factors import is_class
from jepa_readability.data.statistics import Splits, generator
from jepa_readability.runtime.errors import require
from jepa_readability.runtime.options import option

FOLDS = 6
MOST_FOLDED = 20_000  # Rows. Past that, one fold tests enough of them.
DRAWS = 18  # Of the few examples of each class.
_ENOUGH_TO_TEST = 5000
_ENOUGH_TO_VALIDATE = 1000

Pair = tuple[np.ndarray, np.ndarray]


class Fold(NamedTuple):
    """One fit, by row numbers.

    Attributes:
      train: every row that it may learn from.
      test: the rows that it must predict.
      tuning: pairs of rows to fit and rows to validate on, by which it may choose. They divide
        `train`, unless the user brought rows to validate on.
      independent: whether leaving out one training row at a time would do as well as `tuning`.
    """

    train: np.ndarray
    test: np.ndarray
    tuning: Sequence[Pair] = ()
    independent: bool = True

    @classmethod
    def of_splits(cls, splits: Splits, count: int) -> Self:
        """The validation rows are never learned from."""
        train, validation, test = (np.arange(count)[split] for split in splits)
        if not len(validation):
            return cls(train, test)
        return cls(train, test, [(train, validation)], independent=False)

    @classmethod
    def of_parts(
        cls, train: np.ndarray, test: np.ndarray, parts: np.ndarray, groups: np.ndarray
    ) -> Self:
        """The training rows validate by turns, one of their `parts` at a time."""
        own, tuning = parts[train], list[Pair]()
        turns = np.unique(own)
        # From the part after the test's, so that each fold begins with other rows.
        for part in np.roll(turns, -np.searchsorted(turns, parts[test[0]])):
            if len(turns) > 1 and sum(len(rows) for _, rows in tuning) < _ENOUGH_TO_VALIDATE:
                tuning.append((train[own != part], train[own == part]))
        return cls(train, test, tuning, len(np.unique(groups[train])) == len(train))

    def keeping(self, kept: np.ndarray) -> Self:
        """With only the rows for which `kept` is true."""
        tuning = [(fit[kept[fit]], held[kept[held]]) for fit, held in self.tuning]
        return self._replace(
            train=self.train[kept[self.train]],
            test=self.test[kept[self.test]],
            tuning=[pair for pair in tuning if all(map(len, pair))],
        )


def deal(
    groups: np.ndarray, factors: Mapping[str, np.ndarray], rows: np.ndarray, seed: int
) -> np.ndarray:
    """Each example's part. Groups stay whole, and parts are alike in the first factor of classes.

    It follows the examples' `rows` in the user's data, and not the order that they have here.
    """
    in_order = np.argsort(rows)
    _, first, codes = np.unique(groups[in_order], return_index=True, return_inverse=True)
    leaders = in_order[first]
    classes = next((y for y in factors.values() if is_class(y)), np.zeros(len(rows), int))
    luck = generator(seed).permutation(len(rows))[first]
    turns = np.argsort(np.lexsort((luck, classes[leaders])))
    parts = np.empty(len(rows), int)
    parts[in_order] = turns[codes] % max(FOLDS, len(rows) // _ENOUGH_TO_TEST)
    return parts


def cross_validation(
    parts: np.ndarray, groups: np.ndarray, copies: np.ndarray, rows: np.ndarray
) -> list[Fold]:
    """Each part is tested once, by a fit to the other rows, less any `copies` of its own."""
    folds, in_order = [], np.argsort(rows)
    for part in np.unique(parts) if len(parts) <= MOST_FOLDED else [0]:
        test = in_order[parts[in_order] == part]
        train = in_order[~np.isin(copies[in_order], copies[test])]
        require(len(train), "Every training row has a copy that is held out.")
        folds.append(Fold.of_parts(train, test, parts, groups))
    return folds


def few_shot(
    folds: Sequence[Fold], name: str, y: np.ndarray, shots: int, rows: np.ndarray, seed: int
) -> Iterator[Fold]:
    """`DRAWS` fits, each to `shots` of a fold's training rows of each class, and no other label."""
    require(
        is_class(y),
        f"{option('shots')} counts the rows of each class, but {name} is a number. Leave it out, "
        f"or name it in {option('data.classes')}.",
    )
    rng = generator(seed, shots)
    for draw in range(DRAWS):
        fold = folds[draw % len(folds)]
        counts = np.bincount(y[fold.train], minlength=y.max() + 1)
        require(
            counts.min() >= shots,
            f"A class of {name} has only {counts.min()} rows to train on. Lower "
            f"{option('shots')}, or leave that class out.",
        )
        shuffled = rng.permutation(fold.train[np.argsort(rows[fold.train])])
        by_class = shuffled[np.argsort(y[shuffled], kind="stable")]
        firsts = np.cumsum(counts) - counts
        yield Fold(by_class[firsts[:, None] + np.arange(shots)].ravel(), fold.test)
