"""Checking a user's arrays, and laying them out as aligned rows."""

import math
import os
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jepa_readability.audit.blocks import lengths, spans, widen
from jepa_readability.audit.layout import as_rows, channels_last, is_binary, kept_rows, to_numpy
from jepa_readability.audit.names import read_names, size
from jepa_readability.runtime.errors import InputError, require, warn

MOST_ROWS = 20_000_000
MOST_WIDTH = 8192
_LENGTHS = (1e-30, 1e30)


class Layout(NamedTuple):
    """How the main array holds its rows. The other arrays must agree with it."""

    shape: tuple[int, ...]  # (rows,), or (instances, positions...).
    kept: np.ndarray | None  # The rows that are no padding, if there is a mask.
    channel_axis: int | None


class Bank(NamedTuple):
    """Matrices of (rows, width), and integer codes from 0 per row. Whatever is absent is None."""

    query: np.ndarray | None
    candidate: np.ndarray  # Or the only matrix.
    layout: Layout
    category: np.ndarray | None = None
    instance: np.ndarray | None = None
    label: np.ndarray | None = None  # −1 on unlabelled rows.
    group: np.ndarray | None = None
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


def make_bank(
    query: Any,
    candidate: Any,
    names: dict[str, Any],
    matrices: dict[str, Any] | None = None,
    *,
    mask: Any = None,
    channel_axis: int | None = None,
) -> Bank:
    """Raises `InputError` for shapes and types that can't be audited. Copies no matrix."""
    require(query is not None or candidate is not None, "Give a query or a candidate matrix.")
    require(not isinstance(query, str | os.PathLike), "Read files with load: audit(**load(path)).")
    name = "query" if candidate is None else "candidate"
    main = channels_last(name, _real(name, query if candidate is None else candidate), channel_axis)
    _check_size(name, main)
    shape = main.shape[:-1]
    layout = Layout(shape, kept_rows(mask, shape), channel_axis)
    fields: dict[str, Any] = {"query": None, "candidate": as_rows(main, layout.kept), "unnamed": ()}
    if query is not None and candidate is not None:
        fields["query"] = _matrix("query", query, layout, main.shape[-1])

    given = {role: value for role, value in names.items() if value is not None}
    if len(shape) > 1:
        positions = np.arange(math.prod(shape[1:]))[None]
        given = {"instance": np.arange(shape[0]), "category": positions} | given
    for role, value in given.items():
        named = read_names(role, value, shape, layout.kept)
        marks, fields[role] = named.missing(), named.codes
        if marks.any():
            fields["unnamed"] += ((role, int(marks[named.codes].sum())),)
        if role == "label":
            _warn_if_multi_hot(to_numpy(role, value), shape)
            fields["label"] = np.where(marks, -1, np.cumsum(~marks) - 1)[named.codes]
            fields["label_names"] = named._replace(distinct=named.distinct[~marks]).words()
            fields["label_sets"] = named.distinct if named.distinct.ndim == 2 else None
        if role == "category":
            fields["category_names"] = named.words()
    fields |= {r: _matrix(r, m, layout) for r, m in (matrices or {}).items() if m is not None}
    return Bank(layout=layout, **fields)


def control_bank(bank: Bank, control: Any) -> Bank:
    """`bank` with the frozen inputs as its matrices: one, or a (query, candidate) pair."""
    paired = isinstance(control, tuple | list) and len(control) == 2
    query, candidate = control if paired else (None, control)
    rows = _matrix("control", candidate, bank.layout)
    _check_rows("control", rows, bank.layout)
    if query is not None:
        query = _matrix("the control's query", query, bank.layout, rows.shape[1])
        _check_rows("the control's query", query, bank.layout)
    return bank._replace(query=query, candidate=rows)


def check_values(bank: Bank) -> None:
    """Raises `InputError` for rows that have no direction, unless all embeddings are zeros."""
    for role in ("query", "candidate", "reference", "context"):
        if (rows := getattr(bank, role)) is not None:
            name = "the matrix" if role == "candidate" and bank.query is None else role
            _check_rows(name, rows, bank.layout, may_vanish=role in ("query", "candidate"))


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
    array = to_numpy(name, value)
    require(
        array.dtype.kind in "fiub" or array.dtype == jnp.bfloat16,
        f"{name} holds {array.dtype.name}, not real numbers. Give an array of embeddings.",
    )
    return array


def _matrix(name: str, value: Any, layout: Layout, width: int | None = None) -> np.ndarray:
    array = _real(name, value)
    alike = array.ndim == len(layout.shape) + 1
    array = channels_last(name, array, layout.channel_axis if alike else None)
    own, wanted = array.shape[:-1], layout.shape
    # Either side may have flattened its positions, or all of its rows.
    flattened = 1 in (len(own), len(wanted)) or (not alike and own[0] == wanted[0])
    require(
        own == wanted or (flattened and math.prod(own) == math.prod(wanted)),
        f"{name} has {size(own)} rows, but candidate has {size(wanted)}. "
        "Row i of each array must describe the same item.",
    )
    require(
        width in (None, array.shape[-1]),
        f"{name} is {array.shape[-1]} wide, but its candidate is {width}. Use the predictor's "
        "output as the query; an input of another width can be the context.",
    )
    _check_size(name, array)
    return as_rows(array, layout.kept)


def _check_size(name: str, array: np.ndarray) -> None:
    count, width = math.prod(array.shape[:-1]), array.shape[-1]
    require(
        count >= 2 and width >= 2,
        f"{name} has shape {array.shape}. It needs at least 2 rows and a width of 2.",
    )
    require(count <= MOST_ROWS, f"{name} has over {MOST_ROWS:,} rows. Audit a sample of instances.")
    require(
        width <= MOST_WIDTH,
        f"{name} is {width:,} wide, and the limit is {MOST_WIDTH:,}. If it is transposed or "
        "its tokens are flattened, undo that; otherwise project it down.",
    )


def _check_rows(name: str, rows: np.ndarray, layout: Layout, *, may_vanish: bool = False) -> None:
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
        remedy = "A zero has no direction. If they are padding, give a --mask that is 0 there"
    else:
        alike = bad >= 0
        fault, remedy = "a length outside 1e-30 to 1e30", "Rescale the embeddings"
    row = bad[0] if layout.kept is None else layout.kept[bad[0]]
    place = ", ".join(map(str, np.unravel_index(row, layout.shape)))
    extent = f"{alike.sum():,} of {len(rows):,} rows"
    raise InputError(f"{name} has {fault} in {extent}, first at [{place}]. {remedy}.")
