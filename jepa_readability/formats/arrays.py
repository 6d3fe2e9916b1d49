"""Reading users' NumPy and safetensors files, with one clear line for each way that can fail."""

import contextlib
import functools
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from jepa_readability.formats.entries import UNNAMED, Entries, Entry, entry_of
from jepa_readability.runtime.errors import InputError, require
from jepa_readability.runtime.files import local_path

_BROKEN = (
    ValueError,
    EOFError,
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    safetensors.SafetensorError,
)
_PICKLES = (".pkl", ".pickle")
_REMEDY = "Save numbers or strings with numpy.save, numpy.savez or safetensors."
_SAFETENSORS_TYPES: dict[str, Any] = {
    **{f"{kind}{8 * size}": f"{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
    **{"F16": "f2", "F32": "f4", "F64": "f8", "BF16": ml_dtypes.bfloat16, "BOOL": "?", "C64": "c8"},
}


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


def _open(file: Path) -> np.memmap | np.lib.npyio.NpzFile:
    """`numpy.load`, which by itself would read one part of a file that was saved to repeatedly."""
    loaded = np.load(file, mmap_mode="r", allow_pickle=False)
    if isinstance(loaded, np.memmap):
        whole = loaded.offset + loaded.nbytes == file.stat().st_size
    else:
        start = min((member.header_offset for member in loaded.zip.infolist()), default=0)
        whole = start == 0 and len(set(loaded.files)) == len(loaded.files)
        if not whole:
            loaded.close()
    require(
        whole,
        f"{file} holds several saves, one after another. Join batches with numpy.concatenate and "
        "save them once, or give each array its own file or key.",
    )
    return loaded


def typed(array: np.ndarray) -> np.ndarray:
    """NumPy saves bfloat16 as two bytes of no type."""
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.dtype("V2") else array


def list_names(names: Sequence[str]) -> str:
    """The first names in a file, for a message."""
    shown = ", ".join(name if name.isprintable() else repr(name) for name in names[:20])
    return (shown or "nothing") + (f" and {len(names) - 20:,} more" if len(names) > 20 else "")


def read_npz(
    path: str | os.PathLike, required: Sequence[str], optional: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """The named arrays of an `.npz` file. Its other arrays are not read."""
    file = local_path(path)
    with _reading(file):
        archive = _open(file)
        if isinstance(archive, np.ndarray):
            raise InputError(f"{file} is one array, not an .npz archive. Save with numpy.savez.")
        with archive:
            missing = ", ".join(key for key in required if key not in archive.files)
            require(not missing, f"{file} lacks {missing}. It holds {list_names(archive.files)}.")
            arrays = {key: archive[key] for key in (*required, *optional) if key in archive}
    for key, array in arrays.items():
        require(isinstance(array, np.ndarray), f"{key} in {file} is no NumPy array. {_REMEDY}")
    return {key: typed(array) for key, array in arrays.items()}


def numpy_entries(file: Path) -> Entries:
    """The array of a `.npy` file, memory-mapped, or those of an `.npz`."""

    def read(key: str) -> np.ndarray:
        return read_npz(file, [key])[key]

    with _reading(file):
        archive = _open(file)
        if isinstance(archive, np.ndarray):
            return {UNNAMED: entry_of(typed(archive))}
        with archive, zipfile.ZipFile(file) as members:
            return {
                key: Entry(*_header(members, member), functools.partial(read, key))
                for key, member in zip(archive.files, members.namelist(), strict=True)
            }


def _header(archive: zipfile.ZipFile, member: str) -> tuple[tuple[int, ...], np.dtype]:
    npy = np.lib.format
    with archive.open(member) as stream:
        if stream.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
            return (), np.dtype(object)
        first_version = stream.read(2)[:1] == b"\1"
        read = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        shape, _, dtype = read(stream)
    return shape, typed(np.empty(0, dtype)).dtype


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
