"""What a study needs from its data."""

import abc
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jepa_readability.formats.stored_images import RowStore
from jepa_readability.runtime.errors import InputError
from jepa_readability.runtime.plan import Plan

MAX_SEED = 2**31 - 1
_PURPOSE = 1000  # Apart from the trainer's purposes, so that no probe meets a training example.

# From a key to a batch. Where devices split the batch, it also gets their `share`: it then makes
# only that part, and returns `share.whole` of it.
BatchFunction = Callable[..., Any]


def evaluation_key(seed: int | jax.Array = 0) -> jax.Array:
    return jax.random.fold_in(jax.random.key(seed), _PURPOSE)


class Splits(NamedTuple):
    """Rows, as slices or as indices. A probe fits on `train` and is tuned on `validation`."""

    train: Any
    validation: Any
    test: Any

    @classmethod
    def in_order(cls, rows: int, held: int | None = None) -> "Splits":
        """The last rows validate and test: `held` of them each, or else a twelfth."""
        held = rows // 12 if held is None else held
        train = rows - 2 * held
        return cls(slice(0, train), slice(train, train + held), slice(train + held, rows))


class Labels(NamedTuple):
    """The objects in each image, as host arrays (images, slots, ...)."""

    mask: np.ndarray  # The slots that hold an object.
    position: np.ndarray  # In half-widths of the image, so within [−1, 1].
    targets: np.ndarray

    @property
    def splits(self) -> Splits:
        return Splits.in_order(len(self.mask))


class ProbeSet(NamedTuple):
    """The fixed examples on which every encoder of a study is evaluated."""

    inputs: Any
    factors: Mapping[str, np.ndarray]  # Per example: a float, or an integer from 0 for a class.
    splits: Splits
    objects: Labels | None = None


class Stream(NamedTuple):
    """Stored rows that stay on the host. A batch function takes its share of them as `fetched`."""

    rows: jax.tree_util.Partial  # From a batch's key to the numbers (examples, ...) of its rows.
    store: RowStore


class Source(abc.ABC):
    """Data to train on, with known factors to probe."""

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

    @abc.abstractmethod
    def probe_set(self, size: int, plan: Plan) -> ProbeSet:
        """The same examples at every call. Stored data may ignore `size`."""

    @property
    def probe_key(self) -> str:
        """Equal for sources that have the same probe set."""
        return repr(self.identity)

    def replicas(self, events: int, replicas: int, plan: Plan) -> Iterable[tuple[str, np.ndarray]]:
        """By factor, images (events · replicas, ...), of which an event's differ only in it."""
        raise InputError("Movement needs a simulator, which can redraw one factor.")
