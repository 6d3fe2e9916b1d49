"""Checking a user's arrays and names, and laying them out as aligned rows without a copy."""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
import numpy as np

from jepa_readability.audit.linalg import encode, lengths, spans, widen
from jepa_readability.data.arrays import (
    channels_last,
    is_binary,
    kept_rows,
    require_one_array,
    to_numpy,
)
from jepa_readability.data.factors import missing_levels
from jepa_readability.data.sides import split_column
from jepa_readability.runtime.errors import InputError, require, warn
from jepa_readability.runtime.options import option

MOST_ROWS = 20_000_000
MOST_WIDTH = 8192
_LENGTHS = (1e-30, 1e30)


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


class Names(NamedTuple):
    distinct: np.ndarray  # Sorted names or, for multi-hot labels, (sets, labels) of booleans.
    codes: np.ndarray  # Each row's index among them.

    def words(self) -> tuple[str, ...]:
        """By code. A set of labels is named by its columns, as in 0+3."""
        if self.distinct.ndim == 2:
            return tuple("+".join(map(str, np.flatnonzero(s))) or "none" for s in self.distinct)
        return tuple(map(str, self.distinct.tolist()))

    def missing(self, role: str, marks: Sequence[str] = ()) -> np.ndarray:
        """Which names stand for none, by the probes' rule."""
        if self.distinct.ndim == 2 or self.distinct.dtype.kind == "M":
            return np.zeros(len(self.distinct), bool)
        return missing_levels(self.distinct, marks, f"The {role}", "missing", role == "label")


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
        f"{role} has shape {array.shape}, but there are {_size(layout)} rows. Give one per row.",
    )
    codes = np.broadcast_to(codes.reshape(shape), (layout[0], math.prod(layout[1:]))).ravel()
    if kept is not None:
        present, codes = np.unique(codes[kept], return_inverse=True)
        distinct = distinct[present]
    return Names(distinct, codes.astype(np.int32))


def _size(layout: tuple[int, ...]) -> str:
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
    """Integers or text, which is empty where a value is missing."""
    if array.dtype.kind == "S":
        return np.strings.decode(array, errors="backslashreplace")
    if array.dtype.kind == "O":
        return np.where(np.equal(array.astype(str), "None"), "", array.astype(str))
    if jnp.issubdtype(array.dtype, jnp.floating):
        absent = np.isnan(numbers := array.astype(np.float64))
        numbers[absent] = 0
        require(
            np.isfinite(numbers).all() and (numbers == numbers.round()).all(),
            f"{role} has fractions or infinity. Give every row an integer or a string.",
        )
        whole = numbers.astype(np.int64)
        return np.where(absent, "", whole.astype(str)) if absent.any() else whole
    require(array.dtype.kind in "iubUTM", f"{role} holds {array.dtype}. Use integers or strings.")
    return array


class RowLayout(NamedTuple):
    """How the main array holds its rows. The other arrays must agree with it."""

    shape: tuple[int, ...]  # (rows,), or (instances, positions...).
    kept: np.ndarray | None  # The rows that are no padding, if there is a mask.
    channel_axis: int | None


class Embeddings(NamedTuple):
    """Matrices of (rows, width), and integer codes from 0 per row. Whatever is absent is None."""

    query: np.ndarray | None
    candidate: np.ndarray  # Or the only matrix.
    layout: RowLayout
    category: np.ndarray | None = None
    instance: np.ndarray | None = None
    label: np.ndarray | None = None  # −1 on unlabelled rows.
    group: np.ndarray | None = None
    subject: np.ndarray | None = None
    split: np.ndarray | None = None  # 0 to train, 1 to validate and 2 to test.
    reference: np.ndarray | None = None
    context: np.ndarray | None = None
    category_names: tuple[str, ...] = ()  # By code.
    label_names: tuple[str, ...] = ()
    label_sets: np.ndarray | None = None  # (codes, labels), if the labels are multi-hot.
    unnamed: tuple[tuple[str, int], ...] = ()  # Each role's number of rows marked as missing.

    @property
    def names(self) -> dict[str, Any]:
        """The keyword arguments that most measures take."""
        return {"category": self.category, "instance": self.instance}


def make_embeddings(
    query: Any,
    candidate: Any,
    names: dict[str, Any],
    matrices: dict[str, Any] | None = None,
    *,
    mask: Any = None,
    channel_axis: int | None = None,
    missing: Sequence[str] = (),
) -> Embeddings:
    """Raises `InputError` for shapes and types that can't be audited. Copies no matrix."""
    require(query is not None or candidate is not None, "Give a query or a candidate matrix.")
    require(not isinstance(query, str | os.PathLike), "Read files with load: audit(**load(path)).")
    name = "query" if candidate is None else "candidate"
    main = channels_last(name, _real(name, query if candidate is None else candidate), channel_axis)
    check_size(name, main.shape)
    shape = main.shape[:-1]
    layout = RowLayout(shape, kept_rows(mask, shape), channel_axis)
    fields: dict[str, Any] = {"query": None, "candidate": as_rows(main, layout.kept), "unnamed": ()}
    if query is not None and candidate is not None:
        fields["query"] = _matrix("query", query, layout, main.shape[-1])

    given = {role: value for role, value in names.items() if value is not None}
    if len(shape) > 1:
        positions = np.arange(math.prod(shape[1:]))[None]
        given = {"instance": np.arange(shape[0]), "category": positions} | given
    for role, value in given.items():
        named = read_names(role, value, shape, layout.kept)
        if role == "split":
            _, sides = split_column(role, {role: named.distinct}, "the audit", key=role)
            fields[role] = cast(np.ndarray, sides)[named.codes]
            continue
        marks = named.missing(role, missing)
        fields[role] = named.codes
        if marks.any():
            fields["unnamed"] += ((role, int(marks[named.codes].sum())),)
        if role in ("instance", "subject") and marks.any():
            # Unknown ones are not one and the same.
            own = np.where(marks[named.codes], -1 - np.arange(len(named.codes)), named.codes)
            fields[role] = encode(own, own)
        if role == "label":
            _warn_if_multi_hot(to_numpy(role, value), shape)
            fields["label"] = np.where(marks, -1, np.cumsum(~marks) - 1)[named.codes]
            fields["label_names"] = named._replace(distinct=named.distinct[~marks]).words()
            fields["label_sets"] = named.distinct if named.distinct.ndim == 2 else None
        if role == "category":
            fields["category_names"] = named.words()
    fields |= {r: _matrix(r, m, layout) for r, m in (matrices or {}).items() if m is not None}
    return Embeddings(layout=layout, **fields)


def control_embeddings(data: Embeddings, control: Any) -> Embeddings:
    """`data` with the frozen inputs as its matrices: one, or a (query, candidate) pair."""
    paired = isinstance(control, tuple | list) and len(control) == 2
    query, candidate = control if paired else (None, control)
    rows = _matrix("control", candidate, data.layout)
    _check_rows("control", rows, data.layout)
    if query is not None:
        query = _matrix("the control's query", query, data.layout, rows.shape[1])
        _check_rows("the control's query", query, data.layout)
    return data._replace(query=query, candidate=rows)


def check_values(data: Embeddings) -> None:
    """Raises `InputError` for rows that have no direction, unless all embeddings are zeros."""
    for role in ("query", "candidate", "reference", "context"):
        if (rows := getattr(data, role)) is not None:
            name = "the matrix" if role == "candidate" and data.query is None else role
            _check_rows(name, rows, data.layout, may_vanish=role in ("query", "candidate"))


def is_finite(rows: np.ndarray) -> bool:
    return all(np.isfinite(rows[span]).all() for span in spans(len(rows)))


def _warn_if_multi_hot(label: np.ndarray, layout: tuple[int, ...]) -> None:
    tokens = math.prod(layout[1:])
    if tokens > 1 and label.shape == (layout[0], tokens) and is_binary(label):
        warn(
            f"label holds 0 or 1 in the shape of the tokens, {label.shape}, and is read as one "
            f"class per token. If it is multi-hot, give it the shape {(layout[0], 1, tokens)}."
        )


def _real(name: str, value: Any) -> np.ndarray:
    remedy = "Give two views as two arguments, concatenate batches, or stack instances."
    require_one_array(name, value, remedy)
    array = to_numpy(name, value)
    require(
        array.dtype.kind in "fiub" or array.dtype == jnp.bfloat16,
        f"{name} holds {array.dtype.name}, not real numbers. Give an array of embeddings.",
    )
    return array


def _matrix(name: str, value: Any, layout: RowLayout, width: int | None = None) -> np.ndarray:
    array = _real(name, value)
    alike = array.ndim == len(layout.shape) + 1
    array = channels_last(name, array, layout.channel_axis if alike else None)
    own, wanted = array.shape[:-1], layout.shape
    # Either side may have flattened its positions, or all of its rows.
    flattened = 1 in (len(own), len(wanted)) or (not alike and own[0] == wanted[0])
    require(
        own == wanted or (flattened and math.prod(own) == math.prod(wanted)),
        f"{name} has {_size(own)} rows, but candidate has {_size(wanted)}. "
        "Row i of each array must describe the same item.",
    )
    require(
        width in (None, array.shape[-1]),
        f"{name} is {array.shape[-1]} wide, but its candidate is {width}. Use the predictor's "
        "output as the query; an input of another width can be the context.",
    )
    check_size(name, array.shape)
    return as_rows(array, layout.kept)


def check_size(name: str, shape: tuple[int, ...]) -> None:
    count, width = math.prod(shape[:-1]), shape[-1]
    require(
        count >= 2 and width >= 2,
        f"{name} has shape {shape}. It needs at least 2 rows and a width of 2.",
    )
    require(count <= MOST_ROWS, f"{name} has over {MOST_ROWS:,} rows. Audit a sample of instances.")
    require(
        width <= MOST_WIDTH,
        f"{name} is {width:,} wide, and the limit is {MOST_WIDTH:,}. If it is transposed or "
        "its tokens are flattened, undo that; otherwise project it down.",
    )


def _check_rows(
    name: str, rows: np.ndarray, layout: RowLayout, *, may_vanish: bool = False
) -> None:
    length = np.concatenate([lengths(widen(rows[span])) for span in spans(len(rows))])
    bad = np.flatnonzero(~((_LENGTHS[0] < length) & (length < _LENGTHS[1])))
    if not len(bad):
        return
    first = rows[bad[0]]
    if not np.isfinite(first).all():
        alike = ~np.isfinite(length)
        fault = "NaN or infinity"
        remedy = "Drop them, or look for a diverged run or float16 overflow"
    elif not first.any():
        alike = length == 0
        if may_vanish and alike.all():
            return
        fault = "only zeros"
        remedy = (
            f"A zero has no direction. If they are padding, give a {option('mask')} that is 0 there"
        )
    else:
        alike = bad >= 0
        fault, remedy = "a length outside 1e-30 to 1e30", "Rescale the embeddings"
    row = bad[0] if layout.kept is None else layout.kept[bad[0]]
    place = ", ".join(map(str, np.unravel_index(row, layout.shape)))
    extent = f"{alike.sum():,} of {len(rows):,} rows"
    raise InputError(f"{name} has {fault} in {extent}, first at [{place}]. {remedy}.")
