"""Checking a user's arrays, and laying them out as aligned rows."""

import os
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jepa_readability.audit.blocks import lengths, spans, widen
from jepa_readability.runtime.errors import InputError, require

MOST_ROWS = 20_000_000
MOST_WIDTH = 8192
_LENGTHS = (1e-30, 1e30)
_NO_NAME = {"-1", "-100"}  # As scikit-learn and PyTorch mark a missing label.


class Bank(NamedTuple):
    """Matrices of (rows, width), and integer codes from 0 per row. Whatever is absent is None."""

    query: np.ndarray | None
    candidate: np.ndarray  # Or the only matrix.
    category: np.ndarray | None = None
    instance: np.ndarray | None = None
    label: np.ndarray | None = None  # −1 on unlabelled rows.
    group: np.ndarray | None = None
    reference: np.ndarray | None = None
    context: np.ndarray | None = None
    category_names: tuple[str, ...] = ()  # By code.
    unnamed: tuple[tuple[str, int], ...] = ()  # Each role's number of rows marked as missing.

    @property
    def names(self) -> dict[str, Any]:
        """The keyword arguments that most measures take."""
        return {"category": self.category, "instance": self.instance}


def make_bank(query: Any, candidate: Any, names: dict[str, Any], matrices: dict[str, Any]) -> Bank:
    """Raises `InputError` for anything that can't be audited. Copies no matrix that it can view."""
    require(query is not None or candidate is not None, "Give a query or a candidate matrix.")
    require(not isinstance(query, str | os.PathLike), "Read files with load: audit(**load(path)).")
    name = "query" if candidate is None else "candidate"
    main = _array(name, query if candidate is None else candidate)
    layout = main.shape[:-1]
    rows = _matrix(name, main, layout)
    queries = None
    if query is not None and candidate is not None:
        queries = _matrix("query", query, layout, rows.shape[1])

    given = {role: value for role, value in names.items() if value is not None}
    if len(layout) == 2:
        given = {"instance": np.arange(layout[0]), "category": np.arange(layout[1])} | given
    fields: dict[str, Any] = {"query": queries, "candidate": rows, "unnamed": ()}
    for role, value in given.items():
        distinct, codes = _codes(role, value, layout)
        marks = _marks_missing(distinct)
        if marks.any():
            fields["unnamed"] += ((role, int(marks[codes].sum())),)
        fields[role] = codes
        if role == "label":
            fields[role] = np.where(marks, -1, np.cumsum(~marks) - 1)[codes]
        if role == "category":
            fields["category_names"] = tuple(map(str, distinct.tolist()))
    fields |= {role: _matrix(role, m, layout) for role, m in matrices.items() if m is not None}
    return Bank(**fields)


def control_bank(bank: Bank, control: Any) -> Bank:
    """`bank` with the frozen inputs as its matrices: one, or a (query, candidate) pair."""
    paired = isinstance(control, tuple | list) and len(control) == 2
    query, candidate = control if paired else (None, control)
    layout = (len(bank.candidate),)
    rows = _matrix("control", candidate, layout)
    if query is not None:
        query = _matrix("the control's query", query, layout, rows.shape[1])
    return bank._replace(query=query, candidate=rows)


def _array(name: str, value: Any) -> np.ndarray:
    if hasattr(value, "detach"):  # A PyTorch tensor. Its bfloat16 has no way into NumPy.
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":
            return value.float().numpy().astype(jnp.bfloat16)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} has rows of unequal length. Make it one array.") from error


def _matrix(name: str, value: Any, layout: tuple[int, ...], width: int | None = None) -> np.ndarray:
    array = _array(name, value)
    shape, count = array.shape, int(np.prod(layout))
    require(
        array.dtype.kind in "fiub" or array.dtype == jnp.bfloat16,
        f"{name} holds {array.dtype.name}, not real numbers. Give an array of embeddings.",
    )
    require(
        array.ndim in (2, 3),
        f"{name} has shape {shape}. Make it (rows, width) or (instances, tokens, width).",
    )
    require(
        np.prod(shape[:-1]) == count and (array.ndim + len(layout) < 5 or shape[:-1] == layout),
        f"{name} has {_size(shape[:-1])} rows, but candidate has {_size(layout)}. "
        "Row i of each array must describe the same item.",
    )
    require(
        width in (None, shape[-1]),
        f"{name} is {shape[-1]} wide, but its candidate is {width}. Use the predictor's output as "
        "the query; an input of another width can be the context.",
    )
    require(
        count >= 2 and shape[-1] >= 2,
        f"{name} has shape {shape}. It needs at least 2 rows and a width of 2.",
    )
    require(count <= MOST_ROWS, f"{name} has over {MOST_ROWS:,} rows. Audit a sample of instances.")
    require(
        shape[-1] <= MOST_WIDTH,
        f"{name} is {shape[-1]:,} wide, and the limit is {MOST_WIDTH:,}. If it is transposed or "
        "its tokens are flattened, undo that; otherwise project it down.",
    )
    rows = array.reshape(count, -1)
    if not rows.dtype.isnative:
        rows = rows.astype(rows.dtype.newbyteorder("="))
    _check_values(name, rows, shape[:-1])
    return rows


def _size(layout: tuple[int, ...]) -> str:
    return " × ".join(f"{n:,}" for n in layout)


def _check_values(name: str, rows: np.ndarray, layout: tuple[int, ...]) -> None:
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
        fault, remedy = "only zeros", "A zero has no direction, so drop padding from every array"
    else:
        alike = bad >= 0
        fault, remedy = "a length outside 1e-30 to 1e30", "Rescale the embeddings"
    place = ", ".join(map(str, np.unravel_index(bad[0], layout)))
    extent = f"{alike.sum():,} of {len(rows):,} rows"
    raise InputError(f"{name} has {fault} in {extent}, first at [{place}]. {remedy}.")


def _codes(name: str, value: Any, layout: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The distinct names, and each row's index among them."""
    array = _names(name, _array(name, value))
    distinct, codes = np.unique(array, return_inverse=True)
    shapes = [layout, (int(np.prod(layout)),), (int(np.prod(layout)), 1)]
    if len(layout) == 2:
        # With as many instances as tokens, only a category is taken to run along the tokens.
        per_token = name == "category" and array.shape == layout[1:]
        if not per_token and array.shape in (layout[:1], (layout[0], 1)):
            codes = codes.reshape(-1, 1).repeat(layout[1], 1)
        elif array.shape in (layout[1:], (1, layout[1])):
            codes = codes.reshape(1, -1).repeat(layout[0], 0)
    require(
        codes.shape in shapes,
        f"{name} has shape {array.shape}, but there are {_size(layout)} rows. Give one per row.",
    )
    return distinct, codes.ravel().astype(np.int32)


def _marks_missing(distinct: np.ndarray) -> np.ndarray:
    """Which names stand for none. In ±1, or beside other negative numbers, −1 is a class."""
    if distinct.dtype.kind in "UT":
        empty, negative = distinct == "", np.strings.startswith(distinct, "-")
    elif distinct.dtype.kind == "i":
        empty, negative = np.zeros(len(distinct), bool), distinct < 0
    else:
        return np.zeros(len(distinct), bool)
    signed = set(map(str, distinct[negative].tolist())) - _NO_NAME
    binary = list(map(str, distinct[~empty][:3].tolist())) == ["-1", "1"]
    return empty if signed or binary else empty | negative


def _names(name: str, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "S":
        return np.strings.decode(array, errors="backslashreplace")
    if array.dtype.kind == "O":
        missing = any(item is None or str(item) in ("nan", "<NA>") for item in array.flat)
        require(not missing, f"{name} has missing values. Give every row an integer or a string.")
        return array.astype(str)
    if jnp.issubdtype(array.dtype, jnp.floating):
        whole = array.astype(np.float64)
        require(
            np.isfinite(whole).all() and (whole == whole.round()).all(),
            f"{name} has fractions or NaN. Give every row an integer or a string.",
        )
        return whole.astype(np.int64)
    require(array.dtype.kind in "iubUTM", f"{name} holds {array.dtype}. Use integers or strings.")
    return array
