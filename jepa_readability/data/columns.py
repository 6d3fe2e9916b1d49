"""A caller's factors as columns with one value a row, also where the rows are sequences."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from jepa_readability.data.arrays import to_numpy
from jepa_readability.runtime.errors import list_names, require, type_name, warn

Columns = Mapping[str, np.ndarray]

EPISODE = "`episode`"  # No factor has a name in such quotes.


def as_columns(factors: Any, count: int) -> dict[str, np.ndarray]:
    """From a dict of arrays or a `DataFrame`. A lone array is named `factor`."""
    if factors is None:
        return {}
    if not isinstance(factors, Mapping | pd.DataFrame):
        factors = {"factor": factors}
    columns = {str(name): as_column(f"The factor {name}", x, count) for name, x in factors.items()}
    require(len(columns) == len(factors.keys()), "Two factors have one name. Rename one.")
    return columns


def require_one_order(arguments: Iterable[Any]) -> None:
    """Rows are paired by position, which is in doubt if pandas would pair them otherwise."""
    parts = [
        x
        for given in arguments
        for x in (given.values() if isinstance(given, Mapping) else [given])
    ]
    indexes = [x.index for x in parts if isinstance(x, pd.Series | pd.DataFrame)]
    for first, other in itertools.pairwise(indexes):
        is_reordered = (
            len(first) == len(other) and first.isin(other).all() and not first.equals(other)
        )
        require(
            not is_reordered,
            "Two pandas arguments have the same index in different orders. To pair their rows by "
            "it, `reindex` one. To pair them by position, `reset_index(drop=True)` of both.",
        )


def as_column(name: str, values: Any, count: int) -> np.ndarray:
    """An array with `count` rows, in which objects have become text, and None empty text."""
    if np.ma.is_masked(values):
        values = np.where(values.mask, "" if values.dtype.kind == "U" else np.nan, values.data)
    column = to_numpy(name, values)
    require(column.ndim, f"{name} must be an array or a list, not {type_name(values)}.")
    require(
        len(column) == count,
        f"{name} has the shape {column.shape}. Give one value for each of the {count:,} rows.",
    )
    return np.where(pd.isna(column), "", column).astype(str) if column.dtype == object else column


def steps_of(shape: tuple[int, ...], factors: Columns) -> int:
    """The length of the sequences in embeddings of this shape, or 0 if no factor follows them."""
    for name, x in factors.items():
        if len(shape) == x.ndim == 3:
            require(
                abs(x.shape[1] - shape[1]) != 1,
                f"The factor {name} has {x.shape[1]} steps, and the embeddings {shape[1]}. Cut one "
                "of them, so that each step has its own value.",
            )
    per_step = [
        name
        for name, x in factors.items()
        if x.shape[:2] == shape[:2] and len(shape) > 2 and (x.ndim > 2 or len(shape) == 3)
    ]
    if per_step and all(factors[name].ndim == 2 for name in per_step):
        warn(
            f"The {shape[1]} columns of {list_names(per_step)} are read as the steps of a "
            "sequence. If they are separate factors, give each a name."
        )
    return shape[1] if per_step else 0


def by_step(columns: Columns, beside: Columns, count: int, steps: int) -> tuple[dict, dict]:
    """With a row for each step. The steps of a sequence are a group, and share its own values."""

    def spread(x: np.ndarray) -> np.ndarray:
        return x.reshape(-1, *x.shape[2:]) if x.shape[1:2] == (steps,) else x.repeat(steps, 0)

    beside = {**beside, EPISODE: np.arange(count)}
    return {k: spread(x) for k, x in columns.items()}, {k: spread(x) for k, x in beside.items()}
