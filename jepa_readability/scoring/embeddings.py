"""A caller's embeddings, checked, as the features that a probe reads."""

import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from jepa_readability.data.arrays import channels_last, kept_rows, require_one_array, to_numpy
from jepa_readability.data.dataset import FEWEST_IMAGES
from jepa_readability.data.sketches import SKETCH_WIDTH, Sketcher
from jepa_readability.data.splits import rounded_hashes
from jepa_readability.encoders.layers import Layer, Output, check_prefix, gather
from jepa_readability.encoders.tokens import as_float32, event_spans
from jepa_readability.runtime.errors import require, require_whole, type_name, warn
from jepa_readability.runtime.options import option


@dataclasses.dataclass(frozen=True, eq=False)
class EmbeddingArray:
    """A vector, tokens or a map for each row. Indexing gives rows in float32.

    Attributes:
      name: for messages.
      array: with its channels last. It may be mapped from a file.
      prefix: how many class and register tokens come first.
      real: (rows, tokens after those), false on padding; or None if there is none.
    """

    name: str
    array: np.ndarray
    prefix: int = 0
    real: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        name: str,
        given: Any,
        mask: Any = None,
        prefix: int = 0,
        channel_axis: int | None = None,
        steps: int = 0,
    ) -> Self:
        """With `steps`, axis 1 is a sequence, each of whose steps becomes a row."""
        array = as_array(name, given)
        if steps:
            array, mask = _steps_as_rows(name, array, mask, steps)
        is_real = np.can_cast(array.dtype, np.float64)
        require(is_real, f"{name} holds {array.dtype}, not real numbers.")
        array = channels_last(name, array, channel_axis)
        require(array.size, f"{name} has the shape {array.shape}, and so is empty.")
        require_whole(option("drop_tokens"), prefix, 0, 1024)
        check_prefix(prefix, [array])

        embeddings = cls(name, array, prefix, None if mask is None else _real(array, mask, prefix))
        count = len(embeddings.kept)
        require(count >= FEWEST_IMAGES, f"{name} has {count} rows; a probe needs {FEWEST_IMAGES}.")
        if empty := len(array) - count:
            warn(f"The mask keeps nothing of {empty:,} of {len(array):,} rows, which are left out.")
        return embeddings

    def __len__(self) -> int:
        return len(self.array)

    @functools.cached_property
    def kept(self) -> np.ndarray:
        """The rows that are more than padding."""
        return np.arange(len(self)) if self.real is None else np.flatnonzero(self.real.any(1))

    def __getitem__(self, rows: Any) -> np.ndarray:
        """Padding takes the mean of its row's real tokens, which is then the mean of all."""
        if self.real is None:
            return as_float32(self.array[rows])
        block = np.array(as_float32(self.array[rows]), order="C")
        real = self.real[rows, :, None]
        tokens = block.reshape(len(block), -1, block.shape[-1])[:, self.prefix :]
        total = tokens.sum(1, np.float64, keepdims=True, where=real)
        np.copyto(tokens, total / real.sum(1, keepdims=True).clip(1), where=~real)
        return block

    def survey(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the rows that are `kept`: hashes that are equal to rounding, and a sketch.

        This pass also refuses NaN.
        """
        sketcher = Sketcher(SKETCH_WIDTH)

        def blocks() -> Iterator[np.ndarray]:
            for span in event_spans(self.array):
                block = self[span]
                finite = np.isfinite(block).reshape(len(block), -1).all(1)
                row = span.start + finite.argmin()
                require(finite.all(), f"Row {row} of {self.name} holds NaN or infinity. Fix it.")
                sketcher.add_tokens(block)
                yield block

        return rounded_hashes(blocks())[self.kept], sketcher.sketch()[self.kept]

    def layer(self, rows: np.ndarray, pooling: str | None) -> Layer:
        """The features of these rows."""

        def output(some: np.ndarray) -> dict[int, Output]:
            block = self[some]
            is_clip = block.ndim == 5
            return {1: Output(block.mean(1) if is_clip else block, self.prefix)}

        blocks = (rows[span] for span in event_spans(self.array) if span.start < len(rows))
        (layer,) = gather(map(output, blocks), len(rows), pooling)
        return layer


def as_array(name: str, given: Any) -> np.ndarray:
    is_path = isinstance(given, str | os.PathLike)
    require(not is_path, f"{name} is a path. Read it with formats.read_matrix, or use `probe`.")
    require_one_array(name, given, "To compare several, give a dict of them by name.")
    array = to_numpy(name, given)
    require(
        array.ndim, f"{name} must be an array with a row for each example, not {type_name(given)}."
    )
    return array


def _steps_as_rows(name: str, array: np.ndarray, mask: Any, steps: int) -> tuple[np.ndarray, Any]:
    require(
        array.ndim > 2 and array.shape[1] == steps,
        f"{name} has the shape {array.shape}, but the factors follow sequences of {steps} steps.",
    )
    rows = array.reshape(-1, *array.shape[2:])
    if mask is None:
        return rows, None
    mask = to_numpy("mask", mask)
    require(
        mask.shape in (array.shape[:2], array.shape[:-1]),
        f"mask has shape {mask.shape}, but the sequences need {array.shape[:2]}.",
    )
    rows = rows[:, None] if rows.ndim == 2 else rows  # A step of padding then has no real token.
    return rows, np.broadcast_to(mask.reshape(len(rows), -1), (len(rows), rows[0, ..., 0].size))


def _real(array: np.ndarray, mask: Any, prefix: int) -> np.ndarray:
    real = np.zeros(array.shape[:-1], bool).reshape(len(array), -1)
    real.reshape(-1)[kept_rows(mask, array.shape[:-1])] = True
    require_whole(option("drop_tokens"), prefix, 0, real.shape[1] - 1)
    leading = real[real.any(1), :prefix]
    require(
        (leading == leading[0]).all(),
        f"{option('drop_tokens')} counts from the start, but some rows begin with padding. Pad the "
        "end.",
    )
    return real[:, prefix:]
