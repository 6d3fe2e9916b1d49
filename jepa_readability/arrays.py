"""Reading users' NumPy files, with one clear line for each way in which that fails."""

import contextlib
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from jepa_readability.errors import InputError, require
from jepa_readability.files import local_path

_BROKEN = (ValueError, EOFError, zipfile.BadZipFile, zlib.error, tokenize.TokenError)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    require(path.is_file(), f"There is no file {path}.")
    require(path.stat().st_size, f"{path} is empty. Save it again.")
    try:
        yield
    except InputError:
        raise
    except _BROKEN as error:
        # NumPy takes whatever it doesn't recognise for a pickle, and suggests loading it.
        pickled = "pickle" in str(error) or "Python objects" in str(error)
        cause = (
            "it holds no plain NumPy arrays" if pickled else f"it is cut off or damaged: {error}"
        )
        raise InputError(
            f"Can't read {path}: {cause}. Save numbers or strings with numpy.save or numpy.savez."
        ) from error


def map_npy(path: str | os.PathLike) -> np.ndarray:
    """The array in a `.npy` file, memory-mapped."""
    file = local_path(path)
    with _reading(file):
        array = np.load(file, mmap_mode="r", allow_pickle=False)
    require(
        isinstance(array, np.ndarray), f"{file} is an .npz archive. Save one array with numpy.save."
    )
    return array


def read_npz(
    path: str | os.PathLike, required: Sequence[str], optional: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """The named arrays of an `.npz` file. Its other arrays are not read."""
    file = local_path(path)
    with _reading(file):
        archive = np.load(file, mmap_mode="r", allow_pickle=False)
        require(not isinstance(archive, np.ndarray), f"{file} is one array, not an .npz archive.")
        with archive:
            missing = [key for key in required if key not in archive]
            found = ", ".join(archive.files[:20]) or "nothing"
            require(not missing, f"{file} lacks {', '.join(missing)}. It holds {found}.")
            return {key: archive[key] for key in (*required, *optional) if key in archive}
