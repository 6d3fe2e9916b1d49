"""Rows that may not fit in memory, and are read when they are indexed."""

import dataclasses
import functools
import math
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from jepa_readability.runtime.files import naming

IN_MEMORY_BYTES = 2**28


class RowStore:
    """Rows to read in any order: in memory if they are few, and else from a temporary file.

    That file is read and not mapped, since mapped pages would count as this process's memory.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, blocks: Iterable[np.ndarray]):
        self.shape, self.dtype = shape, dtype
        self.nbytes = math.prod(shape) * dtype.itemsize
        self._rows = np.concatenate(list(blocks)) if self.nbytes <= IN_MEMORY_BYTES else None
        if self._rows is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            for block in blocks:
                with naming(Path(tempfile.gettempdir())):
                    self._file.write(block.data)
                    self._file.flush()

    @functools.cached_property
    def whole(self) -> np.ndarray:
        """All the rows, read once, for a device that holds them."""
        return self[:] if self._rows is None else self._rows

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, which: Any) -> np.ndarray:
        """A copy of the rows at a slice, a mask, or indices of any shape."""
        is_numbers = isinstance(which, np.ndarray) and which.dtype.kind in "iu"
        index = which if is_numbers else np.arange(len(self))[which]
        if self._rows is not None:
            return self._rows[index]
        rows = np.empty((index.size, *self.shape[1:]), self.dtype)
        size = self.nbytes // self.shape[0]
        for row, at in zip(rows, index.ravel().tolist(), strict=True):
            os.preadv(self._file.fileno(), [row.data], at * size)
        return rows.reshape(*index.shape, *self.shape[1:])


@dataclasses.dataclass(frozen=True)
class RowSubset:
    """Some rows of a store, which are read only when they are sliced."""

    store: Any  # Takes an array of rows as its index.
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Any) -> np.ndarray:
        return self.store[self.rows[which]]
