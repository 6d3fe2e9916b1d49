"""What a study needs from its data."""

import abc
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from jepa_readability.data.factors import Factors
from jepa_readability.data.folds import Fold, cross_validation, deal
from jepa_readability.data.pixels import Scale
from jepa_readability.data.rows import RowStore, RowSubset
from jepa_readability.data.splits import Division
from jepa_readability.data.statistics import Splits
from jepa_readability.runtime.errors import InputError
from jepa_readability.runtime.plan import Plan

MAX_SEED = 2**31 - 1
CONDITIONS = ("shared", "redrawn", "constant", "singleview")  # How two views relate to a factor.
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
    """Two images of each example, (examples, height, width, channels).

    Examples:
      >>> images = jnp.zeros((4, 8, 8, 1))
      >>> jr.objectives.Views(images, images[:, :, ::-1]).second.shape
      (4, 8, 8, 1)
    """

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
    """The fixed examples on which every encoder is evaluated, one split after another."""

    inputs: Any
    factors: Mapping[str, np.ndarray]  # Per example: a float, or an integer from 0 for a class.
    splits: Splits
    objects: Labels | None = None
    groups: np.ndarray | None = None  # Codes, equal for examples that are not independent.
    rows: np.ndarray | None = None  # Each one's place in the user's data, if it comes from there.
    classes: Mapping[str, np.ndarray] = {}  # By factor, the classes' names by code.
    copies: np.ndarray | None = None  # Codes, equal for examples that are copies of each other.
    folds: Sequence[Fold] = ()  # The fits of a probe of whole images, if they aren't the `splits`.
    parts: np.ndarray | None = None  # Under cross-validation, the fold that tests each example.
    seed: int = 0  # Of the folds, and of the draws of a few shots.

    @classmethod
    def of_rows(
        cls, store: Any, factors: Factors, division: Division, classes: Mapping, seed: int = 0
    ) -> "ProbeSet":
        """Some of the user's rows. A probe may learn from validation rows that we drew."""
        rows = np.concatenate(division.splits)
        ends = np.cumsum([0, *map(len, division.splits)]).tolist()
        examples = cls(
            inputs=RowSubset(store, rows),
            factors={name: values[rows] for name, values in factors.items()},
            splits=Splits(*map(slice, ends, ends[1:])),
            groups=division.groups[rows],
            rows=rows,
            classes=classes,
            copies=division.copies[rows],
            seed=seed,
        )
        if division.own_validation:
            return examples
        # In the user's order, so that the same rows from a saved file give the same sums.
        train, test = (at[np.argsort(rows[at])] for at in np.split(np.arange(len(rows)), ends[2:3]))
        parts = np.zeros(len(rows), int)
        known = {name: values[train] for name, values in examples.factors.items()}
        parts[train] = deal(division.groups[rows[train]], known, rows[train], seed)
        return examples._replace(folds=[Fold.of_parts(train, test, parts, division.groups[rows])])

    @property
    def size(self) -> int:
        return self.splits.test.stop

    @property
    def fits(self) -> Sequence[Fold]:
        return self.folds or [Fold.of_splits(self.splits, self.size)]

    @property
    def user_rows(self) -> np.ndarray:
        return np.arange(self.size) if self.rows is None else self.rows

    def crossed(self, parts: np.ndarray | None = None) -> "ProbeSet":
        """With folds that test every example, for encoders that were trained on none of them."""
        rows = self.user_rows
        groups = rows if self.groups is None else self.groups
        if parts is None:
            parts = deal(groups, self.factors, rows, self.seed)
        folds = cross_validation(parts, groups, rows if self.copies is None else self.copies, rows)
        return self._replace(folds=folds, parts=parts)


class Stream(NamedTuple):
    """Stored rows that stay on the host. A batch function takes its share of them as `fetched`."""

    rows: jax.tree_util.Partial  # From a batch's key to the numbers (examples, ...) of its rows.
    store: RowStore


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
        if (size, plan) not in self._latest:
            self._latest.clear()
            self._latest[size, plan] = self.make_probe_set(size, plan)
        return self._latest[size, plan]

    @functools.cached_property
    def _latest(self) -> dict[tuple[int, Plan], ProbeSet]:
        return {}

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


class ImageSource(Source):
    """A source of images, with what an encoder or a plant must know about them.

    Attributes:
      scale: standardises an image for the encoders that we train.
      single: whether the second view is the first.
      croppable: whether a model may crop them. It mustn't if a factor has a known place.
    """

    scale: Scale
    single: bool
    croppable: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def image_shape(self) -> tuple[int, ...]: ...

    @property
    @abc.abstractmethod
    def pixel_scale(self) -> Scale:
        """As measured on the images. It is the unit of a plant's amplitude."""

    @abc.abstractmethod
    def pixel_range(self, plan: Plan) -> tuple[float, float]: ...

    @property
    def clean(self) -> "ImageSource":
        """The same images with nothing planted in them."""
        return self
