"""The one rule for the roles of a user's columns: which are factors, groups and the split."""

import dataclasses
import numbers
import re
from typing import Any, Self

import numpy as np

from jepa_readability.data.columns import EPISODE, Columns, as_column, as_columns, by_step
from jepa_readability.data.dependence import Search, copies_among_embeddings, copies_of
from jepa_readability.data.factors import (
    FactorChoice,
    Factors,
    class_names,
    is_class,
    is_discrete,
    is_id,
)
from jepa_readability.data.sides import UNPLACED, labelled_sides, split_column, unseen_classes
from jepa_readability.data.splits import (
    FEWEST_GROUPS,
    NONE,
    Division,
    Grouping,
    divide,
    find_groups,
    is_blank,
    linked,
)
from jepa_readability.data.trials import Evidence
from jepa_readability.formats.names import ID_NAME, INDEX_NAME, SUBJECT_NAME, is_named
from jepa_readability.formats.saved_rows import SPLIT
from jepa_readability.runtime.config import coerce
from jepa_readability.runtime.errors import list_names, require, warn
from jepa_readability.runtime.options import option


def is_declared_id(name: str, pattern: str = "") -> bool:
    """Whether the name alone says that a column is no factor, and that equal values are a group."""
    is_id_name = is_named(ID_NAME, name) and not is_named(INDEX_NAME, name)
    return is_id_name or is_named(re.compile(pattern) if pattern else SUBJECT_NAME, name)


def declared_groups(columns: Columns, pattern: str = "") -> dict[str, np.ndarray]:
    named = {name: column for name, column in columns.items() if is_declared_id(name, pattern)}
    return {name: x for name, x in named.items() if 1 < len(np.unique(x)) < len(x)}


@dataclasses.dataclass(frozen=True)
class Annotations:
    """What a user's columns say of each row. It is a draft, until `inspect` has seen the features.

    Attributes:
      factors: the columns to probe, as numbers or as codes of classes.
      grouping: the groups and the split.
      columns: those that were offered as factors, as they were given.
      beside: others, which may only group or split the rows.
      roles: those of both that group or split the rows, or just name them.
      choice: how they are read.
      origin: where they come from, for messages.
      given: whether the caller gave each column as a factor, and should hear of any that isn't.
    """

    factors: Factors
    grouping: Grouping
    columns: Columns
    beside: Columns
    roles: frozenset[str]
    choice: FactorChoice
    origin: object
    given: bool

    @classmethod
    def read(
        cls,
        choice: FactorChoice,
        columns: Columns,
        beside: Columns,
        origin: object,
        given: bool = False,
    ) -> Self:
        """From the columns' own values, so that a mistake is refused before any image is read."""
        every = {**beside, **columns}
        for key, name in (("data.group", choice.group), ("data.split", choice.split)):
            known = name in ("", NONE, *every)
            require(known, f"{option(key)} names {name!r}, but {origin} has no such column.")
        asked = {*choice.factors, *(choice.types(columns) if given or choice.inspect else ())}
        unasked = {k: x for k, x in every.items() if k not in asked or k == choice.split}
        split_names, sides = split_column(
            choice.split, unasked if choice.inspect else every, origin, choice.inspect
        )
        if sides is not None and not choice.split and set(split_names) - {"split", SPLIT}:
            warn(
                f"The split is {list_names(split_names)} of {origin}. "
                f"{option('data.split', NONE)} draws one."
            )
        groups = _groups(choice, columns, every, split_names)

        # Such as `patient`, which is no factor even where it groups nothing.
        ids = {name for name in columns if is_declared_id(name, choice.ids)}
        roles = frozenset({*groups, *split_names, *(() if ids == set(columns) else ids - asked)})
        factors, _ = choice.read(columns, origin, roles, draft=True)
        if sides is not None and choice.inspect:
            apart = {name: columns[name] for name in unseen_classes(sides, factors, origin)}
            factors = {name: y for name, y in factors.items() if name not in apart}
            groups, roles = {**groups, **apart}, roles.union(apart)
            sides = labelled_sides(sides, factors, origin)
        grouping = Grouping(groups, sides, lenient=choice.group == NONE or not choice.strict)
        return cls(factors, grouping, columns, beside, roles, choice, origin, given)

    @classmethod
    def of_arrays(
        cls, factors: Any, count: int, groups: Any, split: Any, choice: FactorChoice, steps: int = 0
    ) -> Self:
        """From a caller's arrays. `groups` and `split` are arrays too, or names among `factors`.

        With `steps`, each of the `count` rows is a sequence, and becomes that many.
        """
        beside, names = {}, []
        for argument, given in (("groups", groups), ("split", split)):
            if given is None or isinstance(given, str):
                names.append(given or "")
                continue
            names.append(name := f"`{argument}`")
            beside[name] = as_column(name, given, count)
            is_flat = beside[name].shape[1:] in ((), (steps,))
            require(is_flat, f"{name} has the shape {beside[name].shape}. Give one value a row.")
        choice = dataclasses.replace(choice, group=names[0], split=names[1])
        columns = as_columns(factors, count)
        if steps:
            columns, beside = by_step(columns, beside, count, steps)
        return cls.read(choice, choice.columns(columns, "`factors`"), beside, "`factors`", True)

    @property
    def classes(self) -> dict[str, np.ndarray]:
        """For each factor of classes, their names by code."""
        coded = {name: codes for name, codes in self.factors.items() if is_class(codes)}
        return {name: class_names(self.columns[name], codes) for name, codes in coded.items()}

    @property
    def unprobed(self) -> list[str]:
        """The columns that are neither factors, groups nor the split."""
        ids = (name for name in self.roles if is_declared_id(name, self.choice.ids))
        used = {*self.factors, *self.grouping.columns, *self.roles.difference(ids)}
        return [name for name in self.columns if name not in used]

    def inspect(
        self, sketches: list[np.ndarray], hashes: np.ndarray, embedded: bool = False
    ) -> tuple[Self, np.ndarray]:
        """With all that the rows' features show; and codes that join the rows which are copies."""
        choice, columns = self.choice, self.grouping.columns
        found: Columns = {}
        if choice.inspect and choice.group != NONE:
            hashes = self._copies(sketches, hashes, embedded)
        groups = find_groups(list(columns.values()), hashes)
        if groups.max() + 1 < FEWEST_GROUPS:  # The features have collapsed, or will be refused.
            groups = np.arange(len(hashes))
        if choice.inspect and not choice.group:
            found = self._dependence(Search(sketches, self.factors, groups))
            groups = linked([groups, *found.values()])

        # A measurement that groups the rows is still to be probed.
        roles = self.roles | {name for name, x in found.items() if is_discrete(x)}
        witness = Evidence(sketches, groups) if choice.inspect else None
        factors, notes = choice.read(self.columns, self.origin, roles, witness)
        grouping = self.grouping._replace(columns={**columns, **found})
        inspected = dataclasses.replace(self, factors=factors, grouping=grouping, roles=roles)
        inspected._say(notes)
        for name, column in grouping.columns.items() if choice.inspect else ():
            _check_blanks(name, column)
        return inspected, hashes

    def _copies(self, sketches: list[np.ndarray], hashes: np.ndarray, embedded: bool) -> np.ndarray:
        if embedded:
            is_settled = bool(self.grouping.columns) or self.grouping.sides is not None
            codes = copies_among_embeddings(sketches, hashes, self.factors, is_settled)
        else:
            codes = copies_of(sketches, hashes, self.factors)
        if codes.max() + 1 < (distinct := len(np.unique(hashes))):
            warn(
                "Some rows are near copies, so no probe is tested on one after learning from "
                f"another. That makes {codes.max() + 1:,} groups of {distinct:,} distinct "
                f"rows. To treat them as unrelated, give {option('data.group', NONE)}."
            )
        return codes

    def _dependence(self, search: Search) -> Columns:
        every = {**self.beside, **self.columns}
        suspects = {name: x for name, x in every.items() if name not in self.roles}
        if (sides := self.grouping.sides) is not None and sides.max() > 0:
            return search.beside_split(suspects, sides)
        return search.everywhere(suspects, {*self.choice.factors, *self.choice.types(self.columns)})

    def _say(self, notes: list[str]) -> None:
        choice = self.choice
        wanted = choice.factors or choice.classes or choice.numbers
        fault = " ".join([f"{self.origin} has no factor to probe.", *notes[:1]])
        require(self.factors or not wanted, fault)
        if not choice.group and (
            names := [x for x in self.grouping.columns if not x.startswith("`")]
        ):
            warn(
                f"Rows with the same {list_names(names)} stay in one split. "
                f"{option('data.group')} names another column, or {NONE}."
            )
        ids = [k for k in self.unprobed if k in self.roles or is_id(k, self.columns[k])]
        if self.given and ids:
            warn(
                f"Not probed, as ids: {list_names(ids)}. To probe one, name it in "
                f"{option('data.classes')} or {option('data.numbers')}."
            )
        if (sides := self.grouping.sides) is not None and (blank := np.sum(sides == UNPLACED)):
            warn(f"{blank:,} of {len(sides):,} rows are in no split, and are left out.")
        warn(*notes)

    def of_rows(self, rows: np.ndarray) -> Self:
        columns, sides, lenient = self.grouping

        def cut(arrays: Columns) -> dict[str, np.ndarray]:
            return {name: array[rows] for name, array in arrays.items()}

        return dataclasses.replace(
            self,
            factors=cut(self.factors),
            grouping=Grouping(cut(columns), None if sides is None else sides[rows], lenient),
            columns=cut(self.columns),
            beside=cut(self.beside),
        )

    def divide(
        self, hashes: np.ndarray, most: int | None = None, seed: int = 0, embedded: bool = False
    ) -> Division:
        return divide(hashes, self.grouping, self.factors, most, seed, embedded)


def _groups(choice: FactorChoice, columns: Columns, every: Columns, split: list[str]) -> Columns:
    if choice.group == NONE:
        return {}
    groups = {name: x for name, x in every.items() if name in (choice.group, EPISODE)}
    if choice.group:
        return groups
    typed = choice.types(columns) if choice.inspect else {}
    declared = declared_groups({k: x for k, x in every.items() if k not in typed}, choice.ids)
    if columns.keys() <= {*declared, *split}:  # Then they are what is to be read.
        declared = {name: column for name, column in declared.items() if name not in columns}
    return groups | declared


def _check_blanks(name: str, column: np.ndarray) -> None:
    """A row with no id is a group of its own, which leaks if it does belong to another."""
    if not (count := np.sum(is_blank(column))) or not is_discrete(column):
        return
    what = f"{name} is blank in {count:,} of {len(column):,} rows"
    require(
        10 * count <= len(column),
        f"{what}, which may belong to any group. Leave those rows out, or give each an id.",
    )
    warn(f"{what}, each of which counts as a group of its own.")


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
