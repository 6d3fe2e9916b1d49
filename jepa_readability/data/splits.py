"""Which rows train, validate and test. Equal rows, and the rows of a group, stay together."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from jepa_readability.data.factors import Factors, is_class, is_known
from jepa_readability.data.statistics import Splits
from jepa_readability.formats.names import (
    BLANKS,
)
from jepa_readability.runtime.errors import list_names, require
from jepa_readability.runtime.options import option

NONE = "none"
FEWEST_GROUPS = 12
MOST_ROWS = 100_000  # Of embeddings, that are probed unless the user says otherwise.
_MOST_HELD_OUT = 2000


def row_hashes(rows: Iterable[np.ndarray]) -> np.ndarray:
    """Equal for equal rows, in any process."""
    digests = (hashlib.sha256(row.tobytes()).digest()[:8] for row in rows)
    return np.frombuffer(b"".join(digests), "<i8")


def rounded_hashes(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """Equal also for embeddings that differ by rounding, as one image's do from batch to batch."""
    sketches, directions = [], None
    for block in blocks:
        rows = np.asarray(block, np.float64).reshape(len(block), -1)
        if directions is None:
            directions = np.random.default_rng(0).standard_normal((rows.shape[1], 8))
            spreads = rows.std(0)
            if spreads.any():  # So that a column in large units doesn't round the others away.
                directions /= np.maximum(spreads / np.median(spreads[spreads > 0]), 1)[:, None]
        sketches.append(rows @ directions)
    sketch = np.concatenate(sketches)
    spread = np.median(np.abs(sketch - np.median(sketch, 0))) or sketch.std(0).mean()
    cell = max(1e-3 * spread, 1e-12 * np.abs(sketch).max(), 1e-300)
    return row_hashes(np.floor(sketch / cell + 0.5) + 0.0)


def is_blank(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "U":
        return np.isin(np.strings.lower(values), BLANKS)
    return values != values  # NaN, in numbers of any type.


def linked(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Codes from 0 that join any rows which share a value of one column. Blanks join nothing."""
    count, edges, start = len(columns[0]), [], len(columns[0])
    for column in columns:
        levels, codes = np.unique(column, return_inverse=True)
        rows = np.flatnonzero(~is_blank(levels)[codes])
        edges.append((rows, start + codes[rows]))
        start += len(levels)
    return joined(np.concatenate(edges, 1), start)[:count]


def joined(pairs: np.ndarray, count: int) -> np.ndarray:
    """Codes from 0 for `count` items, equal for those that the `pairs` (2, pairs) connect."""
    graph = sparse.coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), (count, count))
    return csgraph.connected_components(graph, directed=False)[1]


def find_groups(columns: Sequence[np.ndarray], hashes: np.ndarray) -> np.ndarray:
    """Each row's group: by the `columns` and equal rows, unless those would join most rows."""
    groups = linked([*columns, hashes])
    too_few = groups.max() + 1 < FEWEST_GROUPS
    too_large = 6 * np.bincount(groups).max() > len(groups)
    if columns and (too_few or too_large):
        return linked(columns)  # Such as a blank image that every patient has.
    return groups


def without_copies(rows: np.ndarray, held_out: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    return rows[~np.isin(hashes[rows], hashes[held_out])]


def _shuffled(groups: np.ndarray, rows: np.ndarray, parts: int) -> list[np.ndarray]:
    """Shuffled `rows`, as held-out `parts` of a sixth of the groups each, and then the rest."""
    _, codes, sizes = np.unique(groups[rows], return_inverse=True, return_counts=True)
    # A group's turn is that of its lowest row, so that large groups come no sooner.
    lowest = np.full(len(sizes), len(groups))
    np.minimum.at(lowest, codes, rows)
    place = np.empty(len(groups), int)
    place[rows] = np.arange(len(rows))
    turn = np.argsort(np.lexsort((place[lowest], 6 * sizes > len(rows))))
    part = np.minimum(turn // max(min(len(sizes) // 6, _MOST_HELD_OUT), 1), parts)[codes]
    return [rows[part == index] for index in range(parts + 1)]


class Division(NamedTuple):
    splits: Splits  # Of row numbers, each in random order.
    groups: np.ndarray  # Each row's code. Intervals resample these.
    copies: np.ndarray  # Each row's code, equal for rows that are copies of each other.
    dropped: int = 0  # How many rows are left out, since a copy is held out.
    own_test: bool = False  # Whether the user chose the test rows,
    own_validation: bool = False  # and those to validate on.


class Grouping(NamedTuple):
    """What the user's columns say about splitting the rows.

    Attributes:
      columns: by name, those whose equal values keep rows in one split.
      sides: for each row, 0 to train, 1 to validate and 2 to test, if the user says. Others
        are left out.
      lenient: whether to split row by row if there are too few groups.
    """

    columns: Mapping[str, np.ndarray]
    sides: np.ndarray | None = None
    lenient: bool = False


def divide(
    hashes: np.ndarray,
    grouping: Grouping,
    factors: Factors,
    most: int | None = None,
    seed: int = 0,
    embedded: bool = False,
) -> Division:
    """The one rule for splits. It takes at most `most` rows, and all of a given test split.

    Rows with equal `hashes` are copies. If `embedded`, an encoder may have made them equal.
    """
    count = len(hashes)
    order = np.random.default_rng(seed).permutation(count).astype(np.int32)
    if not np.ptp(hashes):  # Constant rows can't leak.
        hashes = np.arange(count)
    groups = find_groups(list(grouping.columns.values()), hashes)
    if grouping.lenient and groups.max() + 1 < FEWEST_GROUPS:
        hashes = groups = np.arange(count)

    if grouping.sides is not None and not grouping.sides.max():  # They only leave rows out.
        order, grouping = order[grouping.sides[order] == 0], grouping._replace(sides=None)
    if grouping.sides is None:
        _require_enough(groups[order], list(grouping.columns))
        test, validation, train = _shuffled(groups, order[:most], 2)
        only_copies_group = not grouping.columns and groups.max() + 1 < count
        if embedded and only_copies_group and (name := _unseen_factor(factors, train, test)):
            require(
                grouping.lenient,
                f"The rows of each class of {name} are equal, so no probe can be tested on a class "
                "that it has seen. If they come from different inputs, give "
                f"{option('data.group', NONE)}.",
            )
            return divide(np.arange(count), grouping, factors, most, seed)
    else:
        train, validation, test = _as_given(grouping, factors, groups, order)
        train = train[:most]

    chosen = len(train) + len(validation)
    validation = without_copies(validation, test, hashes)
    train = without_copies(train, np.concatenate([validation, test]), hashes)
    require(len(train) and len(validation), "Every training row has a copy that is held out.")
    dropped, sides = chosen - len(train) - len(validation), grouping.sides
    own_validation = sides is not None and bool(sides[validation[0]] == 1)
    splits = Splits(train, validation, test)
    return Division(splits, groups, hashes, dropped, sides is not None, own_validation)


def _unseen_factor(factors: Factors, train: np.ndarray, test: np.ndarray) -> str | None:
    """A factor none of whose classes in the test rows occurs in training."""
    for name, y in factors.items():
        tested = y[test][is_known(y[test])]
        if is_class(y) and len(tested) and not np.isin(tested, y[train]).any():
            return name
    return None


def _require_enough(groups: np.ndarray, names: list[str]) -> None:
    what = f"groups by {list_names(names)}" if names else "distinct rows"
    count = len(np.unique(groups))
    require(
        count >= FEWEST_GROUPS,
        f"There are only {count} {what}, and holding some out needs {FEWEST_GROUPS}. "
        f"Give {option('data.split')}, or {option('data.group', NONE)} to split them anyway.",
    )


def _as_given(
    grouping: Grouping, factors: Factors, groups: np.ndarray, order: np.ndarray
) -> Splits:
    assert grouping.sides is not None
    train, validation, test = (order[grouping.sides[order] == side] for side in range(3))
    has_labels = not factors or any(is_known(y[test]).any() for y in factors.values())
    if not (len(test) and has_labels):
        # As in ImageNet, whose figures are of its validation split.
        test = validation
        validation = validation[:0]
    require(len(test), f"No held-out row has a label. Give {option('data.split', NONE)}.")
    for name, column in grouping.columns.items():
        codes = linked([column])
        require(
            not np.isin(codes[test], codes[train]).any(),
            f"Some {name} has rows both to train and to test. Give {option('data.split', NONE)} "
            f"to split by {name}, or {option('data.group', NONE)} to keep your split.",
        )
    if not len(validation):
        validation, train = _shuffled(groups, train, 1)
    return Splits(train, validation, test)
