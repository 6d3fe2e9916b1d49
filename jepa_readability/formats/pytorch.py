"""Files from `torch.save`, through PyTorch's weights-only loader alone."""

import functools
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jepa_readability.formats.arrays import UNNAMED, Entries, Entry, entry_of
from jepa_readability.runtime.errors import InputError, require

_DEEPEST = 32


def load_weights(path: Path, remedy: str) -> Any:
    """What `torch.save` wrote, on the CPU and memory-mapped. No code in the file is run."""
    try:
        import torch
    except ImportError as error:
        raise InputError(f"Reading {path} needs PyTorch: pip install torch.") from error
    try:
        with warnings.catch_warnings(action="ignore"):  # Of pickle protocols, before refusing.
            mmap = zipfile.is_zipfile(path)  # The format before PyTorch 1.6 can't be mapped.
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # PyTorch raises many kinds, and suggests unpickling.
        cause = "or it is cut off"
        if pickled := re.search(r"GLOBAL ([\w.]+)", str(error)):
            cause = f"as it holds a pickled {pickled[1]}, and loading that could run code"
        raise InputError(
            f"{path} is not a PyTorch checkpoint of plain tensors, {cause}. {remedy}"
        ) from error


def torch_entries(file: Path) -> Entries:
    """Tensors, and lists of numbers or strings. Nested keys are joined by `/`."""
    saved = load_weights(
        file, "Save only tensors, lists and dicts; torch.as_tensor converts arrays."
    )
    entries: Entries = {}
    for key, entry in _walk(file, saved, ()):
        require(key not in entries, f"{file} has two arrays named {key}. Rename one.")
        entries[key] = entry
    return entries


def _walk(file: Path, value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Entry]]:
    import torch

    require(len(path) <= _DEEPEST, f"{file} is nested over {_DEEPEST} deep. Save a flat dict.")
    key = "/".join(path) or UNNAMED
    if _is_rows(value):
        value = torch.stack(value)
    if torch.is_tensor(value):
        try:
            yield key, entry_of(_array(value))
        except (TypeError, RuntimeError):
            shape = () if value.is_nested else tuple(value.shape)
            yield key, Entry(shape, np.dtype("f4"), functools.partial(_refuse, file, key, value))
    elif isinstance(value, list | tuple) and (array := _plain_list(value)) is not None:
        yield key, entry_of(array)
    elif isinstance(value, Mapping | list | tuple):
        for name, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _walk(file, member, (*path, str(name)))


def _is_rows(value: Any) -> bool:
    """Whether it lists like scalars or vectors. A tuple holds different things, such as (x, y)."""
    import torch

    if not isinstance(value, list) or len(value) < 2:
        return False
    if not all(torch.is_tensor(x) and x.layout == torch.strided and not x.is_nested for x in value):
        return False
    return value[0].ndim < 2 and len({(x.shape, x.dtype, x.device) for x in value}) == 1


def _array(tensor: Any) -> np.ndarray:
    import torch

    if tensor.dtype == torch.bfloat16:  # It has no way into NumPy but as bits.
        return tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy(force=True)


def _plain_list(values: list | tuple) -> np.ndarray | None:
    """Numbers or strings as an array, in lists of one length. None for anything else."""
    rows = values if all(isinstance(row, list) for row in values) else [values]
    plain = all(isinstance(item, int | float | str) for row in rows for item in row)
    return np.array(values) if plain and len(set(map(len, rows))) == 1 else None


def _refuse(file: Path, key: str, tensor: Any) -> np.ndarray:
    raise InputError(
        f"{key or 'The tensor'} in {file} is {tensor.dtype}, {tensor.layout}, on {tensor.device}. "
        "Save a dense tensor of 16 bits or more."
    )
