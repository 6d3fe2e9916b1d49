"""What a study needs from its data."""

import abc
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from jepa_readability.data.statistics import Splits
from jepa_readability.runtime.errors import InputError
from jepa_readability.runtime.files import naming
from jepa_readability.runtime.plan import Plan

MAX_SEED = 2**31 - 1
CONDITIONS = ("shared", "redrawn", "constant", "singleview")  # How two views relate to a factor.
_IN_MEMORY_BYTES = 2**28
_PURPOSE = 1000  # Apart from the trainer's purposes, so that no probe meets a training example.

# From a key to a batch. Where devices split the batch, it also gets their `share`: it then makes
# only that part, and returns `share.whole` of it.
BatchFunction = Callable[..., Any]


def as_argument(function: BatchFunction) -> jax.tree_util.Partial:
    """In a form that a compiled function can take, so that stored data stays out of its program."""
    partial = jax.tree_util.Partial
    return function if isinstance(function, partial) else partial(function)


def evaluation_key(seed: int | jax.Array = 0) -> jax.Array:
    return jax.random.fold_in(jax.random.key(seed), _PURPOSE)


class Views(NamedTuple):
    """Two images of each example, (examples, height, width, channels)."""

    first: jax.Array
    second: jax.Array


class Labelled(NamedTuple):
    """Views, and the truth about the first, for the supervised reference."""

    first: jax.Array
    second: jax.Array
    values: Any


class Labels(NamedTuple):
    """The objects in each image, as host arrays (images, slots, ...)."""

    mask: np.ndarray  # The slots that hold an object.
    position: np.ndarray  # In half-widths of the image, so within [−1, 1].
    targets: np.ndarray

    @property
    def splits(self) -> Splits:
        return Splits.in_order(len(self.mask), len(self.mask) // 12)


class ProbeSet(NamedTuple):
    """The fixed examples on which every encoder of a study is evaluated."""

    inputs: Any
    factors: Mapping[str, np.ndarray]  # Per example: a float, or an integer from 0 for a class.
    splits: Splits
    objects: Labels | None = None
    groups: np.ndarray | None = None  # Codes, equal for examples that are not independent.


class RowStore:
    """Rows to read in any order: in memory if they are few, and else from a temporary file.

    That file is read and not mapped, since mapped pages would count as this process's memory.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, blocks: Iterable[np.ndarray]):
        self.shape, self.dtype = shape, dtype
        self.nbytes = math.prod(shape) * dtype.itemsize
        self._rows = np.concatenate(list(blocks)) if self.nbytes <= _IN_MEMORY_BYTES else None
        if self._rows is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            for block in blocks:
                with naming(Path(tempfile.gettempdir())):
                    self._file.write(block.data)
                    self._file.flush()

    def __getitem__(self, index: Any) -> np.ndarray:
        """The rows at an array of indices, of any shape."""
        index = np.asarray(index)
        if self._rows is not None:
            return self._rows[index]
        rows = np.empty((index.size, *self.shape[1:]), self.dtype)
        size = self.nbytes // self.shape[0]
        for row, at in zip(rows, index.ravel().tolist(), strict=True):
            os.preadv(self._file.fileno(), [row.data], at * size)
        return rows.reshape(*index.shape, *self.shape[1:])


class Stream(NamedTuple):
    """Stored rows that stay on the host. A batch function takes its share of them as `fetched`."""

    rows: jax.tree_util.Partial  # From a batch's key to the numbers (examples, ...) of its rows.
    store: RowStore


LATEST_PROBE_SET: dict[tuple, tuple["Source", ProbeSet]] = {}


class Source(abc.ABC):
    """Data to train on, with known factors to probe."""

    sparse: ClassVar[bool] = True  # Whether an image may be mostly a background that never changes.

    @property
    @abc.abstractmethod
    def identity(self) -> Mapping[str, Any]:
        """What a folder must remember, so that it never mixes this data with other data."""

    @abc.abstractmethod
    def batches(self, size: int, plan: Plan) -> BatchFunction:
        """A pure function from a key to `size` examples, which runs inside the training step."""

    def stream(self, size: int, plan: Plan) -> Stream | None:
        """What the trainer must read ahead for `batches`, if anything."""
        return None

    def probe_set(self, size: int, plan: Plan) -> ProbeSet:
        """The same examples at every call. They are kept until others are asked for."""
        key = self.probe_key, size, plan
        if key not in LATEST_PROBE_SET:
            LATEST_PROBE_SET.clear()
            LATEST_PROBE_SET[key] = self, self.make_probe_set(size, plan)
        return LATEST_PROBE_SET[key][1]

    def make_probe_set(self, size: int, plan: Plan) -> ProbeSet:
        """At most `size` examples, for a source that has factors."""
        raise NotImplementedError

    @property
    def probe_key(self) -> str:
        """Equal for sources that have the same probe set."""
        return repr(self.identity)

    def replicas(self, events: int, replicas: int, plan: Plan) -> Iterable[tuple[str, np.ndarray]]:
        """By factor, images (events · replicas, ...), of which an event's differ only in it.

        A source's only factor needs no name.
        """
        raise InputError("Movement needs a simulator, which can redraw one factor.")
