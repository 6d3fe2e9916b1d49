"""From a table's columns to arrays: a column of vectors, a column per dimension, ids and names."""

import contextlib
import functools
import hashlib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jepa_readability.formats.arrays import UNNAMED, Entries, Entry, RaggedError
from jepa_readability.formats.names import (
    ENDS_IN_ID,
    ID_NAME,
    LABEL_NAME,
    SUBJECT_NAME,
    column_key,
    is_named,
)
from jepa_readability.runtime.errors import InputError, require, warn

_NUMBERED = re.compile(r"(.*?)[\W_]*(\d{1,9})\]?")
_FRACTION = re.compile(r"\W?\d[\d\s.,]*[.,]\d+\W?")  # However it is written, as in (1,234.5).
_TOTAL = re.compile(r"(grand_|sub_?|column_)?(totals?|sums?)|mean|average|avg|std|median|all")
_BATCH, _COLUMNS, _LONGEST_TEXT = 1024, 64, 240


class Table(NamedTuple):
    file: Path
    head: pa.RecordBatch  # The first rows, which give the columns' names and types.
    rows: int
    batches: Callable[[list[str]], Iterator[pa.RecordBatch]]  # Of these columns.
    place: Callable[[int], str]  # Of a row, such as "line 3".
    # The type of the matrix that these columns make, from the type in which they are held.
    precision: Callable[[list[str], np.dtype], np.dtype] = lambda _, dtype: dtype

    def refuse(self, row: int, column: str, fault: str) -> InputError:
        return InputError(f"{self.file}, {self.place(row)}, column {column!r}: {fault}")


@contextlib.contextmanager
def open_parquet(file: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(file, buffer_size=2**16, pre_buffer=False) as parquet:
            yield parquet
    except (pa.ArrowException, OSError) as error:
        cause = f"it is cut off or damaged ({' '.join(str(error).split())})"
        raise InputError(f"Can't read {file}: {cause}. Save it again.") from error


def parquet_entries(file: Path) -> Entries:
    """A Parquet file's arrays. Each is read in batches, from its own columns alone."""

    def batches(columns: list[str], size: int = _BATCH) -> Iterator[pa.RecordBatch]:
        with open_parquet(file) as parquet:
            yield from parquet.iter_batches(size, columns=columns, use_threads=False)

    with open_parquet(file) as parquet:
        rows = parquet.metadata.num_rows
        require(rows, f"{file} has no rows. Save it again.")
        names = parquet.schema_arrow.names
    _require_distinct(file, names)
    columns = []
    for left in range(0, len(names), _COLUMNS):
        some = names[left : left + _COLUMNS]
        columns += next(batches(some, 64)).select(some).columns
    head = pa.record_batch(columns, names)
    table = Table(file, head, rows, batches, lambda row: f"row {row + 1}")
    return table_entries(without_totals(table))


def table_entries(table: Table, named: bool = True) -> Entries:
    """Each column, and each matrix that columns make together. `named` says there is a header."""
    names = table.head.schema.names
    _require_distinct(table.file, names)
    entries = {name: _column_entry(table, name) for name in names}
    numeric = [name for name in names if _holds_numbers(table.head[name])]

    groups = _numbered(names, set(numeric)) if named else {}
    floats = [key for key, entry in entries.items() if entry.is_float]
    has_vectors = any(entries[key].is_matrix for key in floats)
    if not has_vectors and set(floats).isdisjoint(n for group in groups.values() for n in group):
        taken = {name for group in groups.values() for name in group}
        labels = {n for n in numeric if is_named(LABEL_NAME, n) or is_named(SUBJECT_NAME, n)}
        labels |= {n for n in numeric if is_named(ENDS_IN_ID, n) and not entries[n].is_float}
        rest = [name for name in numeric if name not in taken and name not in labels]
        groups.setdefault(UNNAMED, [name for name in rest if not entries[name].is_id])
    if names[1:] and len((first := entries[names[0]]).shape) == 1:
        paths = first.dtype.kind == "U" and len(set(first.read())) == table.rows
        if paths or (not named and _counts_rows(first)):
            entries[names[0]] = first._replace(is_id=True)

    matrices = {}
    for key, group in groups.items():
        if len(group) > 1 and _counts_rows(entries[group[0]]):
            entries[group[0]], group = entries[group[0]]._replace(is_id=True), group[1:]
        if len(columns := _without_names(group, entries)) > 1:
            types = {entries[name].dtype for name in columns if entries[name].dtype.kind != "U"}
            dtype = np.result_type(*types or [float])
            read = functools.partial(_read_matrix, table, columns, dtype)
            entry = Entry((table.rows, len(columns)), dtype, read, tuple(columns))
            matrices[f"{key}*" if key in entries else key] = entry
    return matrices | entries


def _require_distinct(file: Path, names: list[str]) -> None:
    for name, count in Counter(names).items():
        require(count == 1, f"{file} has {count} columns named {name!r}. Rename them.")


def is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _dtype(kind: pa.DataType) -> np.dtype:
    if pa.types.is_decimal(kind) or pa.types.is_null(kind):
        return np.dtype(float)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return np.dtype(kind.to_pandas_dtype())
    return _dtype(kind.value_type) if pa.types.is_dictionary(kind) else np.dtype(str)


def _holds_numbers(column: pa.Array) -> bool:
    """A stray word doesn't make a dimension a column of text, which would be left out unseen."""
    if _is_text(column.type):
        cells = [cell for cell in column.to_pylist() if cell]
        return 2 * sum(is_number(c) or bool(_FRACTION.fullmatch(c)) for c in cells) >= len(column)
    return _dtype(column.type).kind != "U"


def _numbered(names: Sequence[str], numeric: set[str]) -> dict[str, list[str]]:
    """Columns such as `dim_0`, `dim_1` and so on, by their prefix and in their numbers' order."""
    groups = defaultdict(list)
    for name in names:
        if (match := _NUMBERED.fullmatch(name)) and not ID_NAME.fullmatch(column_key(name)):
            groups[match[1]].append((int(match[2]), name))
    return {
        prefix: [name for _, name in sorted(group)]
        for prefix, group in groups.items()
        if sum(name in numeric for _, name in group) > 1
    }


def _counts_rows(entry: Entry) -> bool:
    values = entry.read()
    return values.dtype.kind in "iuf" and len(values) > 2 and bool((np.diff(values) == 1).all())


def _without_names(group: list[str], entries: Entries) -> list[str]:
    """Beside fractions, whole numbers that vary are ids or labels, if they come first or last."""
    if not any(entries[name].is_float for name in group):
        return group

    def is_name(name: str) -> bool:
        values = entries[name].read()
        if values.dtype.kind == "U":
            return False
        values = values[~np.isnan(values)].astype(float)
        return bool((values == values.round()).all()) and len(np.unique(values)) > 1

    start = next((i for i, name in enumerate(group) if not is_name(name)), 0)
    stop = next((i for i in range(len(group), 0, -1) if not is_name(group[i - 1])), len(group))
    floats = (entries[name].read() for name in group if entries[name].is_float)
    fractions = any((values != values.round()).any() for values in floats)
    return group[start:stop] if fractions else group


def _column_entry(table: Table, name: str) -> Entry:
    column, shape = _storage(table.head[name]), [table.rows]
    while _is_list(column.type):
        lengths = pc.list_value_length(column).drop_null().to_numpy()
        shape.append(int(np.bincount(lengths, minlength=1).argmax()))
        column = column.flatten()
    dtype = _dtype(column.type)
    if len(shape) == 1:
        read = functools.partial(_read_column, table, name, dtype)
        if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
            dtype = np.dtype(object)  # Such as images, which are read only on request.
        return Entry((table.rows,), dtype, read, is_id=bool(ID_NAME.fullmatch(column_key(name))))
    whole = (table.rows, *getattr(table.head[name].type, "shape", shape[1:]))
    held = np.dtype(object) if dtype.kind == "U" and not _holds_numbers(column) else dtype
    return Entry(whole, held, lambda: _read_vectors(table, name, shape, dtype).reshape(whole))


def _storage(column: pa.Array) -> pa.Array:
    return column.storage if isinstance(column, pa.ExtensionArray) else column


def _read_column(table: Table, name: str, dtype: np.dtype) -> np.ndarray:
    """A missing number is NaN, and missing text is empty."""
    column = pa.chunked_array(batch[name] for batch in table.batches([name]))
    if dtype.kind == "U":
        return np.array(list(map(_text, column.to_pylist())), str)
    dtype = np.dtype(float) if column.null_count and dtype.kind != "f" else dtype
    return column.cast(pa.from_numpy_dtype(dtype), safe=False).to_numpy()


def _text(cell: object) -> str:
    """A long text is cut to a digest, since NumPy gives every cell the room of the longest."""
    text = unicodedata.normalize("NFC", "" if cell is None else str(cell).strip())
    if len(text) <= _LONGEST_TEXT:
        return text
    return text[:_LONGEST_TEXT] + hashlib.sha256(text.encode()).hexdigest()[:16]


def _is_like_the_rest(rest: np.ndarray, row: np.ndarray) -> bool:
    """Whether a row of several floats (columns,) is no summary of the `rest` (columns, rows).

    An id may be a word such as ALL. A summary lies at the others' centre or outside their range.
    """
    if len(row) < 2 or not np.isfinite(row).all():
        return False
    spread = np.nanstd(rest, 1)
    summaries = np.nanmean(rest, 1), np.nanmedian(rest, 1), spread
    is_summary = any((np.abs(row - x) <= 0.06 * spread).all() for x in summaries)
    is_sum = np.allclose(row, np.nansum(rest, 1), 1e-3, 0.06 * spread.max())
    return bool((np.abs(row - summaries[0]) <= 6 * spread).all() and not (is_summary or is_sum))


def without_totals(table: Table) -> Table:
    """Less any last rows that sum up the others, as their names or their values show."""
    kinds = {field.name: field.type for field in table.head.schema}
    texts = [name for name, kind in kinds.items() if _is_text(kind)]
    floats = [name for name, kind in kinds.items() if pa.types.is_floating(kind)][:8]
    # A row's name is in the first column, or in the index that pandas saved.
    titles = [n for n in texts if n == next(iter(kinds)) or is_named(ID_NAME, n)][:2]
    names = [_read_column(table, name, np.dtype(str)) for name in titles if len(kinds) > 1]
    numbers = np.array([_read_column(table, name, np.dtype(float)) for name in floats])

    def is_total(row: int) -> bool:
        if any(_TOTAL.fullmatch(column_key(x[row])) and x[row] not in x[:row] for x in names):
            return not (floats and _is_like_the_rest(numbers[:, :row], numbers[:, row]))
        if len(floats) < 2:
            return False
        sums, last = numbers[:, :row].sum(1), numbers[:, row]
        return bool(np.abs(last - sums).max() < 1e-3 * np.abs(sums).max())

    rows = table.rows
    while rows > 3 and is_total(rows - 1):
        rows -= 1
    if rows == table.rows:
        return table
    warn(f"{table.file} ends with totals, from {table.place(rows)}, which are left out.")

    def batches(columns: list[str]) -> Iterator[pa.RecordBatch]:
        left = rows
        for batch in table.batches(columns):
            if left > 0:
                yield batch.slice(0, left)
            left -= len(batch)

    return table._replace(head=table.head.slice(0, rows), rows=rows, batches=batches)


def _numbers(table: Table, name: str, values: pa.Array, start: int, per_row: int) -> np.ndarray:
    """`values`, which are `per_row` to each row from `start`, unless one is no number."""
    if values.null_count:
        row = start + pc.index(values.is_null(), True).as_py() // per_row
        raise table.refuse(row, name, "a number is missing or NaN. Fill it in, or drop the row.")
    if _dtype(values.type).kind != "U":
        return values.to_numpy(zero_copy_only=False)
    cells = list(map(str, values.to_pylist()))
    for index, cell in enumerate(cells):
        if not is_number(cell):
            fault = f"{cell[:40]!r} is no number. Fix it, or drop the row."
            raise table.refuse(start + index // per_row, name, fault)
    return np.array(cells, float)


def _read_matrix(table: Table, columns: list[str], dtype: np.dtype) -> np.ndarray:
    matrix = np.empty((table.rows, len(columns)), table.precision(columns, dtype))
    # A few columns at a time, since Parquet holds a whole page of each column that is open.
    for left in range(0, len(columns), _COLUMNS):
        some, start = columns[left : left + _COLUMNS], 0
        for batch in table.batches(some):
            block = [_numbers(table, name, batch[name], start, 1) for name in some]
            matrix[start : start + len(batch), left : left + _COLUMNS] = np.stack(block, axis=1)
            start += len(batch)
    return matrix


def _read_vectors(table: Table, name: str, shape: list[int], dtype: np.dtype) -> np.ndarray:
    array = np.empty(shape, float if dtype.kind == "U" else table.precision([name], dtype))
    start = 0
    for batch in table.batches([name]):
        values, per_row = _storage(batch[name]), 1
        for size in shape[1:]:
            lengths = pc.list_value_length(values).fill_null(0).to_numpy()
            if len(wrong := np.flatnonzero(lengths != size)):
                fault = f"{lengths[wrong[0]]} values, where other rows have {size}."
                row = start + int(wrong[0]) // per_row
                raise RaggedError(table.refuse(row, name, fault))
            values, per_row = values.flatten(), per_row * size
        numbers = _numbers(table, name, values, start, per_row)
        array[start : start + len(batch)] = numbers.reshape(len(batch), *shape[1:])
        start += len(batch)
    return array
