"""HDF5 files, whose keys are paths through nested groups."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from jepa_readability.formats.arrays import typed
from jepa_readability.formats.entries import Entries, Entry, RaggedError
from jepa_readability.runtime.errors import InputError


@contextlib.contextmanager
def _open(file: Path, key: str = "") -> Iterator[h5py.File]:
    try:
        with h5py.File(file, "r") as root:
            yield root
    except (OSError, RuntimeError, KeyError) as error:
        raise InputError(
            f"Can't read {f'{key} in ' if key else ''}{file}: it is cut off, damaged or still "
            f"being written ({' '.join(str(error).split())}). Save it again, and close it."
        ) from error


def hdf5_entries(file: Path) -> Entries:
    """Every dataset. The fields of a compound one are `DATASET/FIELD`."""
    entries: Entries = {}

    def visit(key: str, node: h5py.HLObject) -> None:
        if not isinstance(node, h5py.Dataset) or node.shape is None:
            return
        for field in node.dtype.names or [None]:
            dtype = node.dtype[field] if field else node.dtype
            shape, dtype = node.shape + dtype.shape, dtype.base
            if h5py.check_string_dtype(dtype):
                dtype = np.dtype(str)
            elif (item := h5py.check_vlen_dtype(dtype)) and len(shape) == 1 and shape[0]:
                shape, dtype = (*shape, len(node[0][field] if field else node[0])), item
            read = functools.partial(_read, file, key, field)
            name = f"{key}/{field}" if field else key
            entries[name] = Entry(shape, typed(np.empty(0, dtype)).dtype, read)

    with _open(file) as root:
        root.visititems(visit)
    return entries


def _read(file: Path, key: str, field: str | None) -> np.ndarray:
    with _open(file, key) as root:
        dataset = root[key]
        dtype = dataset.dtype[field] if field else dataset.dtype
        array = np.asarray((dataset.fields(field) if field else dataset)[()])
    if h5py.check_string_dtype(dtype.base):
        return np.strings.decode(array.astype(bytes), errors="backslashreplace")
    if h5py.check_vlen_dtype(dtype) and array.ndim == 1 and len(array):
        for number, row in enumerate(array, 1):
            if len(row) != len(array[0]):
                raise RaggedError(
                    f"{file}, row {number} of {key}: {len(row)} numbers, where the first row has "
                    f"{len(array[0])}."
                )
        return np.stack(list(array))
    return typed(array)
