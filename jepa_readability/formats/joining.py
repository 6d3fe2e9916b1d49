"""Pairing the rows of two files: by their ids if they share any, and otherwise by position."""

import contextlib
from collections.abc import Iterator

import numpy as np
import pandas as pd

from jepa_readability.formats.arrays import Entries, Entry
from jepa_readability.formats.names import ID_NAME, INDEX_NAME, column_key, is_named
from jepa_readability.runtime.errors import InputError, require
from jepa_readability.runtime.options import option

BY_POSITION = "position"


def joined(main: Entries, other: Entries, files: str, key: str | None = None) -> Entries:
    """`other`, with its rows in the order of `main`. `key` names the column of ids, if given."""
    if key == BY_POSITION:
        return other
    remedy = (
        f"Name their ids with {option('join', 'COLUMN')}, or give {option('join', BY_POSITION)}."
    )
    faults, agree = [], False
    for name, ours, theirs, named in _shared_columns(main, other, key):
        distinct, same_set = theirs.is_unique, set(ours) == set(theirs)
        if ours.equals(theirs):
            agree |= distinct and (bool(key) or not _counts_rows(ours))
        elif same_set and distinct and (key or not _is_index(name, ours)):
            order = theirs.get_indexer(ours)
            return {k: _reordered(entry, order, len(theirs)) for k, entry in other.items()}
        elif same_set and ours.sort_values().equals(theirs.sort_values()):
            faults.append(f"list `{name}` in different orders, and it may not name their rows")
        elif named or (distinct and ours.is_unique and theirs.isin(ours).any()):
            lone = [*ours.difference(theirs), *theirs.difference(ours)]
            fault = f"only one has {lone[0]!r}" if lone else "some are repeated"
            if key or not (_is_index(name, ours) or (_counts_rows(ours) and _counts_rows(theirs))):
                faults.append(f"have ids in `{name}` that match only in part: {fault}")
    if not agree:
        require(not faults, f"{files} {''.join(faults[:1])}. {remedy}")
        require(not key, f"{files} don't both have a column {key}. {remedy}")
        ordered = all(entry.ordered for entry in (*main.values(), *other.values()))
        require(ordered, f"{files} can't be paired: the shards' names give no order. {remedy}")
    return other


def _shared_columns(
    main: Entries, other: Entries, key: str | None
) -> Iterator[tuple[str, pd.Index, pd.Index, bool]]:
    """Columns of one name, with whether it is an id's; then ids whose names differ."""
    ours, theirs = _columns(main), _columns(other)
    pairs = [(name, name) for name in ours if name in theirs]
    pairs += [(a, b) for a in ours if ours[a].is_id for b in theirs if theirs[b].is_id and a != b]
    for a, b in [pair for pair in pairs if not key or column_key(key) in pair]:
        with contextlib.suppress(InputError):  # A column that is not in use may be unreadable.
            named = a == b and (bool(key) or ours[a].is_id or theirs[b].is_id)
            yield a, _ids(ours[a]), _ids(theirs[b]), named


def _columns(entries: Entries) -> Entries:
    dimensions = {name for entry in entries.values() for name in entry.columns}
    return {
        column_key(name): entry._replace(is_id=entry.is_id or is_named(ID_NAME, name))
        for name, entry in entries.items()
        if len(entry.shape) == 1 and entry.dtype.kind != "O" and name not in dimensions
        if entry.is_id or not (entry.is_float or name.isdecimal() or not name)
    }


def _ids(entry: Entry) -> pd.Index:
    values = entry.read()
    whole = values.dtype.kind == "f" and (values % 1 == 0).all()
    return pd.Index((values.astype(np.int64) if whole else values).astype(str))


def _counts_rows(ids: pd.Index) -> bool:
    return any(ids.equals(pd.Index(np.arange(len(ids)) + one).astype(str)) for one in (0, 1))


def _is_index(name: str, ids: pd.Index) -> bool:
    return bool(INDEX_NAME.fullmatch(name)) and ids.str.isdecimal().all()


def _reordered(entry: Entry, order: np.ndarray, rows: int) -> Entry:
    if entry.shape[:1] != (rows,):
        return entry
    return entry._replace(
        shape=(len(order), *entry.shape[1:]), read=lambda: entry.read()[order], blocks=None
    )
