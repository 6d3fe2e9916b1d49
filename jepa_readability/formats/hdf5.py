"""HDF5 files, whose keys are paths through nested groups."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from jepa_readability.formats.arrays import Entries, Entry, RaggedError, row_blocks, view_bfloat16
from jepa_readability.runtime.errors import InputError


@contextlib.contextmanager
def _open(file: Path) -> Iterator[h5py.File]:
    try:
        with h5py.File(file, "r") as root:
            yield root
    except (OSError, RuntimeError, KeyError) as error:
        raise InputError(
            f"Can't read {file}: it is cut off, damaged or still being written "
            f"({' '.join(str(error).split())}). Save it again, and close it."
        ) from error


def hdf5_datasets(file: Path) -> Entries:
    """Every dataset as it is stored, but with text decoded."""
    entries: Entries = {}

    def read(key: str, rows: slice | tuple = ()) -> np.ndarray:
        with _open(file) as root:
            return _decoded(np.asarray(root[key][rows]), root[key].dtype)

    def blocks(key: str, chunk: int) -> Iterator[np.ndarray]:
        return (read(key, rows) for rows in row_blocks(*entries[key][:2], chunk))

    def visit(key: str, node: h5py.HLObject) -> None:
        if isinstance(node, h5py.Dataset) and node.shape is not None:
            by_block = functools.partial(blocks, key, node.chunks[0] if node.chunks else 1)
            layout = _layout(node.shape, node.dtype)
            entries[key] = Entry(*layout, functools.partial(read, key), blocks=by_block)

    with _open(file) as root:
        root.visititems(visit)
    return entries


def hdf5_entries(file: Path) -> Entries:
    """The datasets, with a compound one's fields as `DATASET/FIELD`, and lists as matrices."""
    entries = {}
    for key, entry in hdf5_datasets(file).items():
        if not entry.dtype.names:
            entries[key] = entry
        for field in entry.dtype.names or ():
            read = functools.partial(_read_field, entry, field)
            entries[f"{key}/{field}"] = Entry(*_layout(entry.shape, entry.dtype[field]), read)
    for key, entry in entries.items():
        if (item := h5py.check_vlen_dtype(entry.dtype)) and len(entry.shape) == 1:
            rows = entry.read()
            read = functools.partial(_stack, file, key, rows)
            entries[key] = Entry((len(rows), *map(len, rows[:1])), item, read)
    return entries


def _layout(shape: tuple[int, ...], dtype: np.dtype) -> tuple[tuple[int, ...], np.dtype]:
    return shape + dtype.shape, _decoded(np.empty(0, dtype.base), dtype).dtype


def _decoded(array: np.ndarray, stored: np.dtype) -> np.ndarray:
    if h5py.check_string_dtype(stored.base):
        return np.strings.decode(array.astype(bytes), errors="backslashreplace").astype(str)
    return view_bfloat16(array)


def _read_field(entry: Entry, field: str) -> np.ndarray:
    return _decoded(np.ascontiguousarray(entry.read()[field]), entry.dtype[field])


def _stack(file: Path, key: str, rows: np.ndarray) -> np.ndarray:
    for number, row in enumerate(rows, 1):
        if len(row) != len(rows[0]):
            fault = f"{len(row)} numbers, where the first row has {len(rows[0])}."
            raise RaggedError(f"{file}, row {number} of {key}: {fault}")
    return np.array(list(rows))
