"""From a user's labels to the factors that probes read: one number or one class per example."""

import dataclasses
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

import ml_dtypes
import numpy as np
import pandas as pd

from jepa_readability.formats.names import BLANKS, CLASS_NAME, ID_NAME, is_named
from jepa_readability.runtime.errors import InputError, blaming, list_names, require
from jepa_readability.runtime.options import option

MOST_FACTORS = 256
MOST_CLASSES = 1000

_FEW = 20  # This many whole numbers, or fewer, are classes unless the features show otherwise.
_VERY_FEW = 10  # And this many in any case.
_MARKS = (-1, -100, -999, -9999)  # Of a missing label or measurement.
_MOST_MARKS = 3  # At either end of a factor's values, such as 997, 998 and 999.
_NO_NUMBER = ("none", "-", "--", ".")
_CODE_NAME = re.compile(r"(.*_)?(ids?|idx)(_.*)?")
_TARGET_NAME = re.compile(r"y(_\w+)?|targets?|factor")
_UNSEEN = re.compile(
    r"\x1b\[[\d;]*m|[\u200b\ufeff]"
)  # A terminal's colours, and marks of no width.
_AMOUNT = re.compile(r"\W{0,2}\d[\d\s.,']*\D{0,6}")  # Such as 1,213.27, $5 or 12 kg.

# Floats are numbers, and integers from 0 are classes. NaN and −1 mark a row that has no value.
Factors = dict[str, np.ndarray]


class Witness(Protocol):
    """What the features show of a column, as `trials.Evidence` tells."""

    def shows_classes(self, values: np.ndarray) -> bool | None: ...

    def sets_apart(self, marked: np.ndarray) -> bool: ...


def is_class(values: np.ndarray) -> bool:
    return values.dtype.kind != "f"


def is_known(values: np.ndarray) -> np.ndarray:
    return values >= 0 if is_class(values) else ~np.isnan(values)


def is_discrete(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or not (values % 1 > 0).any()


def is_uneven(values: np.ndarray) -> bool:
    """Whether one class has over twice the rows of another, so that accuracy would flatter."""
    counts = np.unique(values[is_known(values)], return_counts=True)[1]
    return is_class(values) and bool(counts.max() > 2 * counts.min())


def is_id(name: str, column: np.ndarray) -> bool:
    """Whether a column names or counts the rows."""
    counts = column.dtype.kind in "iu" and bool((np.diff(column) == 1).all())
    return counts or is_named(ID_NAME, name)


def class_names(column: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """By code, each class as the user's `column` has it."""
    found, first_rows = np.unique(codes, return_index=True)
    names = column[first_rows[found >= 0]]
    return np.strings.decode(names, errors="backslashreplace") if names.dtype.kind == "S" else names


def names_column(name: str, column: str) -> bool:
    """Whether `name` is that of `column`, or of the array that it is a part of."""
    array, _, index = column.rpartition("_")
    return name == column or (name == array and index.isdecimal()) or column.startswith(f"{name}.")


def select(key: str, names: Iterable[str], columns: Collection[str]) -> list[str]:
    """The columns that the config key `key` names."""
    chosen = []
    for name in names:
        matches = [name] if name in columns else [c for c in columns if names_column(name, c)]
        require(
            matches,
            f"{option(key)} names {name!r}, but there are only {list_names(list(columns))}.",
        )
        chosen += matches
    return list(dict.fromkeys(chosen))


def columns_of(name: str, array: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Each column of `array`, under the name that it has as a factor."""
    if array.dtype == ml_dtypes.bfloat16:
        array = array.astype(np.float32)
    if array.dtype.names:
        for field in array.dtype.names:
            yield from columns_of(f"{name}.{field}", array[field])
        return
    table = array.reshape(len(array), -1)
    for i, column in enumerate(table.T):
        yield (name if table.shape[1] == 1 else f"{name}_{i}"), column


def _as_numbers(levels: np.ndarray) -> np.ndarray:
    """NaN for text that is no number."""
    if levels.dtype.kind in "biuf":
        return levels.astype(np.float64)
    return np.asarray(pd.to_numeric(levels.astype(object), errors="coerce"), float)


def _require_one_spelling(classes: list[str], what: str) -> None:
    """Single letters may differ by case alone, as the classes of handwriting do."""
    seen: dict[str, str] = {}
    for name in (name for name in classes if len(name) > 1):
        plain = unicodedata.normalize("NFKC", _UNSEEN.sub("", name)).casefold().strip(". ")
        first = seen.setdefault(plain, name)
        require(
            first == name,
            f"{what} has both {first!r} and {name!r}. Spell a class one way or, if they differ, "
            f"name the factor in {option('data.classes')}.",
        )


def missing_levels(
    levels: np.ndarray, marks: Collection[str], what: str, key: str, strict: bool = True
) -> np.ndarray:
    """Which of a column's distinct values stand for none. This is the one rule for that.

    NaN and empty text always do. The user's `marks` replace the usual others: words such as NA,
    and −1, −100, −999 or −9999 where nothing else is negative. `key` is the option that gives them.
    """
    numbers, text = _as_numbers(levels), levels.dtype.kind not in "biuf"
    words = np.strings.lower(np.strings.strip(levels)) if text else None
    blanks = ["", *map(str.lower, marks)] if marks else BLANKS
    missing = np.isnan(numbers) if words is None else np.isin(words, blanks)
    if marks:
        return missing | np.isin(numbers, _as_numbers(np.array(list(marks))))
    if words is not None:
        dashes = np.isin(words, _NO_NUMBER)
        missing |= dashes & (not np.isnan(numbers[~missing & ~dashes]).any())
    values = set(numbers[~missing][:4].tolist())  # Four show whether there are just three.
    require(
        values != {-1, 0, 1} or not strict,
        f"{what} holds -1, 0 and 1. Give {option(key, -1)} if -1 means unlabelled, or "
        f"{option(key, 'none')} if it is a class.",
    )
    minus_one_is_a_class = values in ({-1, 0}, {-1, 1}, {-1, 0, 1})
    negative = numbers < 0
    if minus_one_is_a_class or not np.isin(numbers[negative], _MARKS).all():
        return missing
    return missing | negative


@dataclasses.dataclass(frozen=True)
class FactorChoice:
    """The `data.*` keys that say which columns are factors, and how they are read.

    Attributes:
      factors: those to probe; by default all but ids, groups and splits.
      classes: those to classify.
      numbers: those to regress.
      missing: the values that stand for none, in place of the usual ones.
      group: the column whose equal values keep rows in one split, or `none`.
      split: the column of train, val and test, or `none`.
      strict: if false, whole numbers that could be read in two ways are classes, and not refused.
      inspect: if false, the features have no say in how a column is read, or which rows are alike.
      ids: a regular expression for the names of further columns that group the rows.
    """

    factors: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    numbers: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    group: str = ""
    split: str = ""
    strict: bool = True
    inspect: bool = True
    ids: str = ""

    def __post_init__(self) -> None:
        with blaming(f"{option('data.ids')} is no regular expression"):
            re.compile(self.ids)

    def columns(self, arrays: Mapping[str, np.ndarray], origin: object) -> dict[str, np.ndarray]:
        """The chosen columns of `arrays` (examples, ...), named `KEY` or `KEY_i` from 0."""
        pairs = [pair for name, array in arrays.items() for pair in columns_of(name, array)]
        columns = dict(pairs)
        require(len(columns) == len(pairs), f"Two factors of {origin} have one name. Rename one.")
        chosen = select("data.factors", self.factors, columns) or list(columns)
        require(
            len(chosen) <= MOST_FACTORS,
            f"{origin} has {len(chosen):,} factors, and the limit is {MOST_FACTORS}. Choose among "
            f"{list_names(list(arrays))} with {option('data.factors')}.",
        )
        return {name: columns[name] for name in chosen}

    def types(self, columns: Collection[str]) -> dict[str, bool]:
        """For each column whose type the user gave, whether it is a class."""
        classes = select("data.classes", self.classes, columns)
        numbers = select("data.numbers", self.numbers, columns)
        require(
            not set(classes) & set(numbers),
            f"{option('data.classes')} and {option('data.numbers')} overlap.",
        )
        return dict.fromkeys(classes, True) | dict.fromkeys(numbers, False)

    def read(
        self,
        columns: Mapping[str, np.ndarray],
        origin: object,
        skipped: Collection[str] = (),
        witness: Witness | None = None,
        draft: bool = False,
    ) -> tuple[Factors, list[str]]:
        """The columns as factors, and notes on how they are read and on what is left out.

        A `draft` guesses at whatever a `witness` may yet settle, and doesn't refuse it.
        """
        factors, notes, types = {}, list[str](), self.types(columns)
        for name, column in columns.items():
            asked = name in types or name in self.factors
            if name in skipped or (is_id(name, column) and not asked):
                continue
            what = f"The factor {name} of {origin}"
            reader = _ColumnReader(self, name, what, witness, draft, notes)
            values = reader.typed(column, types.get(name))
            known = is_known(values)
            levels = len(np.unique(values[known]))
            if levels < 2:
                notes.append(f"{what} is constant, and is left out.")
            elif is_class(values) and levels > min(MOST_CLASSES, known.sum() / 2):
                many = f"{what} has {levels:,} classes, too many to probe"
                remedy = f"If it is a quantity, name it in {option('data.numbers')}."
                require(not asked, f"{many}. {remedy}")
                notes.append(f"{many}, and is left out. {remedy}")
            else:
                factors[name] = values
                if not known.all():
                    notes.append(
                        f"{what} has no value in {np.sum(~known):,} of {len(known):,} rows, such "
                        f"as {str(column[known.argmin()])!r}, which its probes leave out."
                    )
        return factors, notes

    def digest(self, columns: Mapping[str, np.ndarray]) -> bytes:
        """Of the columns as they are stored. Folders keep it, so it must never change."""
        types, parts = self.types(columns), []
        for name, column in sorted(columns.items()):
            levels, codes = np.unique(column, return_inverse=True)
            as_class = types.get(name, column.dtype.kind != "f") or column.dtype.kind in "SU"
            if 1 < len(levels) <= (min(MOST_CLASSES, len(column) / 2) if as_class else np.inf):
                parts += [name.encode(), (codes if as_class else column.astype(float)).tobytes()]
        return b"".join(parts)


class _ColumnReader(NamedTuple):
    """Decides which of one column's values are missing, and whether it is classes or a number."""

    choice: FactorChoice
    name: str
    what: str
    witness: Witness | None
    draft: bool
    notes: list[str]

    def typed(self, column: np.ndarray, as_class: bool | None) -> np.ndarray:
        choice, what = self.choice, self.what
        require(column.dtype.kind in "biufSUT", f"{what} is of type {column.dtype}, not numbers.")
        levels, codes, counts = np.unique(column, return_inverse=True, return_counts=True)
        if levels.dtype.kind == "S":
            levels = np.strings.decode(levels, errors="backslashreplace")
        known = ~missing_levels(levels, choice.missing, what, "data.missing", choice.strict)
        numbers = np.where(known, _as_numbers(levels), np.nan)
        require(not np.isinf(numbers).any(), f"{what} holds infinity. Fix it, or make it NaN.")
        words = levels[known & np.isnan(numbers)]

        doubts = choice.inspect and choice.strict and not choice.missing
        if doubts and not (self.draft or as_class or len(words) or is_named(CLASS_NAME, self.name)):
            _refuse_far_value(numbers[known], counts[known], what)
        if as_class is None:
            as_class = self._is_class(numbers[known], words, numbers[codes])
            if as_class and choice.strict and len(words) <= min(MOST_CLASSES, len(column) / 2):
                _require_one_spelling(words.tolist(), what)
        if as_class:
            if doubts:
                self._refuse_marked_class(levels, known, codes)
            return np.where(known, np.cumsum(known) - 1, -1)[codes]
        if len(words):
            raise InputError(
                f"{what} is {str(words[0])[:40]!r} in row {np.argmax(column == words[0]) + 1}, "
                f"which is no number. Fix it, or give {option('data.missing')} or "
                f"{option('data.classes')}."
            )
        return numbers[codes]

    def _refuse_marked_class(
        self, levels: np.ndarray, known: np.ndarray, codes: np.ndarray
    ) -> None:
        """A mark such as NA or −1 may be a class, by the other names or its rows' features."""
        texts = np.strings.strip(levels.astype(str))
        others, numbers = texts[known], _as_numbers(levels[known])
        are_initials = (np.strings.isupper(others) & (np.strings.str_len(others) <= 4)).all()
        # Where −1 stands for no class, the classes count from 0.
        counts_from_one = len(numbers) and numbers.min() == 1 and len(numbers) <= _VERY_FEW
        for code in np.flatnonzero(~known & ~np.isin(np.strings.lower(texts), ("", "nan"))):
            mark = str(texts[code])
            fits = (mark == "NA" and are_initials) or (mark in ("-1", "-1.0") and counts_from_one)
            require(
                not (fits or (self.witness and self.witness.sets_apart(codes == code))),
                f"{self.what} holds {mark}, which looks like a class here. Give "
                f"{option('data.missing', 'none')} if it is, or {option('data.missing', mark)} if "
                "it means unlabelled.",
            )

    def _is_class(self, numbers: np.ndarray, words: np.ndarray, values: np.ndarray) -> bool:
        """The one rule for a factor's type, from its distinct values, of which `words` are text."""
        name, strict, fractions = self.name, self.choice.strict, (numbers % 1 > 0).any()
        if len(words):
            few = len(numbers) <= _FEW and not fractions
            amounts = len(numbers) - len(words) + sum(bool(_AMOUNT.fullmatch(w)) for w in words)
            return not strict or few or 2 * amounts < len(numbers)
        if fractions:
            return False
        if len(numbers) <= _VERY_FEW or is_named(CLASS_NAME, name) or is_named(_CODE_NAME, name):
            return True
        if len(numbers) > max(min(MOST_CLASSES, len(values) / 2), _FEW):
            return False

        numbers = np.sort(numbers)
        counted = numbers[0] in (0, 1) and len(numbers) > 0.8 * numbers[-1]
        usual = len(numbers) <= _FEW or bool(counted)
        shown = self.witness.shows_classes(values) if self.witness else None
        if shown is not None:
            if shown != usual or (counted and len(numbers) > _FEW):
                reading, other = ("classes", "numbers") if shown else ("a number", "classes")
                self.notes.append(
                    f"{self.what} is read as {reading}, as the features suggest. If that is wrong, "
                    f"name it in {option(f'data.{other}')}."
                )
            return shown
        require(
            len(numbers) <= _FEW
            or not counted
            or is_named(_TARGET_NAME, name)
            or not strict
            or self.draft,
            f"{self.what} counts from {numbers[0]:g} to {numbers[-1]:g}, as classes or a quantity "
            f"might. Name it in {option('data.classes')} or {option('data.numbers')}.",
        )
        return usual


def _refuse_far_value(levels: np.ndarray, counts: np.ndarray, what: str) -> None:
    """A value such as 9999, far from all others and repeated or all nines, may stand for none."""
    if len(levels) <= _VERY_FEW:
        return
    order = np.argsort(levels)
    low, high = levels[order[[_MOST_MARKS, -1 - _MOST_MARKS]]]
    for at in (*order[:_MOST_MARKS], *order[-_MOST_MARKS:]):
        value = levels[at]
        is_far = max(low - value, value - high) > 5 * (high - low)
        is_mark = counts[at] > 2 or re.fullmatch(r"-?99+(\.9+)?", f"{value:.10g}")
        require(
            not (is_far and is_mark),
            f"{what} is {value:g} in {counts[at]:,} of its rows, and mostly from {low:.4g} to "
            f"{high:.4g}. Give {option('data.missing', f'{value:.10g}')} if that stands for no "
            f"value, or else {option('data.missing', 'none')}.",
        )
