"""Saved embeddings and their factors, as a probe set."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jepa_readability.audit.layout import channels_last, to_numpy
from jepa_readability.data.dataset import FEWEST_IMAGES
from jepa_readability.data.factors import FactorChoice, names_column
from jepa_readability.data.source import ProbeSet, Splits
from jepa_readability.data.stored import Selection
from jepa_readability.encoders.layers import as_float32
from jepa_readability.encoders.tokens import spans
from jepa_readability.formats import read_columns, read_matrix
from jepa_readability.runtime.errors import require, warn

ROWS = 100_000  # The most that are probed, unless the user says otherwise.
_MOST_HELD_OUT = 2000


def embeddings_probe_set(
    embeddings: Any, factors: Any, choice: FactorChoice, most: int, channel_axis: int | None
) -> ProbeSet:
    """At most `most` rows, shuffled as stored images are, since files are often sorted."""
    file = embeddings if isinstance(embeddings, str | os.PathLike) else None
    name = str(file or "`embeddings`")
    array = read_matrix(file, "--embeddings=") if file else to_numpy(name, embeddings)
    require(np.can_cast(array.dtype, np.float64), f"{name} holds {array.dtype}, not real numbers.")
    array = channels_last(name, array, channel_axis)
    count = len(array)
    require(count >= FEWEST_IMAGES, f"{name} has {count} rows; a probe needs {FEWEST_IMAGES}.")
    require(array.size, f"{name} has the shape {array.shape}, and so is empty. Save it again.")

    stored = isinstance(factors, str | os.PathLike)
    origin = str(factors) if stored else "`factors`"
    columns = read_columns(factors, count, file) if stored else _columns(factors, count)
    values = choice.read(columns, origin)
    for key, column in columns.items():
        if column.dtype.kind in "SU" and any(names_column(key, factor) for factor in values):
            blank = (np.strings.str_len(column) == 0).reshape(count, -1).any(1)
            require(
                not blank.any(),
                f"The factor {key} of {origin} is missing in row {blank.argmax()}. Fill it in, or "
                "choose other factors with FILE:KEY,KEY.",
            )
    for span in spans(array):
        finite = np.isfinite(as_float32(array[span])).all(tuple(range(1, array.ndim)))
        row = span.start + finite.argmin()
        require(finite.all(), f"Row {row} of {name} holds NaN or infinity. Mend it.")

    if count > most:
        warn(f"Probing {most:,} of {count:,} rows, chosen at random. --events changes that.")
    order = np.random.default_rng(0).permutation(count)[:most]
    held = min(len(order) // 6, _MOST_HELD_OUT)
    rows = np.concatenate([order[2 * held :], order[held : 2 * held], order[:held]])
    shuffled = {key: column[rows] for key, column in values.items()}
    return ProbeSet(Selection(array, rows), shuffled, Splits.in_order(len(rows), held))  # type: ignore[arg-type]


def without_frames(rows: np.ndarray) -> np.ndarray:
    """A clip's maps, averaged over its frames."""
    return as_float32(rows).mean(1) if rows.ndim == 5 else rows


def _columns(factors: Any, count: int) -> dict[str, np.ndarray]:
    named = isinstance(factors, Mapping | pd.DataFrame)
    columns = {}
    for key, values in (factors if named else {"factor": factors}).items():
        column = to_numpy(str(key), values)
        require(
            column.shape[:1] == (count,),
            f"The factor {key} has the shape {column.shape}. Give one value for each of the "
            f"{count:,} rows.",
        )
        text = column.dtype == object
        columns[str(key)] = np.where(pd.isna(column), "", column).astype(str) if text else column
    return columns
