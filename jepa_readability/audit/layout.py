"""Tokens and feature maps as rows, without their padding and without a copy."""

import math
from typing import Any, cast

import jax.numpy as jnp
import numpy as np

from jepa_readability.runtime.errors import InputError, require, warn


class _Rows:
    """The (rows, width) matrix that no NumPy view can give. Rows are gathered as they are read."""

    def __init__(self, array: np.ndarray, kept: np.ndarray | None) -> None:
        self._array = array
        self._kept = np.arange(math.prod(array.shape[:-1])) if kept is None else kept
        self.shape = (len(self._kept), array.shape[-1])
        self.dtype = array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, rows: Any) -> np.ndarray:
        places = np.unravel_index(self._kept[rows], self._array.shape[:-1])
        return self._array[places].astype(self.dtype, copy=False)


def as_rows(array: np.ndarray, kept: np.ndarray | None = None) -> np.ndarray:
    """(..., width) as (rows, width), or those that are `kept`. Index the result by rows only."""
    if kept is None and array.dtype.isnative and (array.ndim == 2 or array.flags.c_contiguous):
        return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])
    return cast(np.ndarray, _Rows(array, kept))


def to_numpy(name: str, value: Any) -> np.ndarray:
    if hasattr(value, "detach"):  # A PyTorch tensor. Its bfloat16 has no way into NumPy.
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":
            return value.float().numpy().astype(jnp.bfloat16)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} has rows of unequal length. Make it one array.") from error


def channels_last(name: str, array: np.ndarray, axis: int | None = None) -> np.ndarray:
    """A view of `array` as (instances, positions..., width), given the `axis` of its channels."""
    shape = array.shape
    require(
        2 <= array.ndim <= 5,
        f"{name} has shape {shape}. Make it (rows, width), (instances, tokens, width), or a "
        "feature map of 4 or 5 axes.",
    )
    if axis is None:
        axis = -1 if array.ndim < 4 else _channel_axis(name, shape)
    require(
        isinstance(axis, int | np.integer) and 0 < abs(axis) < array.ndim,
        f"channel_axis is {axis}, but {name} has shape {shape}, whose axis 0 is the instances. "
        f"Choose from 1 to {array.ndim - 1}.",
    )
    return np.moveaxis(array, axis, -1)


def _channel_axis(name: str, shape: tuple[int, ...]) -> int:
    """Height and width are known by being equal, and the channels lie before or after them."""
    *_, a, b, c = shape
    last = a == b != c
    # A video may have its frames before or after its channels.
    first = a != b == c and (len(shape) == 4 or shape[1] > shape[2])
    require(
        first or last,
        f"{name} has shape {shape}, which doesn't show where its channels are. Give "
        "--channel_axis=1 for (N, C, ...), as in PyTorch, or --channel_axis=-1 for (N, ..., C).",
    )
    axis = 1 if first else -1
    warn(
        f"{name} has shape {shape}, and is read as {shape[axis]:,} channels at each position. "
        "If that is wrong, give --channel_axis."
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
