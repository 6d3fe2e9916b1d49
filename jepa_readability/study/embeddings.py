"""Saved embeddings and their factors, as a probe set."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jepa_readability.audit.inputs import channels_last, kept_rows, to_numpy
from jepa_readability.audit.loading import key_for
from jepa_readability.data.factors import FactorChoice
from jepa_readability.data.source import BatchFunction, ProbeSet, Source
from jepa_readability.data.splits import Annotations, rounded_hashes
from jepa_readability.data.stored import FEWEST_IMAGES, RowSubset, subset
from jepa_readability.encoders.tokens import as_float32, event_spans
from jepa_readability.formats.arrays import UNNAMED, entry_of
from jepa_readability.formats.reading import (
    MASKS,
    ArrayFile,
    Location,
    columns_in,
    open_arrays,
    split_source,
)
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
    join: str | None


def embeddings_probe_set(
    inputs: SavedRows, choice: FactorChoice, most: int, prefix: int
) -> ProbeSet:
    """At most `most` rows, which are split as stored images are."""
    name = str(inputs.embeddings) if isinstance(inputs.embeddings, Location) else "`embeddings`"
    origin = str(inputs.factors) if isinstance(inputs.factors, Location) else "`factors`"
    array, mask, arrays, beside = _read(inputs, choice, name)
    require(np.can_cast(array.dtype, np.float64), f"{name} holds {array.dtype}, not real numbers.")
    array = channels_last(name, array, inputs.channel_axis)
    count = len(array)
    require(array.size, f"{name} has the shape {array.shape}, and so is empty. Save it again.")

    store: Any = array
    kept = np.arange(count)
    if mask is not None:
        store = _Unpadded.of(array, mask, prefix if array.ndim == 3 else 0)
        kept = np.flatnonzero(store.real.any(1))
        if empty := count - len(kept):
            warn(f"The mask keeps nothing of {empty:,} of {count:,} rows, which are left out.")
    count = len(kept)
    require(count >= FEWEST_IMAGES, f"{name} has {count} rows; a probe needs {FEWEST_IMAGES}.")

    def blocks() -> Iterator[np.ndarray]:
        for span in event_spans(array):
            block = as_float32(store[span])
            finite = np.isfinite(block).all(tuple(range(1, array.ndim)))
            row = span.start + finite.argmin()
            require(finite.all(), f"Row {row} of {name} holds NaN or infinity. Fix it.")
            yield block

    columns, beside = (
        {k: x[kept] for k, x in d.items()} for d in (choice.columns(arrays, origin), beside)
    )
    annotations = Annotations.read(choice, columns, beside, origin)
    require(annotations.factors, f"{origin} has no factor to probe: only constants, ids or groups.")
    splits, groups = annotations.divide(rounded_hashes(blocks())[kept], most)
    if count > most:
        warn(f"Probing {most:,} of {count:,} rows, chosen at random. --events changes that.")
    return subset(RowSubset(store, kept), annotations.factors, splits, groups)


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


def _read(inputs: SavedRows, choice: FactorChoice, name: str) -> tuple[np.ndarray, Any, dict, dict]:
    """The embeddings, their mask or None, their factors, and other columns that bear on splits."""
    embeddings, factors, mask, _, join = inputs
    if isinstance(embeddings, Location):
        path, key = split_source(embeddings)
        main = open_arrays(path)
        if isinstance(mask, str) and main.has(mask):
            mask = f"{path}:{mask}"
        taken = main.named_by(s for s in (factors, mask) if isinstance(s, Location))
        main = main.without_columns(taken | {choice.group, choice.split})
        if key is None:
            key = main.choose(main.matrices({*taken, *MASKS}), "matrix", "--embeddings=")
        if mask is None and (own := main.mask_of(main.keys(key))):
            mask = f"{path}:{own}"
        main.require_keys(key)
        shape = main.entries[main.keys(key)[0]].shape
    else:
        main, key = ArrayFile(Path(name), {UNNAMED: entry_of(to_numpy(name, embeddings))}), UNNAMED
        shape = main.entries[UNNAMED].shape
    require(
        len(shape) > 1 or main.keys(key)[1:],
        f"{name} has the shape {shape}. Give a row for each example.",
    )
    count, needed = shape[0], functools.partial(Annotations.needs, choice)

    def paired(source: Location) -> tuple[ArrayFile, str | None]:
        path, key = split_source(source)
        return main if path == main.path else open_arrays(path, count).paired_with(main, join), key

    beside, mask_place = main.columns(needed, count), None
    if isinstance(mask, Location):
        require(
            split_source(mask)[0].exists(),
            f"The mask {mask} is neither a file nor a key of {name}.",
        )
        saved, listed = paired(mask)
        mask_place = saved.path, key_for("mask", saved) if listed is None else listed
        mask = saved.read(mask_place[1])
    if isinstance(factors, Location):
        saved, listed = paired(factors)
        own = f"{main.path}:{key}" if saved is main else None
        columns, beside = (
            columns_in(saved, listed, count, own),
            beside | saved.columns(needed, count),
        )
        if mask_place and (saved.path, listed) == (mask_place[0], None):
            columns.pop(mask_place[1], None)
    else:
        given = ArrayFile(
            Path("`factors`"), {k: entry_of(x) for k, x in _columns(factors, count).items()}
        )
        columns = {k: x.read() for k, x in given.paired_with(main, join).entries.items()}
    targets = {k: x for k, x in columns.items() if not choice.factors or k in choice.factors}
    return main.without_columns(main.copies_of(targets)).read(key), mask, columns, beside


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
