"""Saved embeddings and their factors, as a probe set."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jepa_readability.audit.inputs import channels_last, kept_rows, read_names, to_numpy
from jepa_readability.audit.loading import key_for
from jepa_readability.data.factors import FactorChoice, Factors, columns_of, is_class
from jepa_readability.data.source import BatchFunction, ProbeSet, Source
from jepa_readability.data.statistics import Splits
from jepa_readability.data.stored import FEWEST_IMAGES, RowSubset, subset
from jepa_readability.encoders.tokens import as_float32, event_spans
from jepa_readability.formats import read_columns
from jepa_readability.formats.reading import MASKS, Location, open_arrays, split_source
from jepa_readability.runtime.config import Keys
from jepa_readability.runtime.errors import require, require_range, warn
from jepa_readability.runtime.plan import Plan

MOST_ROWS = 100_000  # The most that are probed, unless the user says otherwise.


class SavedRows(NamedTuple):
    """As the user gave them: arrays, or their sources."""

    embeddings: Any
    factors: Any
    mask: Any
    channel_axis: int | None


def embeddings_probe_set(
    inputs: SavedRows, choice: FactorChoice, most: int, prefix: int
) -> ProbeSet:
    """At most `most` rows, shuffled as stored images are, since files are often sorted."""
    file = inputs.embeddings if isinstance(inputs.embeddings, Location) else None
    factors = inputs.factors
    name = str(file or "`embeddings`")
    array, mask, mask_source = _read(inputs, name)
    require(np.can_cast(array.dtype, np.float64), f"{name} holds {array.dtype}, not real numbers.")
    array = channels_last(name, array, inputs.channel_axis)
    count = len(array)
    require(count >= FEWEST_IMAGES, f"{name} has {count} rows; a probe needs {FEWEST_IMAGES}.")
    require(array.size, f"{name} has the shape {array.shape}, and so is empty. Save it again.")

    stored = isinstance(factors, Location)
    origin = str(factors) if stored else "`factors`"
    columns = read_columns(factors, count, file) if stored else _columns(factors, count)
    if stored and mask_source and split_source(factors) == (mask_source[0], None):
        columns.pop(mask_source[1], None)
    usable = _labelled(columns, choice.read(columns, origin, quiet=True), origin, count)
    store: Any = array
    if mask is not None:
        store = _Unpadded.of(array, mask, prefix if array.ndim == 3 else 0)
        if empty := np.sum(~store.real.any(1)):
            warn(f"The mask keeps nothing of {empty:,} of {count:,} rows, which are left out.")
        usable &= store.real.any(1)
    for span in event_spans(array):
        finite = np.isfinite(as_float32(store[span])).all(tuple(range(1, array.ndim)))
        row = span.start + finite.argmin()
        require(finite.all(), f"Row {row} of {name} holds NaN or infinity. Fix it.")

    kept = np.flatnonzero(usable)
    count = len(kept)
    require(count >= FEWEST_IMAGES, f"{count} rows are left; a probe needs {FEWEST_IMAGES}.")
    values = choice.read({key: column[kept] for key, column in columns.items()}, origin)
    if count > most:
        warn(f"Probing {most:,} of {count:,} rows, chosen at random. --events changes that.")
    return subset(RowSubset(store, kept), values, Splits.shuffled(count, most))


@dataclasses.dataclass(frozen=True)
class FixedSource(Source):
    """Saved rows, which can be probed but not trained on."""

    rows: ProbeSet

    @property
    def identity(self) -> Keys:
        return {}

    def batches(self, size: int, plan: Plan) -> BatchFunction:
        raise NotImplementedError

    def probe_set(self, size: int, plan: Plan) -> ProbeSet:
        return self.rows


def _read(inputs: SavedRows, name: str) -> tuple[np.ndarray, Any, tuple[Path, str] | None]:
    """The embeddings, their mask if there is one, and the file and key that it came from."""
    embeddings, factors, mask, _ = inputs
    saved, place = None, None
    if isinstance(embeddings, Location):
        path, key = split_source(embeddings)
        saved = open_arrays(path)
        if isinstance(mask, str) and saved.has(mask):
            mask = f"{path}:{mask}"
        taken = saved.named_by(s for s in (factors, mask) if isinstance(s, Location))
        saved = saved.without_columns(taken)
        if key is None:
            key = saved.choose(saved.matrices({*taken, *MASKS}), "matrix", "--embeddings=")
        array = saved.read(key)
        if mask is None and (own := saved.mask_of(saved.keys(key))):
            warn(f"Using {own} of {path} to leave out the tokens where it is 0.")
            mask = f"{path}:{own}"
    else:
        array = to_numpy(name, embeddings)
    if isinstance(mask, Location):
        path, key = split_source(mask)
        require(path.exists(), f"The mask {mask} is neither a file nor a key of {name}.")
        if saved is None or saved.path != path:
            saved = open_arrays(path, len(array) if array.ndim else None)
        place = path, key_for("mask", saved) if key is None else key
        mask = saved.read(place[1])
    return array, mask, place


def _labelled(columns: Factors, factors: Factors, origin: str, count: int) -> np.ndarray:
    """The rows that have a class in each of `factors`, by the audit's rule for missing labels."""
    labelled = np.ones(count, bool)
    for key, array in columns.items():
        for name, column in columns_of(key, array):
            if name not in factors or not is_class(factors[name]):
                continue
            if column.dtype.kind in "SU":
                blank = np.strings.str_len(column) == 0
                require(
                    not blank.any(),
                    f"The factor {key} of {origin} is missing in row {blank.argmax()}. Fill it in, "
                    "or choose other factors with FILE:KEY,KEY.",
                )
            elif column.dtype.kind == "f" and (column % 1).any():
                continue
            names = read_names("label", column, (count,), None)
            if (marked := names.missing()[names.codes]).any():
                warn(
                    f"The factor {name} is -1 or -100 in {marked.sum():,} of {count:,} rows, which "
                    "every factor's probe skips as unlabelled. If that is a class, rename it."
                )
                labelled &= ~marked
    return labelled


@dataclasses.dataclass(frozen=True)
class _Unpadded:
    """Rows whose padding holds the mean of their real tokens, which is then the mean of all."""

    array: np.ndarray
    real: np.ndarray  # (rows, tokens), after the class and register tokens.

    @classmethod
    def of(cls, array: np.ndarray, mask: Any, prefix: int) -> "_Unpadded":
        real = np.zeros(array.shape[:-1], bool).reshape(len(array), -1)
        real.reshape(-1)[kept_rows(mask, array.shape[:-1])] = True
        require_range("--drop_tokens", prefix, 0, real.shape[1] - 1)
        leading = real[real.any(1), :prefix]
        require(
            (leading == leading[0]).all(),
            "--drop_tokens counts from the start, but some rows begin with padding. Pad the end.",
        )
        return cls(array, real[:, prefix:])

    def __getitem__(self, rows: Any) -> np.ndarray:
        block = np.array(as_float32(self.array[rows]), order="C")
        real = self.real[rows, :, None]
        tokens = block.reshape(len(block), -1, block.shape[-1])[:, -real.shape[1] :]
        total = tokens.sum(1, np.float64, keepdims=True, where=real)
        np.copyto(tokens, total / real.sum(1, keepdims=True).clip(1), where=~real)
        return block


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
