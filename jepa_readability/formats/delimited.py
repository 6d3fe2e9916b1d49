"""CSV and TSV files, with or without a header."""

import contextlib
import csv
import functools
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jepa_readability.formats.arrays import Entries
from jepa_readability.formats.names import BLANKS, ID_NAME, LABEL_NAME, column_key
from jepa_readability.formats.tables import Table, is_number, table_entries, without_totals
from jepa_readability.runtime.errors import InputError, list_names, require, warn

_SAMPLE = 64  # Rows that show the layout.
_LONGEST_LINE, _LONGEST_CELL = 2**22, 2**30
_BLOCK = 2**16
_STRAY_QUOTE = re.compile(r'(?<![^\t])"(?!(?:[^"]|"")*+"(?:\t|$))')
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_DIGITS = re.compile(r"\d+")
_FAULT = re.compile(r"#[A-Z/0]+[!?]?|Err:\d+")  # Of a spreadsheet's formula.
_VECTOR = re.compile(r"\s*\[\s*[-+.\d]")

Row = tuple[int, list[str]]  # Its first line, from 1, and its cells.


@contextlib.contextmanager
def open_text(file: Path) -> Iterator[TextIO]:
    try:
        with file.open(encoding="utf-8-sig") as text:
            yield text
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error


def csv_rows(file: Path, lines: Iterable[str], above: int = 0, **dialect: Any) -> Iterator[Row]:
    """The rows in the `lines` of a file, which has `above` lines before them."""
    csv.field_size_limit(_LONGEST_CELL)
    reader, line = csv.reader(lines, **dialect), above + 1
    try:
        for cells in reader:
            yield line, cells
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{file}, line {line}: {error}. Fix its quotes.") from error


class Dialect(NamedTuple):
    file: Path
    delimiter: str
    quoted: bool = True

    def rows(self, first_line: int = 1) -> Iterator[Row]:
        """The rows that aren't blank. Arrow reads faster, but doesn't count lines."""
        quoting = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        with open_text(self.file) as text:
            for line, cells in csv_rows(self.file, text, delimiter=self.delimiter, quoting=quoting):
                if line >= first_line and (len(cells) > 1 or "".join(cells).strip()):
                    yield line, [cell.strip() for cell in cells]

    def top(self) -> list[Row]:
        return list(itertools.islice(self.rows(), _SAMPLE))


def delimited_entries(file: Path, rows: int | None = None) -> Entries:
    """A text table's arrays. Without a header, its columns are named 0, 1 and so on.

    Args:
      file: the table, in UTF-8.
      rows: how many rows it should have, if known. That tells a header from a first label.
    """
    dialect = _dialect(file)
    top = dialect.top()
    width = _width(top)
    top = list(itertools.dropwhile(lambda row: _is_title(row[1], width), top))
    top = _with_one_header(top, file)
    require(
        top[1:] or (top and any(map(_is_value, top[0][1]))), f"{file} has no rows. Save it again."
    )
    commas = [cell for _, cells in top for cell in cells if _DECIMAL_COMMA.fullmatch(cell)]
    point = "." if all(map(_THOUSANDS.fullmatch, commas)) else ","
    sample = [[cell.replace(point, ".") for cell in cells] for _, cells in top]
    named = _has_header(sample)
    if named is None:
        # With no count to go by, TensorBoard's rule: only several columns have a header.
        named = sum(1 for _ in dialect.rows(top[0][0])) - 1 == rows if rows else width > 1
        if named:
            warn(f"Taking line {top[0][0]} of {file} for a header.")

    header, first_line = top[0][1], top[named][0]
    names = [str(index) for index in range(len(header) if named else width)]
    if named:
        header[0] = header[0].removeprefix("#").strip()  # As numpy.savetxt writes it.
        # As pandas names them. A table that it saved twice already has such a name.
        blanks = (f"Unnamed: {index}" for index in range(len(header)))
        blanks = (f"{blank}.1" if blank in header else blank for blank in blanks)
        names = [name or blank for name, blank in zip(header, blanks, strict=True)]
    columns = zip(names, zip(*sample[named:], strict=False), strict=False)
    types = {name: kind for name, cells in columns if (kind := _likely_type(cells))}
    table = _parse(dialect, names, first_line, point, types)
    # Spreadsheets leave rows of nothing at the end, and a last delimiter makes such a column.
    while min(table.shape) > 1 and all(
        column[-1].as_py() in (None, "") for column in table.columns
    ):
        table = table.slice(0, len(table) - 1)
    while table.num_columns > 1 and pa.types.is_null(table.field(-1).type):
        if named and header[table.num_columns - 1]:
            break
        table = table.remove_column(table.num_columns - 1)

    def place(row: int) -> str:
        return f"line {next(itertools.islice(dialect.rows(first_line), row, None), [row + 1])[0]}"

    def batches(columns: list[str]) -> Iterator[pa.RecordBatch]:
        return iter(table.select(columns).to_batches())

    table = pa.table([_typed(column, point) for column in table.columns], table.column_names)
    head = table.slice(0, _SAMPLE).combine_chunks().to_batches()[0]
    precision = functools.partial(_precision, table)
    whole = Table(file, head, len(table), batches, place, precision)
    # In word vectors, "total" is a word like any other.
    return table_entries(whole if dialect.delimiter == " " else without_totals(whole), named)


def _width(top: list[Row]) -> int:
    return max(statistics.multimode(len(cells) for _, cells in top), default=0)


def _dialect(file: Path) -> Dialect:
    # Word vectors, as GloVe and word2vec write them: any word, and then numbers.
    words = Dialect(file, " ", False)
    if (top := words.top())[1:] and all(
        len(cells) > 2 and all(map(is_number, filter(None, cells[1:]))) for _, cells in top[1:]
    ):
        return words
    delimiter = "\t" if file.suffix.lower() == ".tsv" else ","
    for other in "\t;|, ":
        top = Dialect(file, other).top()
        # One column of labels may hold spaces, and in a .tsv anything but a tab.
        in_text = other == " " or delimiter == "\t" != other
        numbers = all(is_number(cell) for _, cells in top[1:] for cell in cells)
        if _width(top) > 1 and (numbers or not in_text):
            delimiter = other
            break
    if delimiter != "\t":
        return Dialect(file, delimiter)
    # TensorBoard quotes nothing, so a label may open a quote and never close it.
    with open_text(file) as text:
        stray = any('"' in line and _STRAY_QUOTE.search(line) for line in text)
    return Dialect(file, "\t", not stray)


def _is_title(cells: list[str], width: int) -> bool:
    comment = cells[0].startswith("#") and len(cells) != width
    alone = not any(cells[1:]) and not is_number(cells[0])
    sizes = len(cells) == 2 < width and all(map(str.isdecimal, cells))  # As word2vec begins.
    return width > 1 and (comment or alone or sizes or cells[0].startswith("sep="))


def _with_one_header(top: list[Row], file: Path) -> list[Row]:
    """Less a row that groups the columns' names, and any rows of units or remarks under those."""
    body = list(zip(*(cells for _, cells in top[3:]), strict=False))
    numeric = [i for i, cells in enumerate(body) if 2 * sum(map(_is_value, cells)) > len(cells)]

    def is_heading(cells: list[str]) -> bool:
        above = [cells[i] for i in numeric if i < len(cells)]
        words = any(cell.lower() not in BLANKS for cell in above) or _is_title(cells, len(body))
        return words and not any(map(_is_value, above))

    if not numeric or not is_heading(first := top[0][1]):
        return top
    if len(set(first[1:])) < len(first[1:]) and _has_header([cells for _, cells in top[1:]]):
        top = top[1:]

    def is_remark(row: Row) -> bool:
        """A row of data whose numbers are faults has an id or a class like the others'."""
        cells = row[1]
        texts = [i for i in range(min(len(body), len(cells))) if i not in numeric and cells[i]]
        is_like = any(
            _DIGITS.sub("0", cells[i]) in {_DIGITS.sub("0", x) for x in body[i]} for i in texts
        )
        return is_heading(cells) and not is_like and not any(map(_FAULT.fullmatch, cells))

    remarks = list(itertools.takewhile(is_remark, top[1:3]))
    for line, cells in remarks:
        warn(f"Taking line {line} of {file} for units or remarks: {list_names(cells[:4])}.")
    return [top[0], *top[1 + len(remarks) :]]


def _has_header(sample: list[list[str]]) -> bool | None:
    """None if the first row could be either."""
    first, *body = sample
    if not body:
        return False
    columns = list(zip(first, itertools.zip_longest(*body, fillvalue=""), strict=False))
    numeric = [top for top, cells in columns if 2 * sum(map(_is_value, cells)) >= len(cells)]
    words = [top for top in numeric if top and not _is_value(top)]
    # A lone word among fractions is a fault in the first row.
    if words and all(top.isdecimal() or not _is_value(top) for top in first):
        return True
    # pandas numbers the columns that have no name.
    if numbers := [top for top in numeric if top]:
        counting = any(numbers == [str(i + one) for i in range(len(numbers))] for one in (0, 1))
        fractions = any(is_number(c) and not c.lstrip("-").isdecimal() for c in body[0])
        plain = len(numbers) > 3 or not first[0] or (fractions and len(numbers) > 1)
        return counting and (plain or None)
    if any(top in cells for top, cells in columns if top):
        return False
    keys = [column_key(top) or top for top in first]
    return any(ID_NAME.fullmatch(key) or LABEL_NAME.fullmatch(key) for key in keys) or None


def _is_value(cell: str) -> bool:
    return is_number(cell) or cell.lower() in ("true", "false") or bool(_VECTOR.match(cell))


def _likely_type(cells: tuple[str, ...]) -> pa.DataType | None:
    if all(map(str.isdecimal, cells)) and any(cell != str(int(cell)) for cell in cells):
        return pa.string()  # For `_typed`, since 01 and 1 may be two ids.
    if all(map(is_number, cells)):
        return pa.int64() if all(cell.lstrip("-").isdecimal() for cell in cells) else pa.float64()
    others = {"true", "false", *map(str.lower, pyarrow.csv.ConvertOptions().null_values)}
    return None if any(is_number(c) or c.lower() in others for c in cells) else pa.string()


def _parse(
    dialect: Dialect, names: list[str], first_line: int, point: str, types: dict[str, pa.DataType]
) -> pa.Table:
    """The table. Arrow keeps all its text in memory, unless told the columns' `types`."""

    def read(types: dict[str, pa.DataType]) -> pa.Table:
        return pyarrow.csv.read_csv(
            dialect.file,
            pyarrow.csv.ReadOptions(
                column_names=names,
                skip_rows=first_line - 1,
                block_size=_LONGEST_LINE,
                use_threads=False,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter,
                quote_char=dialect.quoted and '"',
                newlines_in_values=dialect.quoted,
                invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
            ),
            pyarrow.csv.ConvertOptions(column_types=types, decimal_point=point),
        )

    try:
        try:
            table = read(types)
        except pa.ArrowInvalid:  # A word among numbers is a fault only if its column is used.
            table = read({})
    except pa.ArrowInvalid as error:
        for line, cells in dialect.rows(first_line):
            require(
                len(cells) == len(names),
                f"{dialect.file}, line {line}: {len(cells)} cells, where the table has "
                f"{len(names)} columns. If the file is cut off, save it again; else fix that row.",
            )
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"Can't read {dialect.file} ({cause}). Fix that row.") from error
    require(
        not any(map(pa.types.is_binary, table.schema.types)),
        f"{dialect.file} is not UTF-8 text. Save it as UTF-8.",
    )
    return table


def _typed(column: pa.ChunkedArray, point: str) -> pa.ChunkedArray:
    """What a column of text holds: vectors, whole numbers with leading zeros, or else text."""
    if not pa.types.is_string(column.type):
        return column
    with contextlib.suppress(pa.ArrowInvalid):
        present = pc.if_else(pc.equal(column, ""), None, column)
        numbers = present.cast(pa.int64())
        return numbers if pc.count_distinct(numbers) == pc.count_distinct(present) else column
    if _VECTOR.match(column[0].as_py()):
        return _vectors(column)
    # So that the one cell which is no number is blamed, and not the first with a decimal comma.
    return (
        pc.replace_substring_regex(column, r"^([-+]?\d+),(\d+)$", r"\1.\2")
        if point == ","
        else column
    )


def _vectors(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cells such as `[0.5, 1]`, which is how pandas writes a column of vectors, as lists."""
    cells = pc.ascii_split_whitespace(pc.utf8_trim(pc.replace_substring(column, ",", " "), "[] \n"))
    for kind in (pa.int64(), pa.float64()):
        with contextlib.suppress(pa.ArrowInvalid):
            return cells.cast(pa.list_(kind))
    return cells  # Reading it will name the cell that is no number.


def _precision(table: pa.Table, columns: list[str], dtype: np.dtype) -> np.dtype:
    """Float32 if that is what was printed: each number is one, or has at most its nine digits."""
    for column in table.select(columns).columns:
        values = pc.list_flatten(column) if pa.types.is_list(column.type) else column
        if dtype.kind != "f" or values.type not in (pa.float64(), pa.int64()):
            continue
        for start in range(0, len(values), _BLOCK):
            block = values[start : start + _BLOCK].to_numpy()
            with np.errstate(all="ignore"):
                single = block.astype(np.float32)
                digits = block / 10 ** (np.floor(np.log10(np.abs(block))) - 8)
                short = (abs(digits - digits.round()) < 1e-5) & (abs(single / block - 1) < 1e-7)
            if not (short | (single == block)).all():
                return dtype
    return np.dtype(np.float32) if dtype.kind == "f" else dtype
