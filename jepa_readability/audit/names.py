"""Categories, instances, labels and groups as integer codes per row."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jepa_readability.audit.layout import is_binary, to_numpy
from jepa_readability.runtime.errors import require

_NO_NAME = {"-1", "-100"}  # As scikit-learn and PyTorch mark a missing label.


class Names(NamedTuple):
    distinct: np.ndarray  # Sorted names or, for multi-hot labels, (sets, labels) of booleans.
    codes: np.ndarray  # Each row's index among them.

    def words(self) -> tuple[str, ...]:
        """By code. A set of labels is named by its columns, as in 0+3."""
        if self.distinct.ndim == 2:
            return tuple("+".join(map(str, np.flatnonzero(s))) or "none" for s in self.distinct)
        return tuple(map(str, self.distinct.tolist()))

    def missing(self) -> np.ndarray:
        """Which names stand for none. In ±1, or beside other negative numbers, −1 is a class."""
        distinct = self.distinct
        if distinct.dtype.kind in "UT":
            empty, negative = distinct == "", np.strings.startswith(distinct, "-")
        elif distinct.dtype.kind == "i":
            empty, negative = np.zeros(len(distinct), bool), distinct < 0
        else:
            return np.zeros(len(distinct), bool)
        signed = set(map(str, distinct[negative].tolist())) - _NO_NAME
        binary = list(map(str, distinct[~empty][:3].tolist())) == ["-1", "1"]
        return empty if signed or binary else empty | negative


def read_names(role: str, value: Any, layout: tuple[int, ...], kept: np.ndarray | None) -> Names:
    """The names of the `kept` rows of (*layout, width), given per row, instance or position."""
    array = to_numpy(role, value)
    shape = _aligned(role, array.shape, layout)
    if shape is None and role == "label" and array.ndim > 1:
        shape = _aligned(role, array.shape[:-1], layout)
        require(
            shape is None or is_binary(array),
            f"label has shape {array.shape}, but other values than 0 and 1. Give one class per "
            "row, or a multi-hot matrix.",
        )
        distinct, codes = _label_sets(array.astype(bool)) if shape else (array, array)
    else:
        distinct, codes = np.unique(_plain(role, array), return_inverse=True)
    require(
        shape,
        f"{role} has shape {array.shape}, but there are {size(layout)} rows. Give one per row.",
    )
    codes = np.broadcast_to(codes.reshape(shape), (layout[0], math.prod(layout[1:]))).ravel()
    if kept is not None:
        present, codes = np.unique(codes[kept], return_inverse=True)
        distinct = distinct[present]
    return Names(distinct, codes.astype(np.int32))


def size(layout: tuple[int, ...]) -> str:
    return " × ".join(f"{n:,}" for n in layout)


def _aligned(role: str, shape: tuple[int, ...], layout: tuple[int, ...]) -> tuple[int, int] | None:
    """What names of this shape become in order to broadcast to (instances, tokens), if anything."""
    instances, tokens = layout[0], math.prod(layout[1:])
    per_token = len(layout) > 1 and shape in (layout[1:], (tokens,), (1, tokens))
    if shape in (layout, (instances, tokens), (instances * tokens,), (instances * tokens, 1)):
        return instances, tokens
    # With as many instances as tokens, only a category is taken to run along the tokens.
    if shape in ((instances,), (instances, 1)) and not (per_token and role == "category"):
        return instances, 1
    return (1, tokens) if per_token else None


def _label_sets(hot: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    hot = hot.reshape(-1, hot.shape[-1])
    if (hot.sum(1) == 1).all():  # One-hot rows are plain classes.
        return np.unique(hot.argmax(1), return_inverse=True)
    _, first, codes = np.unique(np.packbits(hot, 1), return_index=True, return_inverse=True, axis=0)
    return hot[first], codes


def _plain(role: str, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "S":
        return np.strings.decode(array, errors="backslashreplace")
    if array.dtype.kind == "O":
        missing = any(item is None or str(item) in ("nan", "<NA>") for item in array.flat)
        require(not missing, f"{role} has missing values. Give every row an integer or a string.")
        return array.astype(str)
    if jnp.issubdtype(array.dtype, jnp.floating):
        whole = array.astype(np.float64)
        require(
            np.isfinite(whole).all() and (whole == whole.round()).all(),
            f"{role} has fractions or NaN. Give every row an integer or a string.",
        )
        return whole.astype(np.int64)
    require(array.dtype.kind in "iubUTM", f"{role} holds {array.dtype}. Use integers or strings.")
    return array
