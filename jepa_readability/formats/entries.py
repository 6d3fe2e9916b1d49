"""What every format's reader returns: a file's arrays by key, described but not yet read."""

from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from jepa_readability.runtime.errors import InputError

UNNAMED = ""  # The key of an array that has no name, as in a `.npy`.


class RaggedError(InputError):
    """An array's rows are lists of unequal length."""

    def __init__(self, fault: object) -> None:
        remedy = "Give every row the same width: convert lists of labels to multi-hot vectors."
        super().__init__(f"{fault} {remedy}")


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]
    columns: tuple[str, ...] = ()  # The keys of a table's columns, if it is made of them.
    is_id: bool = False  # It names or numbers a table's rows.

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f" or self.dtype == ml_dtypes.bfloat16

    @property
    def is_matrix(self) -> bool:
        """Whether it could be embeddings: rows, tokens or feature maps."""
        numbers = self.is_float or self.dtype.kind in "iub"
        return numbers and sum(size > 1 for size in self.shape) >= 2


Entries = dict[str, Entry]


def entry_of(array: np.ndarray) -> Entry:
    return Entry(array.shape, array.dtype, lambda: array)
