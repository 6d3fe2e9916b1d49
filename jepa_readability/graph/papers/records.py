"""From a JSON Lines, JSON, CSV or Parquet file to records that know where they stood."""

import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from jepa_readability.formats.delimited import csv_rows, open_text
from jepa_readability.formats.names import column_key
from jepa_readability.formats.tables import open_parquet
from jepa_readability.runtime.errors import InputError, require

Records = Iterator[tuple[str, Any]]  # Such as ("line 3", {...}).

_HEADER_WITHIN = 20
# A whole cell such as `"Burn-out" in nurses`, which no writer that quotes its cells could produce.
_QUOTED_WORD = re.compile(r'(?<![^\t]) *"[^"\t]+"(?!") *[^\s][^\t\n]*')
# Where files were joined, each may start with a byte-order mark.
_BETWEEN = re.compile(r"[\s,\ufeff]*")


def read_records(path: Path, known: Collection[str], ids: Sequence[str]) -> Records:
    """The file's records.

    Args:
      path: the file.
      known: the column keys in use. They tell a header from other rows, and a record from a
        collection of records. Other columns may come back empty.
      ids: those of them that hold an id.
    """
    require(path.is_file(), f"There is no file {path}.")
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        yield from _parquet(path, known)
        return
    require(
        suffix in (".jsonl", ".ndjson", ".json", ".csv", ".tsv"),
        f"Can't tell the format of {path}. Save it as .jsonl, .json, .csv, .tsv or .parquet.",
    )
    with open_text(path) as file:
        if suffix in (".csv", ".tsv"):
            yield from _table(path, file, known)
        else:
            for line, value in _json_values(file):
                yield from _unpack(f"line {line}", value, known, ids)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        for key, value in pairs:
            require(value == members[key], f"the key {key!r} has two values. Keep one of the two.")
    return members


# Whole numbers stay text, which is how they are used, and so may have any number of digits.
_DECODER = json.JSONDecoder(parse_int=str, object_pairs_hook=_object)


def _json_values(file: TextIO) -> Iterator[tuple[int, Any]]:
    """Each top-level value or array element with its line, which `json.load` would forget."""
    first = next(filter(None, map(str.strip, file)), "")
    file.seek(0)
    by_line = first.startswith("{") and first.endswith("}")  # JSON Lines are streamed.
    for number, text in enumerate(file if by_line else [file.read()], 1):
        yield from _values(file.name, text, number)


def _values(name: str, text: str, first_line: int) -> Iterator[tuple[int, Any]]:
    line, counted, end, in_array = first_line, 0, 0, False
    try:
        while (start := _BETWEEN.match(text, end).end()) < len(text) or in_array:  # type: ignore[union-attr]
            line, counted = line + text.count("\n", counted, start), start
            if text.startswith("]" if in_array else "[", start):
                end, in_array = start + 1, not in_array
            else:
                value, end = _DECODER.raw_decode(text, start)
                yield line, value
    except json.JSONDecodeError as error:
        line = first_line + text.rstrip().count("\n", 0, error.pos)
        raise InputError(
            f"{name}, line {line}: not valid JSON ({error.msg}). Fix that record."
        ) from error
    except RecursionError as error:
        raise InputError(f"{name}, line {line}: nested too deeply. Flatten that record.") from error
    except InputError as error:
        raise InputError(f"{name}, line {line}: {error}") from error


def _unpack(place: str, value: Any, known: Collection[str], ids: Sequence[str]) -> Records:
    """A JSON value as one record, or as the records that it holds."""
    members = value if isinstance(value, dict) else {}
    named = any(column_key(name) in known for name in members)
    if members and all(isinstance(member, dict) for member in members.values()):
        if named:  # By column and then by row, as pandas saves a table.
            rows = dict.fromkeys(itertools.chain(*members.values()))
            members = {row: {name: v.get(row) for name, v in value.items()} for row in rows}
        for key, record in members.items():
            has_id = any(column_key(name) in ids for name in record)
            yield f"entry {key!r}", record if has_id else {ids[0]: key} | record
        return
    lists = [
        name
        for name, member in members.items()
        if isinstance(member, list) and member and isinstance(member[0], dict)
    ]
    if len(lists) == 1 and not named:  # Such as {"count": 2, "papers": [...]}.
        for number, record in enumerate(members[lists[0]], 1):
            yield f"{place}, item {number} of {lists[0]!r}", record
    else:
        yield place, value


def _table(path: Path, file: TextIO, known: Collection[str]) -> Records:
    top = list(itertools.islice(file, _HEADER_WITHIN)) or [""]

    def names(row: Iterable[str]) -> list[str]:
        return [key for key in map(column_key, row) if key in known]

    def matches(choice: tuple[int, str]) -> int:
        rows = csv_rows(path, [top[choice[0]]], delimiter=choice[1], skipinitialspace=True)
        return sum(len(names(row)) for _, row in rows)

    above, delimiter = max(itertools.product(range(len(top)), ",;\t|"), key=matches)
    # Where exports were joined, each may start with a byte-order mark.
    lines = (line.removeprefix("\ufeff") for line in itertools.chain(top[above:], file))
    if delimiter == "\t":
        lines = (_QUOTED_WORD.sub(_quoted, line) for line in lines)
    rows = csv_rows(path, lines, above, delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    for line, row in rows:
        place, keys = f"{path}, line {line}", names(row)
        if not header or len(set(keys)) > max(len(names(header)) / 2, 1):
            require(len(set(keys)) == len(keys), f"{place} repeats a column's name. Keep one.")
            header = row
        elif any(cell.strip() for cell in row):
            width = max((i + 1 for i, name in enumerate(header) if name.strip()), default=0)
            require(
                len(row) >= width and not any(cell.strip() for cell in row[len(header) :]),
                f"{place}: {len(row)} cells under a header of {width}. "
                f"Give every row all its cells, and quote any text that holds {delimiter!r}.",
            )
            yield f"line {line}", dict(zip(header, row, strict=False))


def _quoted(cell: re.Match) -> str:
    return '"' + cell[0].replace('"', '""') + '"'


def _parquet(path: Path, known: Collection[str]) -> Records:
    with open_parquet(path) as file:
        # Only the columns in use are read, since Python can't hold every value that Arrow can.
        empty = dict.fromkeys(file.schema_arrow.names)
        batches = file.iter_batches(1024, columns=[n for n in empty if column_key(n) in known])
        try:
            for number, row in enumerate((r for batch in batches for r in batch.to_pylist()), 1):
                yield f"row {number}", empty | row
        except (OverflowError, ValueError) as error:
            remedy = "Save the papers' columns as text."
            raise InputError(f"{path} has an unreadable value ({error}). {remedy}") from error
