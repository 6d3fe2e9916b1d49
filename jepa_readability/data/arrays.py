"""A caller's arrays from any framework: making them NumPy's, and finding channels and padding."""

import math
from typing import Any

import ml_dtypes
import numpy as np
import pandas as pd

from jepa_readability.runtime.errors import InputError, require, warn
from jepa_readability.runtime.options import option

FIRST, LAST = 1, -1  # The axis of the channels, in a batch of images or maps.
_FEWEST_LISTED = 16  # Fewer matrices in a list are likelier views or batches than instances.


def to_numpy(name: str, value: Any) -> np.ndarray:
    if isinstance(value, list | tuple) and value and hasattr(value[0], "detach"):
        value = [to_numpy(name, x) for x in value]
    if hasattr(value, "detach"):  # A PyTorch tensor. Its bfloat16 has no way into NumPy.
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":
            return value.float().numpy().astype(ml_dtypes.bfloat16)
    if _has_nullable_numbers(value):
        return value.to_numpy(float, na_value=np.nan)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} has rows of unequal length. Make it one array.") from error


def require_one_array(name: str, value: Any, remedy: str) -> None:
    """Refuses a short list of matrices, which NumPy would stack as a few instances' tokens."""
    if isinstance(value, list | tuple) and 0 < len(value) < _FEWEST_LISTED:
        is_matrix = getattr(value[0], "ndim", 0) > 1
        require(not is_matrix, f"{name} is a list or tuple of arrays, not one array. {remedy}")


def _has_nullable_numbers(value: Any) -> bool:
    """NumPy would make objects of a table with pandas' own types of number."""
    if not isinstance(value, pd.DataFrame) or not all(
        map(pd.api.types.is_numeric_dtype, value.dtypes)
    ):
        return False
    return any(map(pd.api.types.is_extension_array_dtype, value.dtypes))


def shown_channel_axis(shape: tuple[int, ...]) -> int | None:
    """`FIRST` or `LAST` for a batch of images or maps, or None if its shape doesn't show which.

    This is the one rule: height and width are known by being equal, and the channels lie before
    or after them.
    """
    *_, a, b, c = shape
    if a == b and b != c:
        return LAST
    # A video may have its frames before or after its channels.
    could_be_frames = len(shape) == 5 and shape[1] <= shape[2]
    if b == c and a != b and not could_be_frames:
        return FIRST
    return None


def channels_last(name: str, array: np.ndarray, axis: int | None = None) -> np.ndarray:
    """A view of `array` as (instances, positions..., width), given the `axis` of its channels."""
    shape = array.shape
    require(
        2 <= array.ndim <= 5,
        f"{name} has shape {shape}. Make it (rows, width), (instances, tokens, width), or a "
        "feature map of 4 or 5 axes.",
    )
    if axis is None:
        axis = LAST if array.ndim < 4 else _map_axis(name, shape)
    require(
        isinstance(axis, int | np.integer) and 0 < abs(axis) < array.ndim,
        f"channel_axis is {axis}, but {name} has shape {shape}, whose axis 0 is the instances. "
        f"Choose from 1 to {array.ndim - 1}.",
    )
    return np.moveaxis(array, axis, -1)


def _map_axis(name: str, shape: tuple[int, ...]) -> int:
    axis = shown_channel_axis(shape)
    if axis is None:
        raise InputError(
            f"{name} has shape {shape}, which doesn't show where its channels are. Give "
            f"{option('channel_axis', FIRST)} for (N, C, ...), as in PyTorch, or "
            f"{option('channel_axis', LAST)} for (N, ..., C)."
        )
    warn(
        f"{name} has shape {shape}, and is read as {shape[axis]:,} channels at each position. "
        f"If that is wrong, give {option('channel_axis')}."
    )
    return axis


def kept_rows(mask: Any, layout: tuple[int, ...]) -> np.ndarray | None:
    """The rows at which `mask` is true, for embeddings of shape (*layout, width)."""
    if mask is None:
        return None
    array, count = to_numpy("mask", mask), math.prod(layout)
    require(
        array.shape in (layout, (*layout, 1), (layout[0], count // layout[0]), (count,)),
        f"mask has shape {array.shape}, but the embeddings need {layout}: one value per token.",
    )
    require(
        is_binary(array),
        "mask holds other values than 0 and 1. Give 1 for a real token and 0 for padding.",
    )
    real = array.astype(bool).reshape(layout[0], -1)
    require(real.sum() >= 2, "mask keeps under 2 rows. Give 1 for a real token and 0 for padding.")
    if not real[:, 0].any() and (real[:, 1:] >= real[:, :-1]).all():
        warn("mask keeps only the end of each instance. If its 1 stands for padding, invert it.")
    return np.flatnonzero(real)


def is_binary(array: np.ndarray) -> bool:
    return array.dtype.kind in "biufV" and bool(((array == 0) | (array == 1)).all())
