"""From a JSON Lines, JSON, CSV or Parquet file to records that know where they stood."""

import csv
import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

from jepa_readability.errors import InputError, require

Records = Iterator[tuple[str, Any]]  # Such as ("line 3", {...}).

_BETWEEN = re.compile(r"[\s,]*")
_HEADER_WITHIN = 20
_LONGEST_CELL = 2**30


def column_key(name: object) -> str:
    """A column's name without its case, spacing and punctuation."""
    return re.sub(r"[\W_]+", "_", str(name).casefold()).strip("_")


def read_records(path: Path, known: Collection[str]) -> Records:
    """The file's records. `known` column keys tell a table's header from the rows above it."""
    require(path.is_file(), f"There is no file {path}.")
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        yield from _parquet(path)
        return
    require(
        suffix in (".jsonl", ".ndjson", ".json", ".csv", ".tsv"),
        f"Can't tell the format of {path}. Save it as .jsonl, .json, .csv, .tsv or .parquet.",
    )
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from _table(file, known) if suffix in (".csv", ".tsv") else _json(file)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def _json(file: TextIO) -> Records:
    is_array = file.read(4096).lstrip().startswith("[")
    file.seek(0)
    if is_array:
        yield from _json_array(file)
        return
    for number, line in enumerate(file, 1):
        if line.strip():
            try:
                yield f"line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                raise InputError(
                    f"{file.name}, line {number}: not valid JSON ({error.msg}). Write one paper "
                    "on each line, or one array of papers."
                ) from error


def _json_array(file: TextIO) -> Records:
    """One element at a time, since `json.load` would forget their lines."""
    text, decoder = file.read(), json.JSONDecoder()
    end, counted, line = text.index("[") + 1, 0, 1
    try:
        while not text.startswith("]", start := _BETWEEN.match(text, end).end()):  # type: ignore[union-attr]
            line, counted = line + text.count("\n", counted, start), start
            record, end = decoder.raw_decode(text, start)
            yield f"line {line}", record
    except json.JSONDecodeError as error:
        raise InputError(
            f"{file.name}, line {error.lineno}: not valid JSON ({error.msg}). Mend that record."
        ) from error
    require(not text[start + 1 :].strip(), f"{file.name} goes on after its array. Save one array.")


def _table(file: TextIO, known: Collection[str]) -> Records:
    csv.field_size_limit(_LONGEST_CELL)
    top = list(itertools.islice(file, _HEADER_WITHIN)) or [""]

    def matches(choice: tuple[int, str]) -> int:
        cells = next(csv.reader([top[choice[0]]], delimiter=choice[1], skipinitialspace=True), [])
        return sum(column_key(cell) in known for cell in cells)

    above, delimiter = max(itertools.product(range(len(top)), ",;\t|"), key=matches)
    lines = itertools.chain(top[above:], file)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = above + 1
    try:
        header = next(rows, [])
        names = [key for key in map(column_key, header) if key in known]
        require(len(set(names)) == len(names), f"{file.name} repeats a column's name. Keep one.")
        width = max((i + 1 for i, name in enumerate(header) if name.strip()), default=0)
        line = above + rows.line_num + 1
        for row in rows:
            if any(cell.strip() for cell in row) and row != header:
                require(
                    len(row) >= width and not any(cell.strip() for cell in row[len(header) :]),
                    f"{file.name}, line {line}: {len(row)} cells under a header of {width}. "
                    f"Give every row all its cells, and quote any text that holds {delimiter!r}.",
                )
                yield f"line {line}", dict(zip(header, row, strict=False))
            line = above + rows.line_num + 1
    except csv.Error as error:
        raise InputError(f"{file.name}, line {line}: {error}. Mend its quotes.") from error


def _parquet(path: Path) -> Records:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"row {number}", row
    except pa.ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}). Save it again.") from error
