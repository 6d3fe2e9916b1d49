"""The arrays of an `.npz` or HDF5 file, read a block of rows at a time, so that any size fits."""

import contextlib
import functools
import math
import os
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from jepa_readability.runtime.errors import InputError, require, warn
from jepa_readability.runtime.files import naming

_BLOCK_BYTES = 2**25
_IN_MEMORY_BYTES = 2**28
_MOST_AT_ONCE = 2**30


class Stored(NamedTuple):
    """An array that has not been read yet."""

    shape: tuple[int, ...]
    dtype: np.dtype
    blocks: Callable[[], Iterator[np.ndarray]]

    def read(self) -> np.ndarray:
        return np.concatenate(list(self.blocks()))


@contextlib.contextmanager
def open_arrays(path: Path) -> Iterator[dict[str, Stored]]:
    """The file's arrays by name, less scalars and empty ones. Pickled objects are never loaded."""
    require(path.is_file(), f"There is no file {path}.")
    suffix = path.suffix.lower()
    require(
        suffix in (".npz", ".h5", ".hdf5", ".hdf"),
        f"Can't take images from {path}. Name an .npz, an .h5, or a simulator as FILE.py:Class.",
    )
    try:
        with (_npz if suffix == ".npz" else _hdf5)(path) as arrays:
            if objects := [name for name, x in arrays.items() if x.dtype.hasobject]:
                warn(f"Skipped in {path}, as pickled or ragged objects: {', '.join(objects)}.")
            usable = (name for name, x in arrays.items() if math.prod(x.shape) > 1)
            yield {name: arrays[name] for name in usable if name not in objects}
    except (ValueError, EOFError, OSError, zipfile.BadZipFile, zlib.error) as error:
        if isinstance(error, InputError) or getattr(error, "filename", None):
            raise
        raise InputError(f"{path} is cut off or damaged ({error}). Save it again.") from error


def _rows_per_block(shape: tuple[int, ...], dtype: np.dtype, budget: int) -> int:
    return max(budget // max(math.prod(shape[1:]) * dtype.itemsize, 1), 1)


@contextlib.contextmanager
def _npz(path: Path) -> Iterator[dict[str, Stored]]:
    def header(file: IO[bytes]) -> tuple:
        old = np.lib.format.read_magic(file) == (1, 0)
        return (
            np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        )(file)

    def blocks(member: str) -> Iterator[np.ndarray]:
        with archive.open(member) as file:
            shape, by_column, dtype = header(file)
            if by_column:  # Its rows are spread over the whole file.
                small = math.prod(shape) * dtype.itemsize <= _MOST_AT_ONCE
                require(small, f"Save {member} in {path} with numpy.ascontiguousarray.")
                yield np.frombuffer(file.read(), dtype).reshape(shape, order="F")
                return
            size = _rows_per_block(shape, dtype, _BLOCK_BYTES)
            for start in range(0, shape[0], size):
                block = (min(size, shape[0] - start), *shape[1:])
                yield np.frombuffer(file.read(math.prod(block) * dtype.itemsize), dtype).reshape(
                    block
                )

    with zipfile.ZipFile(path) as archive:
        arrays = {}
        for member in (name for name in archive.namelist() if name.endswith(".npy")):
            with archive.open(member) as file:
                shape, _, dtype = header(file)
            arrays[member[:-4]] = Stored(shape, dtype, functools.partial(blocks, member))
        yield arrays


@contextlib.contextmanager
def _hdf5(path: Path) -> Iterator[dict[str, Stored]]:
    import h5py

    def blocks(data: Any, text: bool) -> Iterator[np.ndarray]:
        size = _rows_per_block(data.shape, data.dtype, _BLOCK_BYTES)
        if data.chunks:  # Whole chunks, or each would be unpacked many times.
            whole = -(-size // data.chunks[0]) * data.chunks[0]
            size = min(whole, _rows_per_block(data.shape, data.dtype, _MOST_AT_ONCE // 2))
        for start in range(0, len(data), size):
            rows = slice(start, start + size)
            yield data.asstr("utf-8", "replace")[rows].astype(str) if text else data[rows]

    def add(name: str, data: Any) -> None:
        if isinstance(data, h5py.Dataset) and data.shape:
            text = bool(h5py.check_string_dtype(data.dtype))
            dtype = np.dtype(str) if text else data.dtype
            arrays[name] = Stored(data.shape, dtype, functools.partial(blocks, data, text))

    arrays: dict[str, Stored] = {}
    with h5py.File(path, "r") as file:
        file.visititems(add)
        yield arrays


class RowStore:
    """Rows to read in any order: in memory if they are few, and else from a temporary file.

    That file is read and not mapped, since mapped pages would count as this process's memory.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, blocks: Iterable[np.ndarray]):
        self.shape, self.dtype = shape, dtype
        self.nbytes = math.prod(shape) * dtype.itemsize
        self._rows = np.concatenate(list(blocks)) if self.nbytes <= _IN_MEMORY_BYTES else None
        if self._rows is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            for block in blocks:
                with naming(Path(tempfile.gettempdir())):
                    self._file.write(block.data)
                    self._file.flush()

    def __getitem__(self, index: Any) -> np.ndarray:
        """The rows at an array of indices, of any shape."""
        index = np.asarray(index)
        if self._rows is not None:
            return self._rows[index]
        rows, size = (
            np.empty((index.size, *self.shape[1:]), self.dtype),
            self.nbytes // self.shape[0],
        )
        for row, at in zip(rows, index.ravel().tolist(), strict=True):
            os.preadv(self._file.fileno(), [row.data], at * size)
        return rows.reshape(*index.shape, *self.shape[1:])
