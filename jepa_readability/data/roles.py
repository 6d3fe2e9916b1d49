"""The one rule for the roles of a user's columns: which are factors, groups and the split."""

import dataclasses
import itertools
import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd

from jepa_readability.data.arrays import to_numpy
from jepa_readability.data.factors import FactorChoice, Factors, class_names, is_class, is_id
from jepa_readability.data.splits import NONE, Division, Grouping, divide
from jepa_readability.data.statistics import Splits
from jepa_readability.formats.names import GROUP_NAME, ID_NAME, INDEX_NAME, SPLIT_NAMES, is_named
from jepa_readability.runtime.config import coerce
from jepa_readability.runtime.errors import list_names, require, type_name, warn
from jepa_readability.runtime.options import option

Columns = Mapping[str, np.ndarray]

_SPLIT_NAME = re.compile(r"splits?|set|subset|partition")


def may_group(name: str) -> bool:
    """Whether a column of this name groups the rows, once its values repeat."""
    return is_named(GROUP_NAME, name) or (
        is_named(ID_NAME, name) and not is_named(INDEX_NAME, name)
    )


def group_columns(columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Those that group the rows by default: a repeated id, or such as `patient`."""
    named = {name: column for name, column in columns.items() if may_group(name)}
    return {name: x for name, x in named.items() if 1 < len(np.unique(x)) < len(x)}


def may_split(name: str) -> bool:
    return is_named(_SPLIT_NAME, name)


def split_column(name: str, columns: Columns, origin: object) -> tuple[str, np.ndarray | None]:
    """The column of splits, and each row's side, or None unless some train and some don't."""
    for key in [name] if name in columns else filter(may_split, columns):
        what = f"The split {key} of {origin}" if key != "`split`" else key
        levels, codes = np.unique(columns[key].astype(str), return_inverse=True)
        unknown = [level for level in levels.tolist() if level.lower() not in SPLIT_NAMES]
        require(
            key != name or not unknown,
            f"{what} holds {list_names(unknown)}. Use train, val and test.",
        )
        if unknown:
            continue
        sides = np.array([SPLIT_NAMES[level.lower()] for level in levels])[codes]
        holds_some_out = sides.min() == 0 and sides.max() > 0
        require(
            key != name or holds_some_out,
            f"{what} holds only {list_names(levels.tolist())}. It needs rows "
            "to train on, and rows to test.",
        )
        return key, sides if holds_some_out and name != NONE else None
    return "", None


@dataclasses.dataclass(frozen=True)
class Annotations:
    """What a user's columns say of each row.

    Attributes:
      factors: the columns to probe, as numbers or as codes of classes.
      grouping: the groups and the split.
      columns: those that were offered as factors, as they were given.
      unprobed: those of them that are neither factors, groups nor the split.
      choice: how they were read.
    """

    factors: Factors
    grouping: Grouping
    columns: Columns
    unprobed: tuple[str, ...]
    choice: FactorChoice

    @staticmethod
    def needs(choice: FactorChoice, name: str) -> bool:
        """Whether to read a column that is no factor, and pass it `beside` those."""
        return name in (choice.group, choice.split) or may_group(name) or may_split(name)

    @classmethod
    def read(
        cls,
        choice: FactorChoice,
        columns: Columns,
        beside: Columns,
        origin: object,
        given: bool = False,
    ) -> Self:
        """From `columns`, any of which may be a factor, and others that may only group or split.

        If the caller has `given` each column as a factor, a warning names any that isn't probed.
        """
        every = {**beside, **columns}
        for key, name in (("data.group", choice.group), ("data.split", choice.split)):
            known = name in ("", NONE, *every)
            require(known, f"{option(key)} names {name!r}, but {origin} has no such column.")
        split_name, sides = split_column(choice.split, every, origin)
        groups = _groups(choice, columns, every, split_name)

        asked = {*choice.factors, *choice.types(columns)} if given else set(choice.factors)
        has_roles = {*groups, split_name}
        unasked = {name: x for name, x in columns.items() if name not in {*asked, *has_roles}}
        # Such as `patient`, which is no factor even where it groups nothing.
        names_rows = [] if all(map(may_group, columns)) else list(filter(may_group, unasked))
        factors, notes = choice.read(columns, origin, {*has_roles, *names_rows})
        ids = [name for name, x in unasked.items() if name in names_rows or is_id(name, x)]
        if given and ids:
            notes.append(
                f"Not probed, as ids: {list_names(ids)}. To probe one, name it in "
                f"{option('data.classes')} or {option('data.numbers')}."
            )
        wanted = choice.factors or choice.classes or choice.numbers
        require(factors or not wanted, " ".join([f"{origin} has no factor to probe.", *notes[:1]]))
        warn(*notes)

        unprobed = tuple(k for k in columns if k not in {*factors, *groups, split_name})
        lenient = choice.group == NONE or not choice.strict
        return cls(factors, Grouping(groups, sides, lenient), columns, unprobed, choice)

    @classmethod
    def of_arrays(
        cls, factors: Any, count: int, groups: Any, split: Any, choice: FactorChoice
    ) -> Self:
        """From a caller's arrays. `groups` and `split` are arrays too, or names among `factors`."""
        require_one_order([factors, groups, split])
        beside, names = {}, []
        for argument, given in (("groups", groups), ("split", split)):
            if given is None or isinstance(given, str):
                names.append(given or "")
                continue
            names.append(name := f"`{argument}`")  # No factor has this name.
            beside[name] = as_column(name, given, count)
            is_flat = beside[name].ndim == 1
            require(is_flat, f"{name} has the shape {beside[name].shape}. Give one value a row.")
        choice = dataclasses.replace(choice, group=names[0], split=names[1])
        columns = choice.columns(as_columns(factors, count), "`factors`")
        return cls.read(choice, columns, beside, "`factors`", given=True)

    @property
    def classes(self) -> dict[str, np.ndarray]:
        """For each factor of classes, their names by code."""
        coded = {name: codes for name, codes in self.factors.items() if is_class(codes)}
        return {name: class_names(self.columns[name], codes) for name, codes in coded.items()}

    def divide(
        self,
        hashes: np.ndarray,
        most: int | None = None,
        seed: int = 0,
        rows: np.ndarray | None = None,
        embedded: bool = False,
    ) -> Division:
        """The split of all the rows, or of just these `rows`."""
        rows = np.arange(len(hashes), dtype=np.int32) if rows is None else rows
        columns, sides, lenient = self.grouping
        grouping = Grouping(
            {name: column[rows] for name, column in columns.items()},
            None if sides is None else sides[rows],
            lenient,
        )
        factors = {name: values[rows] for name, values in self.factors.items()}
        splits, groups, copies = divide(hashes[rows], grouping, factors, most, seed, embedded)
        every_group = np.full(len(hashes), -1)
        every_group[rows] = groups
        return Division(Splits(*(rows[split] for split in splits)), every_group, copies)


def _groups(choice: FactorChoice, columns: Columns, every: Columns, split: str) -> Columns:
    if choice.group:
        return {name: column for name, column in every.items() if name == choice.group}
    groups = group_columns(every)
    if columns.keys() <= {*groups, split}:  # Then they are what is to be read.
        groups = {name: column for name, column in groups.items() if name not in columns}
    if groups:
        warn(
            f"Rows with the same {list_names(list(groups))} stay in one split. "
            f"{option('data.group')} names another column, or {NONE}."
        )
    return groups


def factor_choice(**lists: Any) -> FactorChoice:
    """From a caller's `factors`, `classes`, `numbers` and `missing`: each a value or a list."""
    return FactorChoice(**{key: _texts(key, given) for key, given in lists.items()})  # type: ignore[arg-type]


def _texts(argument: str, given: Any) -> tuple[str, ...]:
    if given is None:
        return ()
    items = given if isinstance(given, list | tuple | set | np.ndarray) else [given]
    if argument == "missing":  # Marks may be numbers.
        items = [str(item) if isinstance(item, numbers.Real) else item for item in items]
    return coerce(f"Each of {option(argument)}", items, ("",))


def as_columns(factors: Any, count: int) -> dict[str, np.ndarray]:
    """From a dict of arrays or a `DataFrame`. A lone array is named `factor`."""
    if factors is None:
        return {}
    if not isinstance(factors, Mapping | pd.DataFrame):
        factors = {"factor": factors}
    columns = {str(name): as_column(f"The factor {name}", x, count) for name, x in factors.items()}
    require(len(columns) == len(factors.keys()), "Two factors have one name. Rename one.")
    return columns


def require_one_order(arguments: Iterable[Any]) -> None:
    """Rows are paired by position, which is in doubt if pandas would pair them otherwise."""
    parts = [
        x
        for given in arguments
        for x in (given.values() if isinstance(given, Mapping) else [given])
    ]
    indexes = [x.index for x in parts if isinstance(x, pd.Series | pd.DataFrame)]
    for first, other in itertools.pairwise(indexes):
        is_reordered = (
            len(first) == len(other) and first.isin(other).all() and not first.equals(other)
        )
        require(
            not is_reordered,
            "Two pandas arguments have the same index in different orders. To pair their rows by "
            "it, `reindex` one. To pair them by position, `reset_index(drop=True)` of both.",
        )


def as_column(name: str, values: Any, count: int) -> np.ndarray:
    """An array with `count` rows, in which objects have become text, and None empty text."""
    column = to_numpy(name, values)
    require(column.ndim, f"{name} must be an array or a list, not {type_name(values)}.")
    require(
        len(column) == count,
        f"{name} has the shape {column.shape}. Give one value for each of the {count:,} rows.",
    )
    return np.where(pd.isna(column), "", column).astype(str) if column.dtype == object else column
