"""Reading users' NumPy and safetensors files, with one clear line for each way that can fail."""

import contextlib
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors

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
_PICKLES = (".pt", ".pth", ".ckpt", ".pkl", ".pickle")
_REMEDY = "Save numbers or strings with numpy.save, numpy.savez or safetensors."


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


def _typed(array: np.ndarray) -> np.ndarray:
    """NumPy saves bfloat16 as two bytes of no type."""
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.dtype("V2") else array


def list_names(names: Sequence[str]) -> str:
    """The first names in a file, for a message."""
    shown = ", ".join(name if name.isprintable() else repr(name) for name in names[:20])
    return (shown or "nothing") + (f" and {len(names) - 20:,} more" if len(names) > 20 else "")


def _require_keys(file: Path, wanted: Sequence[str], held: Sequence[str]) -> None:
    missing = [key for key in wanted if key not in held]
    require(not missing, f"{file} lacks {', '.join(missing)}. It holds {list_names(held)}.")


def map_npy(path: str | os.PathLike) -> np.ndarray:
    """The array in a `.npy` file, memory-mapped."""
    file = local_path(path)
    with _reading(file):
        array = _open(file)
    if not isinstance(array, np.ndarray):
        array.close()
        raise InputError(f"{file} is an .npz archive. Save one array with numpy.save.")
    return _typed(array)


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
            _require_keys(file, required, archive.files)
            arrays = {key: archive[key] for key in (*required, *optional) if key in archive}
    for key, array in arrays.items():
        require(isinstance(array, np.ndarray), f"{key} in {file} is no NumPy array. {_REMEDY}")
    return {key: _typed(array) for key, array in arrays.items()}


def _is_safetensors(file: Path) -> bool:
    return file.suffix.lower() == ".safetensors"


def array_names(path: str | os.PathLike) -> list[str] | None:
    """The keys of an `.npz` or `.safetensors` file, or None for a `.npy`, whose array has none."""
    file = local_path(path)
    with _reading(file):
        if _is_safetensors(file):
            with safetensors.safe_open(file, "numpy") as tensors:
                return tensors.keys()
        archive = _open(file)
        if isinstance(archive, np.ndarray):
            return None
        with archive:
            return archive.files


def read_array(path: str | os.PathLike, key: str) -> np.ndarray:
    """One array of an `.npz` or `.safetensors` file."""
    file = local_path(path)
    if not _is_safetensors(file):
        return read_npz(file, [key])[key]
    with _reading(file), safetensors.safe_open(file, "numpy") as tensors:
        _require_keys(file, [key], tensors.keys())
        stored = tensors.get_slice(key).get_dtype()
        require(
            not stored.startswith(("F4", "F6_", "F8_")),
            f"{key} in {file} is {stored}. Save it with 16 bits or more.",
        )
        return tensors.get_tensor(key)
