"""A file's arrays by key, and reading those of NumPy and safetensors files."""

import contextlib
import functools
import math
import mmap
import os
import resource
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors

from jepa_readability.runtime.errors import InputError, list_names, require
from jepa_readability.runtime.files import local_path

UNNAMED = ""  # The key of an array that has no name, as in a `.npy`.
_BROKEN = (
    ValueError,
    EOFError,
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    safetensors.SafetensorError,
)
_BLOCK_BYTES, _MOST_AT_ONCE = 2**25, 2**30
_PICKLES = (".pkl", ".pickle")
_REMEDY = "Save numbers or strings with numpy.save, numpy.savez or safetensors."
_SAFETENSORS_TYPES: dict[str, Any] = {
    **{f"{kind}{8 * size}": f"{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
    **{"F16": "f2", "F32": "f4", "F64": "f8", "BF16": ml_dtypes.bfloat16, "BOOL": "?", "C64": "c8"},
}


class RaggedError(InputError):
    """An array's rows are lists of unequal length."""

    def __init__(self, fault: object) -> None:
        remedy = "Give every row the same width: convert lists of labels to multi-hot vectors."
        super().__init__(f"{fault} {remedy}")


class Entry(NamedTuple):
    """What every reader returns: an array that is described, and not yet read."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]
    columns: tuple[str, ...] = ()  # The keys of a table's columns, if it is made of them.
    is_id: bool = False  # It names or numbers a table's rows.
    is_place: bool = False  # It says where each image is kept, and is no label.
    blocks: Callable[[], Iterator[np.ndarray]] | None = None  # Reads some rows at a time.
    ordered: bool = True  # False for shards whose names don't give the order of their rows.

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f" or self.dtype == ml_dtypes.bfloat16

    @property
    def is_matrix(self) -> bool:
        """Whether it could be embeddings: rows, tokens or feature maps."""
        numbers = self.is_float or self.dtype.kind in "iub"
        return numbers and sum(size > 1 for size in self.shape) >= 2


Entries = dict[str, Entry]


def entry_of(array: np.ndarray) -> Entry:
    return Entry(array.shape, array.dtype, lambda: array)


def row_blocks(shape: tuple[int, ...], dtype: np.dtype, chunk: int = 1) -> list[slice]:
    """Spans of rows that fit in memory. They hold whole `chunk`s, so that each is unpacked once."""
    row = max(math.prod(shape[1:]) * dtype.itemsize, 1)
    size = max(min(math.ceil(_BLOCK_BYTES / row / chunk) * chunk, _MOST_AT_ONCE // 2 // row), 1)
    return [slice(start, min(start + size, shape[0])) for start in range(0, shape[0], size)]


def require_memory(name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Refuses, from its shape, an array that this process could never hold."""
    size, room = math.prod(shape) * dtype.itemsize, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    room = room if limit == resource.RLIM_INFINITY else min(room, limit)
    require(
        size < room,
        f"{name} has the shape {shape} and needs {size / 1e9:,.1f} GB, over the limit of "
        f"{room / 1e9:,.1f} GB of memory. Save a sample.",
    )


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    require(path.is_file(), f"There is no file {path}.")
    require(path.stat().st_size, f"{path} is empty. Save it again.")
    require(
        path.suffix.lower() not in _PICKLES,
        f"{path} is named as a pickle, and loading one can run code. {_REMEDY}",
    )
    try:
        yield
    except InputError:
        raise
    except _BROKEN as error:
        cause = f"it is cut off or damaged: {error}. {_REMEDY}"
        if "Object arrays" in str(error) or "Python objects" in str(error):
            cause = "it holds Python objects, not plain NumPy arrays. Save names as .astype(str)."
        elif "pickle" in str(error):  # As NumPy calls whatever it doesn't recognise.
            cause = f"it holds no plain NumPy arrays. {_REMEDY}"
        raise InputError(f"Can't read {path}: {cause}") from error


def view_bfloat16(array: np.ndarray) -> np.ndarray:
    """NumPy saves bfloat16 as two bytes of no type."""
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.dtype("V2") else array


def read_npz(
    path: str | os.PathLike, required: Sequence[str], optional: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """The named arrays of an `.npz` file. Its other arrays are not read."""
    entries = numpy_entries(file := local_path(path))
    require(UNNAMED not in entries, f"{file} is one array, not an .npz. Save with numpy.savez.")
    missing = ", ".join(key for key in required if key not in entries)
    require(not missing, f"{file} lacks {missing}. It holds {list_names(list(entries))}.")
    return {key: entries[key].read() for key in (*required, *optional) if key in entries}


def numpy_entries(file: Path) -> Entries:
    """The array of a `.npy` file, memory-mapped, or those of an `.npz`."""
    # By itself, `numpy.load` would read one part of a file that was saved to repeatedly.
    several = (
        f"{file} holds several saves, one after another. Join batches with numpy.concatenate and "
        "save them once, or give each array its own file or key."
    )
    with _reading(file):
        loaded = np.load(file, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.memmap):
            require(loaded.offset + loaded.nbytes == file.stat().st_size, several)
            return {UNNAMED: entry_of(view_bfloat16(loaded))}
        with loaded:
            start = min((member.header_offset for member in loaded.zip.infolist()), default=0)
            require(start == 0 and len(set(loaded.files)) == len(loaded.files), several)
            members = (name for name in loaded.zip.namelist() if name.endswith(".npy"))
            return {name[:-4]: _npz_entry(file, loaded.zip, name) for name in members}


def _npz_entry(file: Path, archive: zipfile.ZipFile, member: str) -> Entry:
    npy = np.lib.format
    with archive.open(member) as stream:
        old = npy.read_magic(stream) == (1, 0)
        header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
        (shape, by_column, dtype), start = header(stream), stream.tell()
    dtype = view_bfloat16(np.empty(0, dtype)).dtype

    def read() -> np.ndarray:
        require_memory(f"{member} in {file}", shape, dtype)
        with _reading(file), zipfile.ZipFile(file) as archive, archive.open(member) as stream:
            return view_bfloat16(npy.read_array(stream, allow_pickle=False))

    def blocks() -> Iterator[np.ndarray]:
        if by_column:  # Its rows are spread over the whole file.
            small = math.prod(shape) * dtype.itemsize <= _MOST_AT_ONCE
            require(small, f"Save {member} in {file} with numpy.ascontiguousarray.")
            yield read()
            return
        with _reading(file), zipfile.ZipFile(file) as archive, archive.open(member) as stream:
            stream.read(start)
            for rows in row_blocks(shape, dtype):
                block = (rows.stop - rows.start, *shape[1:])
                content = stream.read(math.prod(block) * dtype.itemsize)
                yield np.frombuffer(content, dtype).reshape(block)

    return Entry(shape, dtype, read, blocks=blocks)


def safetensors_entries(file: Path) -> Entries:
    """The tensors of a `.safetensors` file."""

    def read(key: str, stored: str) -> np.ndarray:
        require(
            not stored.startswith(("F4", "F6_", "F8_")),
            f"{key} in {file} is {stored}. Save it with 16 bits or more.",
        )
        with _reading(file), safetensors.safe_open(file, "numpy") as tensors:
            return tensors.get_tensor(key)

    entries = {}
    with _reading(file), safetensors.safe_open(file, "numpy") as tensors:
        for key in tensors.keys():  # noqa: SIM118 (It is no dict.)
            tensor = tensors.get_slice(key)
            stored = tensor.get_dtype()
            # Floats of under 16 bits count as floats until they are read, and refused.
            dtype = np.dtype(_SAFETENSORS_TYPES.get(stored, np.float16))
            read_it = functools.partial(read, key, stored)
            entries[key] = Entry(tuple(tensor.get_shape()), dtype, read_it)
    return entries
