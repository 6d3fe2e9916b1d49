"""Finds the user's own split among their columns, by its values as well as its name."""

import re
from collections.abc import Mapping

import numpy as np

from jepa_readability.data.factors import Factors, is_class, is_known
from jepa_readability.data.splits import NONE
from jepa_readability.formats.names import (
    BLANKS,
    CLASS_NAME,
    SPLIT_NAMES,
    SPLIT_WORDS,
    column_key,
    is_named,
    side_in,
)
from jepa_readability.runtime.errors import list_names, require, warn
from jepa_readability.runtime.options import option

UNPLACED = -1
_SPLIT_NAME = re.compile(r"(.*_)?(splits?|partition)(_.*)?")
_PLAIN_NAME = re.compile(r"splits?|set|subset|partition")
_SET_NAME = re.compile(r"(.*_)?(data|sub)?set|fold|usage|phase|stage")
_FLAG_NAME = re.compile(
    rf"(?:(?:is|in|for)_)?({'|'.join(SPLIT_WORDS)})(?:_(?:set|mask|image|img))?"
)


def split_column(
    name: str,
    columns: Mapping[str, np.ndarray],
    origin: object,
    by_values: bool = True,
    key: str = "data.split",
) -> tuple[list[str], np.ndarray | None]:
    """The columns that give a split, and each row's side: 0 trains, 1 validates and 2 tests.

    There are no sides if `name` is `none`, or if no column is named and none holds rows out.
    Messages name the option `key`.
    """
    if name in columns:
        what = name if name.startswith("`") else f"The split {name} of {origin}"
        return [name], _require_split(columns[name], name, what, key)
    if not by_values:
        return _by_name(name, columns, origin)
    flags = {k: side for k, x in columns.items() if (side := _flagged_side(k, x)) is not None}
    worded = [key for key, column in columns.items() if key not in flags and _is_split(key, column)]
    if len(flags) == 1 and flags.keys() <= {"valid", "val", "dev", "test", "eval"}:
        flags = {}  # Alone, such a word may as well be a property.
    if name == NONE:  # One that holds no sides is then a factor.
        return [*(key for key in worded if 0 in _sides_of_words(columns[key])), *flags], None
    names = [*worded, *flags]
    found = [
        _require_split(columns[name], name, f"The split {name} of {origin}", key)
        for name in worded
        if len(np.unique(columns[name])) > 1
    ]
    if flags:
        found.append(_sides_of_flags({key: columns[key] for key in flags}, flags))
    require(
        all(np.array_equal(sides, found[0]) for sides in found),
        f"{origin} has the splits {list_names(names)}, which differ. Choose with {option(key)}.",
    )
    return names, found[0] if found else None


def unseen_classes(sides: np.ndarray, factors: Factors, origin: object) -> list[str]:
    """The factors none of whose held-out classes occurs in training, and which so are groups.

    If that leaves nothing to probe, or is true of a label, the data have been misread.
    """
    held = {name: y[(sides > 0) & is_known(y)] for name, y in factors.items() if is_class(y)}
    names = [k for k, y in held.items() if len(y) and not np.isin(y, factors[k][sides == 0]).any()]
    faults = names if len(names) == len(factors) else [k for k in names if is_named(CLASS_NAME, k)]
    require(
        not faults,
        f"No held-out class of {list_names(faults)} in {origin} occurs in training, so it may be "
        f"misread. Check its layout, or give {option('data.split', NONE)}.",
    )
    for name in held.keys() - names:
        learned = np.unique(factors[name][(sides == 0) & is_known(factors[name])])
        require(
            len(learned) > 1 or len(factors) > 1 or not len(held[name]),
            f"The training rows of {origin} have only one class of {name}, from which no probe can "
            f"learn. Give {option('data.split', NONE)} to draw a split.",
        )
        if count := np.sum(~np.isin(held[name], learned)):
            warn(f"{count:,} held-out rows are of a class of {name} that no training row has.")
    return names


def labelled_sides(sides: np.ndarray, factors: Factors, origin: object) -> np.ndarray:
    """Without the held-out rows, if none of them has a label."""
    if not factors or any(is_known(y[sides > 0]).any() for y in factors.values()):
        return sides
    warn(f"No held-out row of {origin} has a label, so its training rows are split.")
    return np.where(sides == 0, 0, UNPLACED)


def _by_name(
    name: str, columns: Mapping[str, np.ndarray], origin: object
) -> tuple[list[str], np.ndarray | None]:
    """The first column that has one of the plainest names, and only the plainest words."""
    for key in (key for key in columns if is_named(_PLAIN_NAME, key)):
        sides = [SPLIT_NAMES.get(word) for word in _words(columns[key])[0]]
        if None not in sides:
            holds_out = 0 in sides and any(sides) and name != NONE
            return [key], _require_split(columns[key], key, str(origin)) if holds_out else None
    return [], None


def _words(column: np.ndarray) -> tuple[list[str], np.ndarray]:
    levels, codes = np.unique(column, return_inverse=True)
    if levels.dtype.kind == "S":
        levels = np.strings.decode(levels, errors="replace")
    return [str(level).strip().lower() for level in levels], codes


def _sides_of_words(column: np.ndarray) -> list[int | None]:
    """For each distinct value, such as `train2017`. None is for a word that tells no side."""
    words, _ = _words(column)
    return [UNPLACED if word in BLANKS else (side_in(word) or [None])[0] for word in words]


def _is_split(name: str, column: np.ndarray) -> bool:
    """Alone, `train` may be a class of vehicle, so it takes a second side or a telling name."""
    if column.ndim > 1 or len(np.unique(column)) > 12:
        return False
    key = column_key(name.rpartition("/")[2])
    every = _sides_of_words(column)
    plain = {SPLIT_WORDS[word] for word in _words(column)[0] if word in SPLIT_WORDS}
    sides = plain if None in every else set(every) - {UNPLACED}
    is_told = _SPLIT_NAME.fullmatch(key) or (sides and _SET_NAME.fullmatch(key))
    return bool(is_told) or (0 in sides and len(sides) > 1)


def _flagged_side(name: str, column: np.ndarray) -> int | None:
    """The side that a column of yes and no, such as `is_train`, says yes to."""
    match = _FLAG_NAME.fullmatch(column_key(name.rpartition("/")[2]))
    if not match or column.ndim > 1:
        return None
    words = set(_words(column)[0]) - set(BLANKS)
    is_flag = words in ({"0", "1"}, {"0.0", "1.0"}, {"false", "true"}, {"no", "yes"})
    return SPLIT_WORDS[match[1]] if is_flag else None


def _sides_of_flags(columns: Mapping[str, np.ndarray], flags: Mapping[str, int]) -> np.ndarray:
    """A row that no flag takes trains, or else tests, unless flags take both those sides."""
    rest = next((side for side in (0, 2) if side not in flags.values()), UNPLACED)
    sides = np.full(len(next(iter(columns.values()))), rest)
    for key in sorted(flags, key=flags.__getitem__):
        words, codes = _words(columns[key])
        sides[np.isin(words, ("1", "1.0", "true", "yes"))[codes]] = flags[key]
        sides[np.isin(words, BLANKS)[codes]] = UNPLACED
    return sides


def _require_split(column: np.ndarray, name: str, what: str, key: str = "data.split") -> np.ndarray:
    if (side := _flagged_side(name, column)) is not None:
        return _sides_of_flags({name: column}, {name: side})
    words, codes = _words(column)
    told = _sides_of_words(column)
    unknown = [word for word, side in zip(words, told, strict=True) if side is None]
    remedy = f"or give {option(key, NONE)} for a random split"
    require(
        not unknown,
        f"{what} holds {list_names(unknown)}. Use train, val and test, and a blank for a row to "
        f"leave out, {remedy}.",
    )
    sides = np.array(told)
    require(
        0 in sides and sides.max() > 0,
        f"{what} holds only {list_names(words)}. It needs rows to train on and rows to test, "
        f"{remedy}.",
    )
    return sides[codes]
