"""Which rows train, validate and test. Equal rows, and the rows of a group, stay together."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from jepa_readability.data.factors import FactorChoice, Factors, is_known
from jepa_readability.data.statistics import Splits
from jepa_readability.formats.names import (
    BLANKS,
    GROUP_NAME,
    ID_NAME,
    INDEX_NAME,
    SPLIT_NAMES,
    is_named,
)
from jepa_readability.runtime.errors import list_names, require, warn

NONE = "none"
FEWEST_GROUPS = 12
_SPLIT_NAME = re.compile(r"splits?|set|subset|partition")
_MOST_HELD_OUT = 2000


def row_hashes(rows: np.ndarray) -> np.ndarray:
    """Equal for equal rows, within this process."""
    return np.array([hash(row.tobytes()) for row in rows], np.int64)


def rounded_hashes(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """Equal also for embeddings that differ by rounding, as one image's do from batch to batch."""
    sketches, directions = [], None
    for block in blocks:
        rows = np.asarray(block, np.float64).reshape(len(block), -1)
        if directions is None:
            directions = np.random.default_rng(0).standard_normal((rows.shape[1], 8))
        sketches.append(rows @ directions)
    sketch = np.concatenate(sketches)
    spread = np.median(np.abs(sketch - np.median(sketch, 0))) or sketch.std(0).mean()
    cell = max(1e-3 * spread, 1e-12 * np.abs(sketch).max(), 1e-300)
    return row_hashes(np.floor(sketch / cell + 0.5) + 0.0)


def linked(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Codes from 0 that join any rows which share a value of one column. Blanks join nothing."""
    count, edges, start = len(columns[0]), [], len(columns[0])
    for column in columns:
        levels, codes = np.unique(column, return_inverse=True)
        blank = (
            levels != levels
            if levels.dtype.kind != "U"
            else np.isin(np.strings.lower(levels), BLANKS)
        )
        rows = np.flatnonzero(~blank[codes])
        edges.append((rows, start + codes[rows]))
        start += len(levels)
    ends = np.concatenate(edges, 1)
    graph = sparse.coo_array((np.ones(ends.shape[1], bool), tuple(ends)), (start, start))
    return csgraph.connected_components(graph, directed=False)[1][:count]


def find_groups(columns: Sequence[np.ndarray], hashes: np.ndarray) -> np.ndarray:
    """Each row's group: by the `columns` and equal rows, unless those would join most rows."""
    groups = linked([*columns, hashes])
    if columns and (
        groups.max() + 1 < FEWEST_GROUPS or 6 * np.bincount(groups).max() > len(groups)
    ):
        return linked(columns)  # Such as a blank image that every patient has.
    return groups


def without_copies(rows: np.ndarray, held_out: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    return rows[~np.isin(hashes[rows], hashes[held_out])]


def may_group(name: str) -> bool:
    """Whether a column of this name groups the rows, once its values repeat."""
    return is_named(GROUP_NAME, name) or (
        is_named(ID_NAME, name) and not is_named(INDEX_NAME, name)
    )


def group_columns(columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Those that group the rows by default: a repeated id, or such as `patient`."""
    named = {name: column for name, column in columns.items() if may_group(name)}
    return {name: x for name, x in named.items() if 1 < len(np.unique(x)) < len(x)}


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


@dataclasses.dataclass(frozen=True)
class Annotations:
    """What a user's columns say of each row.

    Attributes:
      groups: the columns whose equal values keep rows in one split.
      split: 0 to train, 1 to validate and 2 to test, if the user says.
      lenient: whether to split row by row if there are too few groups.
    """

    factors: Factors
    groups: Mapping[str, np.ndarray]
    split: np.ndarray | None
    lenient: bool

    @staticmethod
    def needs(choice: FactorChoice, name: str) -> bool:
        """Whether to read a column that is no factor, and pass it `beside` those."""
        return (
            name in (choice.group, choice.split) or may_group(name) or is_named(_SPLIT_NAME, name)
        )

    @classmethod
    def read(
        cls,
        choice: FactorChoice,
        columns: Mapping[str, np.ndarray],
        beside: Mapping[str, np.ndarray],
        origin: object,
    ) -> Self:
        every = {**beside, **columns}
        for key, name in (("group", choice.group), ("split", choice.split)):
            known = name in ("", NONE, *every)
            require(known, f"data.{key} names {name!r}, but {origin} has no such column.")
        split, sides = _given_split(choice.split, every, origin)
        groups = {k: x for k, x in every.items() if k == choice.group}
        # Such as `patient`, which is no factor even where it groups nothing.
        unasked = [
            k
            for k in columns
            if may_group(k) and k not in choice.factors and not all(map(may_group, columns))
        ]
        if not choice.group:
            groups = group_columns(every)
            if columns.keys() <= {*groups, split}:  # Then they are what is to be read.
                groups = {k: x for k, x in groups.items() if k not in columns}
            if groups:
                warn(
                    f"Rows with the same {list_names(list(groups))} stay in one split. "
                    f"--config.data.group names another column, or {NONE}."
                )
        factors, notes = choice.read(columns, origin, {*groups, split, *unasked})
        wanted = choice.factors or choice.classes or choice.numbers
        require(factors or not wanted, " ".join([f"{origin} has no factor to probe.", *notes[:1]]))
        warn(*notes)
        return cls(factors, groups, sides, choice.group == NONE or not choice.strict)

    def divide(self, hashes: np.ndarray, most: int | None = None) -> "Division":
        """The one rule for splits. It takes at most `most` rows, and all of a given test split."""
        count = len(hashes)
        order = np.random.default_rng(0).permutation(count).astype(np.int32)
        hashes = hashes if np.ptp(hashes) else np.arange(count)  # Constant rows can't leak.
        groups = find_groups(list(self.groups.values()), hashes)
        if self.lenient and groups.max() + 1 < FEWEST_GROUPS:
            hashes = groups = np.arange(count)
        what = f"groups by {list_names(list(self.groups))}" if self.groups else "distinct rows"
        require(
            self.split is not None or groups.max() + 1 >= FEWEST_GROUPS,
            f"There are only {groups.max() + 1} {what}, and holding some out needs "
            f"{FEWEST_GROUPS}. "
            f"Give --config.data.split, or --config.data.group={NONE} to split them anyway.",
        )
        if self.split is None:
            test, validation, train = _shuffled(groups, order[:most], 2)
        else:
            train, validation, test = self._given(self.split, groups, order)
            train = train[:most]
        validation = without_copies(validation, test, hashes)
        train = without_copies(train, np.concatenate([validation, test]), hashes)
        require(len(train) and len(validation), "Every training row has a copy that is held out.")
        return Division(Splits(train, validation, test), groups)

    def _given(self, split: np.ndarray, groups: np.ndarray, order: np.ndarray) -> Splits:
        train, validation, test = (order[split[order] == side] for side in range(3))
        unlabelled = self.factors and not any(
            is_known(y[test]).any() for y in self.factors.values()
        )
        if unlabelled or not len(
            test
        ):  # As in ImageNet, whose figures are of its validation split.
            validation, test = validation[:0], validation
        require(len(test), f"No held-out row has a label. Give --config.data.split={NONE}.")
        for name, column in self.groups.items():
            codes = linked([column])
            require(
                not np.isin(codes[test], codes[train]).any(),
                f"Some {name} has rows both to train and to test. Give --config.data.split={NONE} "
                f"to split by {name}, or --config.data.group={NONE} to keep your split.",
            )
        if not len(validation):
            validation, train = _shuffled(groups, train, 1)
        return Splits(train, validation, test)


class Division(NamedTuple):
    splits: Splits  # Of row numbers, each in random order.
    groups: np.ndarray  # Each row's code. Intervals resample these.


def _given_split(
    name: str, columns: Mapping[str, np.ndarray], origin: object
) -> tuple[str, np.ndarray | None]:
    """The column of splits, and each row's side, or None unless some train and some don't."""
    for key in [name] if name in columns else [k for k in columns if is_named(_SPLIT_NAME, k)]:
        levels, codes = np.unique(columns[key].astype(str), return_inverse=True)
        unknown = [level for level in levels.tolist() if level.lower() not in SPLIT_NAMES]
        require(
            key != name or not unknown,
            f"The split {key} of {origin} holds {list_names(unknown)}. Use train, val and test.",
        )
        if not unknown:
            sides = np.array([SPLIT_NAMES[level.lower()] for level in levels])[codes]
            return key, sides if name != NONE and sides.min() == 0 < sides.max() else None
    return "", None
