"""HDF5 files, whose keys are paths through nested groups."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from jepa_readability.formats.arrays import (
    Entries,
    Entry,
    RaggedError,
    entry_of,
    require_memory,
    row_blocks,
    view_bfloat16,
)
from jepa_readability.runtime.errors import InputError, blaming, require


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
    """Every dataset as it is stored, but with text decoded. Links are followed."""
    entries: Entries = {}

    def read(key: str, rows: slice | tuple = ()) -> np.ndarray:
        if rows == ():
            require_memory(f"{key} in {file}", *entries[key][:2])
        with _open(file) as root:
            _require_readable(f"{key} in {file}", root[key])
            return _decoded(np.asarray(root[key][rows]), root[key].dtype)

    def blocks(key: str, chunk: int) -> Iterator[np.ndarray]:
        return (read(key, rows) for rows in row_blocks(*entries[key][:2], chunk))

    def visit(group: h5py.Group, path: str, above: list[h5py.Group]) -> None:
        for name in group:
            key, node = path + name, group.get(name)
            require(node is not None, f"{key} in {file} links to something that is gone. Fix it.")
            if isinstance(node, h5py.Group) and node not in above:
                visit(node, f"{key}/", [*above, node])
            elif isinstance(node, h5py.Dataset) and node.shape is not None:
                by_block = functools.partial(blocks, key, node.chunks[0] if node.chunks else 1)
                layout = _layout(node.shape, node.dtype)
                entries[key] = Entry(*layout, functools.partial(read, key), blocks=by_block)

    with _open(file) as root:
        visit(root, "", [root])
    return entries


def _require_readable(name: str, dataset: h5py.Dataset) -> None:
    """By itself HDF5 calls a missing filter damage, and fills a missing source with zeros."""
    plan = dataset.id.get_create_plist()
    for code, _, _, title in map(plan.get_filter, range(plan.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            with blaming(f"{name} needs the filter {title.decode()}", "pip install hdf5plugin"):
                importlib.import_module("hdf5plugin")  # Which registers its filters.
    own = Path(dataset.file.filename)
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        places = [own] if source.file_name == "." else [own.parent / source.file_name]
        path = next(filter(Path.is_file, [*places, Path(source.file_name)]), None)
        gone = f"{name} is made of {source.dset_name} in {source.file_name}, which is gone."
        if path is None:
            raise InputError(f"{gone} Put it back.")
        with _open(path) as root:
            require(source.dset_name in root, f"{gone} Put it back.")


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
    return _with_anndata_columns(entries)


def _with_anndata_columns(entries: Entries) -> Entries:
    """AnnData keeps a column of classes, or one with missing values, as a group of two arrays."""
    for first, second in (("codes", "categories"), ("values", "mask")):
        for key in [
            k.rpartition("/")[0]
            for k in entries
            if k.startswith("obs/") and k.endswith(f"/{first}")
        ]:
            if f"{key}/{second}" in entries:
                values, other = (entries.pop(f"{key}/{part}").read() for part in (first, second))
                absent = values < 0 if first == "codes" else other
                values = other[values] if first == "codes" else values
                blank = "" if values.dtype.kind == "U" else np.nan
                entries[key] = entry_of(np.where(absent, blank, values) if absent.any() else values)
    if "obs/_index" in entries:
        entries["obs/_index"] = entries["obs/_index"]._replace(is_id=True)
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
