"""From `FILE`, `FILE:KEY` or a folder to arrays, whatever the format."""

import functools
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jepa_readability.formats.arrays import (
    UNNAMED,
    Entries,
    Entry,
    RaggedError,
    numpy_entries,
)
from jepa_readability.formats.names import column_key, side_in
from jepa_readability.formats.pytorch import torch_entries
from jepa_readability.formats.saved_rows import saved_entries
from jepa_readability.formats.shards import folder_entries
from jepa_readability.formats.sides import joined_sides
from jepa_readability.runtime.errors import InputError, list_names, require, warn
from jepa_readability.runtime.files import local_path
from jepa_readability.runtime.options import option

Location = str | os.PathLike  # `PATH` or `PATH:KEY`.

MASKS = ("mask", "attention_mask")
_MOST_SIDE_FLOATS = 64
_FEWEST_EPISODES = 12
_TORCH = (".pt", ".pth", ".tar", ".ckpt")
HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".h5ad")
_PARQUET = (".parquet", ".pq")
_TEXT = (".csv", ".tsv")
_SUFFIXES = (".npy", ".npz", ".safetensors", *_TORCH, *HDF5_SUFFIXES, *_PARQUET, *_TEXT)


def read_matrix(source: Location, flag: str = "") -> np.ndarray:
    """The embeddings in a file or a folder of shards, in their stored shape and type.

    Args:
      source: `PATH:KEY`, or `PATH` if it holds one plausible matrix. A warning names the choice.
      flag: the name of the argument that gave `source`, such as `embeddings`, for messages.

    Returns:
      An array of (rows, ...). It may be memory-mapped, and so read-only.

    Raises:
      InputError: if the file is damaged, or holds several matrices, which are then listed.

    Examples:
      >>> np.savez("saved.npz", z=np.ones((5, 3)), label=np.arange(5))
      >>> jr.formats.read_matrix("saved.npz:z").shape
      (5, 3)
    """
    path, key = split_source(source)
    saved = open_arrays(path)
    return saved.read(saved.choose(saved.matrices(), "matrix", flag) if key is None else key)


def read_columns(
    source: Location, rows: int | None = None, beside: Location | None = None
) -> dict[str, np.ndarray]:
    """Labels or factors by name, each of (rows,) or (rows, columns).

    Args:
      source: `PATH:KEY,KEY`, or `PATH` for all its arrays of one or two axes but a table's ids.
        An array with no name takes the file's.
      rows: how many rows each must have. Without keys, other lengths and ragged lists are skipped.
      beside: the source of the embeddings. If they are in the same file, they are left out. If
        both files have ids, the rows come in the order of the embeddings'.

    Returns:
      Numbers, booleans or strings. In a table, a missing number is NaN and missing text is empty.

    Examples:
      >>> np.savez("saved.npz", z=np.ones((5, 3)), label=np.arange(5))
      >>> jr.formats.read_columns("saved.npz", beside="saved.npz:z")
      {'label': array([0, 1, 2, 3, 4])}
    """
    path, listed = split_source(source)
    saved = open_arrays(path, rows)
    if beside is not None:
        saved = saved.paired_with(open_arrays(split_source(beside)[0]))
    return columns_in(saved, listed, rows, beside)


def columns_in(
    saved: "ArrayFile", listed: str | None, rows: int | None, beside: Location | None
) -> dict[str, np.ndarray]:
    """`read_columns`, of a file that is open."""
    path = saved.path
    keys = _per_row(saved, rows, beside) if listed is None else saved.keys(listed)
    columns = {}
    for key in keys:
        name = path.stem if key == UNNAMED or list(saved.entries) == ["0"] else key
        try:
            columns[name] = array = saved.read(key)
        except RaggedError:
            if listed is not None:
                raise
            warn(f"Not used from {path}: {name}, whose rows differ in length.")
            continue
        require(array.ndim, f"{name} in {path} is a single value. Give one for each row.")
        rows = rows or len(array)
        require(
            len(array) == rows,
            f"{name} in {path} has {len(array):,} rows, not {rows:,}. Give one for each row.",
        )
    return columns


class ArrayFile(NamedTuple):
    """A file or a folder, and the arrays in it."""

    path: Path
    entries: Entries

    def names(self, without: Collection[str] = ()) -> list[str]:
        """The keys, with a matrix standing for the columns that make it."""
        hidden = {column for entry in self.entries.values() for column in entry.columns}
        return [key for key in self.entries if key not in hidden and key not in without]

    def with_sides_joined(self, *keys: str | None) -> "ArrayFile":
        """With arrays such as `train_x` and `test_x` as one, unless `keys` name one of those."""
        named = {key for listed in keys if listed for key in self.keys(listed)}
        if any(side_in(key) for key in named & self.entries.keys()):
            return self
        return self._replace(entries=joined_sides(self.path, self.entries))

    def ids(self) -> list[str]:
        return [key for key, entry in self.entries.items() if entry.is_id or entry.is_place]

    def paired_with(self, main: "ArrayFile", key: str | None = None) -> "ArrayFile":
        """With its rows in the order of `main`."""
        if self.path.resolve() == main.path.resolve():
            return self
        from jepa_readability.formats.joining import joined  # pandas is slow to import.

        files = f"{main.path} and {self.path}"
        return self._replace(entries=joined(main.entries, self.entries, files, key))

    def side_columns(self, rows: int, named: Collection[str] = ()) -> dict[str, np.ndarray]:
        """The arrays that may group or split the rows: those `named`, and any outside a matrix."""
        outside = self.names()
        entries = {
            key: entry
            for key, entry in self.entries.items()
            if key and entry.shape == (rows,) and entry.dtype != object
        }
        # Whole numbers with blanks are floats, but a table's many floats are its features.
        floats = [key for key in entries if key in outside and entries[key].is_float]
        kept = {*named, *outside} - set(floats if len(floats) > _MOST_SIDE_FLOATS else ())
        return {k: x.read() for k, x in entries.items() if k in kept} | self.episodes(rows)

    def episodes(self, rows: int) -> dict[str, np.ndarray]:
        """Each row's episode, by each short array that has their lengths, starts or ends."""
        found = {}
        for key, entry in self.entries.items():
            is_short = len(entry.shape) == 1 and _FEWEST_EPISODES <= entry.shape[0] <= rows / 2
            if not is_short or entry.dtype.kind not in "iu":
                continue
            values = entry.read().astype(np.int64)
            if values.min() > 0 and values.sum() == rows:
                values = np.cumsum(values)
            spans_rows = values[0] == 0 or values[-1] == rows
            reaches_end = rows - values[-1] <= 4 * np.diff(values).max() and values[-1] <= rows
            if (np.diff(values) > 0).all() and spans_rows and reaches_end:
                found[key] = np.searchsorted(values, np.arange(rows), "right")
        return found

    def copies_of(self, targets: Mapping[str, np.ndarray]) -> set[str]:
        """The columns of a matrix that have a target's name or, if unnumbered, its values."""
        names = {column_key(name) for name in targets if not name.isdecimal()}
        copies = {c for x in self.entries.values() for c in x.columns if column_key(c) in names}
        numbers = [x for x in targets.values() if x.ndim == 1 and x.dtype.kind in "biuf"]
        for column in self.entries[UNNAMED].columns if UNNAMED in self.entries else ():
            values = self.entries[column].read()
            alike = (x for x in numbers if x.shape == values.shape and values.dtype.kind != "U")
            if any(np.allclose(x, values, 1e-4, 0, equal_nan=True) for x in alike):
                copies.add(column)
        return copies

    def named_by(self, sources: Iterable[Location]) -> set[str]:
        """The keys that sources of the form `FILE:KEY,KEY` name in this file."""
        return {
            key
            for path, listed in map(split_source, sources)
            if listed and path.resolve() == self.path.resolve()
            for key in self.keys(listed)
        }

    def without_columns(self, labels: Collection[str]) -> "ArrayFile":
        """With these columns in none of a table's matrices, where a probe would read its answer."""
        entries = dict(self.entries)
        for key, entry in self.entries.items():
            kept = tuple(column for column in entry.columns if column not in labels)
            if kept == entry.columns or key in labels:
                continue
            if len(kept) < 2:
                del entries[key]
                continue
            gone = list_names([column for column in entry.columns if column in labels])
            warn(f"Leaving the column {gone} of {self.path} out of the matrix.")
            read = functools.partial(_read_some, entry, kept)
            entries[key] = entry._replace(
                shape=(entry.shape[0], len(kept)), read=read, columns=kept
            )
        return self._replace(entries=entries)

    def mask_of(self, keys: Iterable[str]) -> str | None:
        """The mask with a value for each token of one of `keys`. Other things go by that name."""
        shapes = [self.entries[key].shape[:-1] for key in keys if key in self.entries]
        masks = {key: self.entries[key].shape for key in MASKS if key in self.entries}
        key = next((key for key, s in masks.items() if len(s) > 1 and s in shapes), None)
        if key is None:
            return None
        # Padding is one run at one end of a row. Left padding leaves the longest row whole.
        real = self.read(key).reshape(masks[key][0], -1) != 0
        right, left = (real[:, 1:] <= real[:, :-1]).all(), (real[:, 1:] >= real[:, :-1]).all()
        usual = (right or left) and real[:, 0].any() and real.any(1).all()
        require(
            usual or key == "attention_mask",
            f"`{key}` in {self.path} may be true on padding or on hidden tokens. If it is true on "
            f"the tokens to use, give {option('mask', key)}. Otherwise invert it, or rename it.",
        )
        warn(f"Using {key} of {self.path} to leave out the tokens where it is 0.")
        return key

    def advice(self) -> str:
        """For a message, if the file may hold a list of batches."""
        first, second = (
            {(key[:-1], e.shape[1:]) for key, e in self.entries.items() if key.split("/")[-1] == n}
            for n in "01"
        )
        batches = self.path.suffix.lower() in _TORCH and first & second
        return " If it holds a list of batches, join them with torch.cat." if batches else ""

    def listing(self, keys: Sequence[str] | None = None) -> str:
        """For a message."""
        keys = self.names() if keys is None else keys
        return list_names([key or self._unnamed() for key in keys])

    def _unnamed(self) -> str:
        columns = self.entries[UNNAMED].columns
        if len(columns) > 8:
            return f"the {len(columns):,} columns {columns[0]} to {columns[-1]}"
        return f"the columns {', '.join(columns)}" if columns else "one array with no name"

    def matrices(self, without: Collection[str] = ()) -> list[str]:
        """The plausible embeddings. Integers, such as token ids, count only if no floats do."""
        keys = [key for key in self.names(without) if self.entries[key].is_matrix]
        return [key for key in keys if self.entries[key].is_float] or keys

    def choose(self, keys: Sequence[str], what: str, argument: str = "") -> str:
        """The only one of `keys`, or else the file's only array. Otherwise lists the choices."""
        keys = list(self.entries) if len(self.entries) == 1 else keys
        source = f"{self.path}:KEY"
        remedy = option(argument, source) if argument else source
        require(
            len(keys) == 1,
            f"{self.path} has {'more than one' if keys else 'no'} plausible {what}. It holds "
            f"{self.listing(keys or None)}. Choose with {remedy}.{self.advice()}",
        )
        if len(self.entries) > 1:
            shape = " × ".join(f"{size:,}" for size in self.entries[keys[0]].shape)
            warn(f"Using {self.listing(keys)} ({shape}) of {self.path} as the {what}.")
        return keys[0]

    def keys(self, listed: str) -> list[str]:
        """The keys in `KEY` or `KEY,KEY`, whether or not the file has them."""
        keys = [listed] if listed in self.entries else [key.strip() for key in listed.split(",")]
        return [key if key in self.entries else key.removeprefix("/") for key in keys]

    def has(self, listed: str) -> bool:
        return all(key and key in self.entries for key in self.keys(listed))

    def require_keys(self, listed: str) -> None:
        if missing := [key or "''" for key in self.keys(listed) if key not in self.entries]:
            held = f"It holds {self.listing()}.{self.advice()}"
            raise InputError(f"{self.path} lacks {', '.join(missing)}. {held}")

    def read(self, listed: str) -> np.ndarray:
        """One array, or for `KEY,KEY` those columns side by side."""
        self.require_keys(listed)
        arrays = [self.entries[key].read() for key in self.keys(listed)]
        if len(arrays) == 1:
            return arrays[0]
        require(
            all(a.shape == (arrays[0].size,) and a.dtype.kind in "fiub" for a in arrays),
            f"{listed} in {self.path} are not columns of numbers of one length. Name one key.",
        )
        return np.stack(arrays, axis=1)


def split_source(source: Location) -> tuple[Path, str | None]:
    """The path, and the key if there is one. Both may hold colons."""
    text = os.fspath(source)
    if not local_path(text).exists():
        for colon in range(len(text) - 1, 0, -1):
            if text[colon] == ":" and local_path(text[:colon]).exists():
                return local_path(text[:colon]), text[colon + 1 :]
    return local_path(text), None


def open_arrays(source: Location, rows: int | None = None) -> ArrayFile:
    """Lists a file or a folder. `rows`, if known, tells a text table's header from a label."""
    path = local_path(source)
    if not path.is_dir():
        return ArrayFile(path, _file_entries(path, rows))
    files = [
        file
        for file in path.iterdir()
        if file.suffix.lower() in _SUFFIXES and not file.name.startswith(".") and not file.is_dir()
    ]
    require(
        files, f"The folder {path} holds no file of {', '.join(_SUFFIXES)}. Name one that does."
    )
    return ArrayFile(path, folder_entries(files, _file_entries, rows))


def _read_some(matrix: Entry, columns: Sequence[str]) -> np.ndarray:
    return matrix.read().compress(np.isin(matrix.columns, columns), axis=1)


def _file_entries(file: Path, rows: int | None) -> Entries:
    require(file.is_file(), f"There is no file {file}.")
    require(file.stat().st_size, f"{file} is empty. Save it again.")
    suffix = file.suffix.lower()
    with file.open("rb") as stream:
        start = stream.read(6)
    # NumPy writes to an open file of any name.
    if start == b"\x93NUMPY" or (start.startswith(b"PK\3\4") and suffix not in _TORCH):
        return numpy_entries(file)
    if suffix in _TORCH:
        return torch_entries(file)
    # The other libraries are slow to import.
    if suffix in HDF5_SUFFIXES or start == b"\x89HDF\r\n":
        from jepa_readability.formats.hdf5 import hdf5_entries

        return hdf5_entries(file)
    if suffix in _PARQUET:
        from jepa_readability.formats.tables import parquet_entries

        return parquet_entries(file)
    if suffix in (*_TEXT, ".txt", ".vec"):
        from jepa_readability.formats.delimited import delimited_entries

        return delimited_entries(file, rows)
    require(
        suffix in (*_SUFFIXES, ".pkl", ".pickle", ""),
        f"Can't tell the format of {file}. Save it as one of {', '.join(_SUFFIXES)}.",
    )
    return saved_entries(file) if suffix == ".safetensors" else numpy_entries(file)


def _per_row(saved: ArrayFile, rows: int | None, beside: Location | None) -> list[str]:
    taken = set(saved.ids())
    if beside is not None:
        path, key = split_source(beside)
        if path.samefile(saved.path):
            for name in saved.matrices() if key is None else saved.keys(key):
                taken |= {name, *saved.entries[name].columns}
    arrays = {
        key: entry
        for key, entry in saved.entries.items()
        if key not in taken and not (entry.columns or entry.is_place) and len(entry.shape) in (1, 2)
    }
    require(arrays, f"{saved.path} has no labels or factors. It holds {saved.listing()}.")
    keys = [k for k, e in arrays.items() if rows in (None, e.shape[0]) and e.dtype.kind != "O"]
    if keys and (others := [key for key in arrays if key not in keys]):
        warn(f"Not used from {saved.path}: {saved.listing(others)}.")
    return keys or list(arrays)  # Reading those will say what is wrong with them.
