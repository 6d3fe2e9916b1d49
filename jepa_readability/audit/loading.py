"""Finding the audit's arrays in a user's files."""

import logging
import os
from typing import Any

import numpy as np

from jepa_readability.formats.arrays import array_names, list_names, map_npy, read_array
from jepa_readability.runtime.errors import require, require_choice
from jepa_readability.runtime.files import local_path

ROLES = ("query", "candidate", "category", "instance", "label", "group", "reference", "context")
_PAIR = ROLES[:2]
_Path = str | os.PathLike


def load(
    file: _Path | None = None, *, control: _Path | None = None, **sources: _Path | None
) -> dict[str, Any]:
    """The arguments of `audit`, from `.npz`, `.npy` and `.safetensors` files.

    Args:
        file: holds arrays named as those arguments are, or is a `.npy` of one matrix.
        control: a file with the frozen inputs' `query` and `candidate`, or one matrix's source.
        **sources: for any other argument, a key of `file`, a file of its own, or `FILE:KEY`.
    """
    for role in sources:
        require_choice("A source's name", role, ROLES)
    given = {role: str(source) for role, source in sources.items() if source is not None}
    keys = array_names(file) if file else []
    arrays: dict[str, Any] = {}
    if file and keys is None:
        free = [role for role in _PAIR if role not in given]
        require(free, f"Both query and candidate are given, so {file} has no use. Leave it out.")
        arrays[free[0]] = map_npy(file)
    elif file and keys is not None:
        chosen = [*given.values(), str(control)]
        own = [role for role in ROLES if role in keys and role not in (*given, *chosen)]
        unused = [key for key in keys if key not in (*own, *chosen)]
        missing = [role for role in _PAIR if role not in (*own, *given)]
        # Beside an unused array, a lone matrix may be half of a pair with other names.
        alone = len(missing) == 1 and (not unused or any(role in given for role in _PAIR))
        require(
            alone or not missing,
            f"{file} lacks {' and '.join(missing)}. It holds {list_names(keys)}. Choose with "
            "--query=KEY and --candidate=KEY, or with just one of them to audit one matrix.",
        )
        if unused:
            logging.getLogger(__name__).warning(
                "Not used from %s: %s. Flags such as --category=KEY give an array a role.",
                file,
                list_names(unused),
            )
        arrays = {role: read_array(file, role) for role in own}
    arrays |= {role: _read(source, role, file, keys or []) for role, source in given.items()}
    if control is not None:
        paired = local_path(control).is_file() and set(_PAIR) <= set(array_names(control) or ())
        arrays["control"] = (
            tuple(read_array(control, role) for role in _PAIR)
            if paired
            else _read(str(control), "control", file, keys or [])
        )
    return arrays


def _read(source: str, role: str, file: _Path | None, keys: list[str]) -> np.ndarray:
    if file and source in keys:
        return read_array(file, source)
    if not local_path(source).is_file():
        path, _, key = source.rpartition(":")
        if local_path(path).is_file():
            return read_array(path, key)
        require(
            not keys,
            f"{source} is neither a file nor a key of {file}, which holds {list_names(keys)}.",
        )
    names = array_names(source)
    if names is None:
        return map_npy(source)
    require(
        role in names or len(names) == 1,
        f"{source} lacks {role}. It holds {list_names(names)}. Choose with --{role}={source}:KEY.",
    )
    return read_array(source, role if role in names else names[0])
