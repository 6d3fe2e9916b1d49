"""Tables of labels for image files, joined by whichever column names the images."""

import tempfile
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd

from jepa_readability.formats.arrays import UNNAMED, Entries
from jepa_readability.formats.listing import Opener
from jepa_readability.formats.names import ENDS_IN_ID, ID_NAME, INDEX_NAME, SIDES, is_named, side_in
from jepa_readability.formats.reading import open_arrays
from jepa_readability.runtime.errors import InputError, blaming, list_names, require, warn
from jepa_readability.runtime.options import option

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")  # As on Hugging Face.
_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet", ".txt")
_MOST_TABLES = 16  # At one depth. More are notes on single images or classes.


def with_tables(
    path: Path,
    files: Mapping[str, Opener],
    names: list[str],
    columns: pd.DataFrame,
    given: Path | None,
    searches: bool,
) -> tuple[pd.DataFrame, list[str]]:
    """The `columns` that the folders give the images, with their tables'; and the files used.

    Args:
      path: the folder or the zip.
      files: its files that are no images.
      names: its images.
      columns: a row for each of those.
      given: the user's table, which is then the only one.
      searches: whether a table of any name counts, if it names the images.
    """
    sides = columns.get("split", pd.Series("", columns.index)).tolist()
    if given:
        is_inside = path.is_dir() and given.resolve().is_relative_to(path.resolve())
        name = given.resolve().relative_to(path.resolve()).as_posix() if is_inside else given.name
        tables = {name: _joined(read_table(given, str(given)), name, str(given), names, sides)}
    elif metadata := [x for x in files if x.rpartition("/")[2].lower() in _METADATA]:
        tables = {
            x: _joined(_read(path, x, files[x]), x, f"{path}/{x}", names, sides) for x in metadata
        }
    else:
        tables = dict(_found(path, files, names, sides, columns)) if searches else {}
    if not tables:
        return columns, []

    told = {name: side for name in tables if (side := _side_of(name))}
    if searches and len(set(told.values())) > 1 and "split" not in columns:  # Such as train.csv.
        tables = {
            k: x if "split" in x else x.assign(split=told.get(k, "")) for k, x in tables.items()
        }
    table = pd.concat(tables.values())
    require(not given or len(table.columns), f"{given} names the images, but has no factor.")
    twice = [names[row] for row in table.index[table.index.duplicated()][:3]]
    remedy = f"Choose one with {option('data.table')}." if len(tables) > 1 else "Keep one row."
    require(
        not twice, f"{list_names(list(tables))} of {path} list {list_names(twice)} twice. {remedy}"
    )
    listed, table = columns.index.isin(table.index), table.reindex(columns.index)
    for key in table.columns.intersection(columns.columns) if searches else ():
        if not pd.api.types.is_numeric_dtype(table[key]):  # Folders speak for the other images.
            is_same = set(table[key][listed]) <= set(columns[key])
            table[key] = table[key].where(listed, columns[key]) if is_same else table[key]
    return columns.drop(columns=table.columns, errors="ignore").join(table), list(tables)


def _found(
    path: Path,
    files: Mapping[str, Opener],
    names: list[str],
    sides: list[str],
    columns: pd.DataFrame,
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Where folders give classes, a table can only supply those of the other images."""
    candidates = [name for name in files if name.lower().endswith(_SUFFIXES)]
    depths = Counter(name.count("/") for name in candidates)
    classes = set(columns.get("label", ())) - {""}
    is_complete = bool(classes) and all(columns.label)
    for name in candidates:
        may_split = "split" not in columns and bool(_side_of(name))
        is_example = "submission" in name.lower()  # A contest's, whose labels are made up.
        if depths[name.count("/")] > _MOST_TABLES or is_example or (is_complete and not may_split):
            continue
        try:
            table = _read(path, name, files[name])
        except InputError:
            if classes or name.lower().endswith(".txt"):  # Such as a README.
                continue
            raise
        if 2 * _best_match(table, name, names, sides)[1].nunique() < len(table):
            continue
        table = _joined(table, name, f"{path}/{name}", names, sides)
        if classes:
            if not may_split:
                table = table[(columns.label[table.index] == "").to_numpy()]
            table = table.astype(str)
            keys = [key for key in table if table[key].isin(classes).all() and not is_complete]
            table = table[keys[:1]].set_axis(["label"][: len(keys)], axis=1)
        if may_split or (table.nunique() > 1).any():
            yield name, table


def _side_of(name: str) -> str:
    told = side_in(PurePosixPath(name).stem)
    return SIDES[told[0]] if told else ""


def _read(path: Path, name: str, opener: Opener) -> pd.DataFrame:
    if path.is_dir():
        return read_table(path / name, f"{path}/{name}")
    with opener() as stream, tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, PurePosixPath(name).name)).write_bytes(stream.read())
        return read_table(file, f"{path}/{name}")


def read_table(file: Path, shown: str) -> pd.DataFrame:
    try:
        if file.suffix.lower() != ".jsonl":
            return _with_labels_apart(plain_columns(open_arrays(file).entries))
        with blaming(f"Can't read {file}", "Save it as UTF-8, with an object on each line."):
            table = pd.read_json(
                file, lines=True, dtype=False, convert_dates=False, encoding="utf-8-sig"
            )
    except InputError as error:
        raise InputError(str(error).replace(str(file), shown)) from error
    if nested := [k for k in table if any(isinstance(x, list | dict) for x in table[k])]:
        warn(f"Not used from {shown}, as no single values: {list_names(nested)}.")
    return table.drop(columns=nested)


def _with_labels_apart(table: pd.DataFrame) -> pd.DataFrame:
    """Lines such as `cat/1.jpg 0`, which a reader of tables takes for one text each."""
    if list(table) != ["0"]:
        return table
    parts = table["0"].astype(str).str.extract(r"^(?P<file_name>.+\.\w+) (?P<label>\d+)$")
    return table if parts.isna().any(axis=None) else parts.astype({"label": int})


def plain_columns(entries: Entries) -> pd.DataFrame:
    """Those that hold one plain value in each row."""
    plain = {k: x for k, x in entries.items() if len(x.shape) == 1 and x.dtype != object}
    return pd.DataFrame({key: entry.read() for key, entry in plain.items() if key != UNNAMED})


def _joined(
    table: pd.DataFrame, name: str, shown: str, names: list[str], sides: list[str]
) -> pd.DataFrame:
    """Indexed by the images' numbers, and less the column that names them."""
    key, rows = _best_match(table, name, names, sides)
    require(
        rows.notna().any(),
        f"No column of {shown} names the images, as in {names[0]}. It has "
        f"{list_names(list(map(str, table)))}.",
    )
    if list(table) == ["0"] and np.isnan(rows.iloc[0]):  # The header of a lone column.
        table, rows = table[1:], rows[1:]
    absent = table[key][rows.isna()].astype(str).tolist()
    require(
        not absent,
        f"{shown} lists {list_names(absent[:3])}, which it lacks or has twice among the images. "
        "Mend or remove those rows.",
    )
    return table.drop(columns=key).set_axis(rows.astype(int))


def _best_match(
    table: pd.DataFrame, name: str, names: list[str], sides: list[str]
) -> tuple[str, pd.Series]:
    """The column that names the most images, and each of its rows' image or NaN."""
    home = name.removesuffix(PurePosixPath(name).name)
    beside = {row: x.removeprefix(home) for row, x in enumerate(names) if x.startswith(home)}
    # Splits may number their images alike. A table is then for the split that its name tells.
    told = _side_of(name)
    of_side = {row: x for row, x in enumerate(names) if sides[row] == (told or SIDES[0])}
    scopes = [of_side, beside] if told else [beside, of_side]
    indexes = [_spellings(scope) for scope in (*scopes, dict(enumerate(names)))]

    keys = [key for key in table if not is_named(INDEX_NAME, str(key))] or list(table)
    texts = [key for key in keys if not pd.api.types.is_numeric_dtype(table[key])]
    whole = [key for key in keys if pd.api.types.is_integer_dtype(table[key])]
    named = [k for k in whole if is_named(ID_NAME, str(k)) or is_named(ENDS_IN_ID, str(k))]
    # Labels such as 0 and 1 can pass for file names, so other numbers are the last resort.
    for candidates in (texts + named, [key for key in whole if table[key].is_unique]):
        spelt = {key: table[key].map(_spelt) for key in candidates}
        matches = [(k, x.map(index).astype(float)) for index in indexes for k, x in spelt.items()]
        if any(rows.notna().any() for _, rows in matches):
            return max(matches, key=lambda match: match[1].nunique())
    return "", pd.Series(index=table.index, dtype=float)


def _spellings(names: Mapping[int, str]) -> dict[str, int]:
    """Each way to name just one image: by its path or an end of it, with or without its suffix."""
    found: dict[str, int] = {}
    for row, name in names.items():
        parts = _spelt(name).split("/")
        ends = ["/".join(parts[start:]) for start in range(1, len(parts))]
        stems = [end.rpartition(".")[0] for end in ("/".join(parts), *ends)]
        numbers = [str(int(stems[-1]))] if stems[-1].isdecimal() else []  # As a spreadsheet has it.
        for spelling in {*ends, *stems, *numbers}:
            found[spelling] = -1 if spelling in found else row
    unique = {spelling: row for spelling, row in found.items() if row >= 0}
    return unique | {_spelt(name): row for row, name in names.items()}


def _spelt(name: object) -> str:
    return unicodedata.normalize("NFC", str(name).strip()).replace("\\", "/").removeprefix("./")
