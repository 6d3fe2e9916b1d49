"""A user's images with their factors, groups and split, checked once."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from tqdm.auto import tqdm

from jepa_readability.data.columns import require_one_order
from jepa_readability.data.factors import is_known
from jepa_readability.data.in_memory import images_and_labels
from jepa_readability.data.pixels import (
    SIDES,
    Scale,
    filled,
    has_channels_first,
    image_shape,
    refuse_nodata,
    suggest_logarithm,
)
from jepa_readability.data.roles import Annotations, factor_choice
from jepa_readability.data.rows import RowStore
from jepa_readability.data.sketches import Sketcher
from jepa_readability.data.splits import row_hashes
from jepa_readability.formats.arrays import Entry
from jepa_readability.runtime.errors import (
    InputError,
    collecting_warnings,
    list_names,
    require,
    require_range,
    require_whole,
)
from jepa_readability.runtime.options import option

FEWEST_IMAGES = 30
_MOST_BYTES = 2**39
_SCALE_PIXELS = 2**24
_SKETCH_WIDTH = 128


@dataclasses.dataclass(frozen=True)
class Reading:
    """The `data.*` keys that say how a file's images are read.

    Attributes:
      images: the key of the images; by default the one array with three or more axes.
      table: `FILE[:KEY,KEY]` with the images' factors, and a column that names their files.
      folders: what each level of folders is, from the top, such as `split,label` or `site,_,label`;
        and `FOLDER=train`, `val`, `test` or `none` for a split whose name doesn't tell.
      channel_axis: 1 or -1, if the shape doesn't show it.
      nodata: the value of a pixel that has no data, or `none`.
      size: the most pixels on the shorter side of an image that is decoded from a file.
      reshape: the shape of one image, if each is stored as a flat row.
      log: if positive, a pixel x becomes ln(1 + x / log).
    """

    images: str = ""
    table: str = ""
    folders: tuple[str, ...] = ()
    channel_axis: int = 0
    nodata: str = ""
    size: int = 256
    reshape: tuple[int, ...] = ()
    log: float = 0.0

    def __post_init__(self) -> None:
        require_whole(option("data.channel_axis"), self.channel_axis, -1, 3)
        require_whole(option("data.size"), self.size, *SIDES)
        require_range(option("data.log"), self.log, 0, 1e30)

    def pixels(self, images: np.ndarray) -> np.ndarray:
        images = filled(images, self.nodata)
        require(
            not self.log or images.min() >= 0,
            f"{option('data.log')} needs pixels that are not negative.",
        )
        return np.log1p(images / self.log) if self.log else images


class Dataset:
    """Images with their factors, divided into rows that train, validate and test.

    `print(data)` says how they were understood. `read` gives the same from files.

    Args:
      images: an array or a tensor of (images, height, width), perhaps with channels first or last.
        Or a PyTorch dataset or a list, whose items are images, (image, label) pairs or dicts.
      factors: what to read from the images: a dict of arrays, a `DataFrame`, or one array. By
        default, the labels of a PyTorch dataset.
      groups: a value for each row, such as its patient. Rows that share one stay in one split.
        It may also name a column of `factors`, or be `"none"`.
      split: `train`, `val` or `test` for each row, or the name of such a column. By default a
        study holds out a sixth of the groups to validate and a sixth to test, up to 2,000 each,
        and `evaluate` tests every row, in six folds.
      classes: the names of factors to classify, where their values don't show it.
      numbers: those to regress.
      missing: the values of a factor that stand for none, in place of NaN, `NA`, −1 and the like.
      channel_axis: 1 or -1, if the shape doesn't show it.
      nodata: the value of a pixel that has no data, or `"none"`.
      log: if positive, a pixel x becomes ln(1 + x / log).

    Attributes:
      images: (rows, height, width, channels), in your order. Index it as an array of rows.
      factors: by name, floats for a number and codes from 0 for a class. NaN and −1 are missing.
      classes: for each factor of classes, their names by code.
      splits: the row numbers of `train`, `validation` and `test`.
      groups: each row's code.

    Examples:
      >>> from sklearn.datasets import load_digits
      >>> digits = load_digits()
      >>> print(jr.Dataset(digits.images, {"digit": digits.target}))
      1,797 images of 8 × 8 with 1 channel, float32 from 0 to 16
      Factors: digit (10 classes: 0, 1, 2, 3, 4, 5, 6, 7, 8, 9)
      Groups: none
      Split: 1,199 train, 299 validate and 299 test, drawn at random
      Left out: nothing
    """

    def __init__(
        self,
        images: Any,
        factors: Any = None,
        *,
        groups: Any = None,
        split: Any = None,
        classes: Sequence[str] | None = None,
        numbers: Sequence[str] | None = None,
        missing: Any = None,
        channel_axis: int | None = None,
        nodata: float | str | None = None,
        log: float = 0.0,
    ) -> None:
        choice = factor_choice(classes=classes, numbers=numbers, missing=missing)
        mark = "" if nodata is None else str(nodata)
        reading = Reading(
            channel_axis=0 if channel_axis is None else channel_axis, nodata=mark, log=log
        )
        with collecting_warnings() as self._warnings:
            entry, labels = images_and_labels(images)
            require_images(entry, "`images`")
            factors = labels if factors is None else factors
            require_one_order([factors, groups, split])
            annotations = Annotations.of_arrays(factors, entry.shape[0], groups, split, choice)
            self._load(entry, "`images`", annotations, reading)

    @classmethod
    def of_entry(
        cls, entry: Entry, name: str, annotations: Annotations, reading: Reading, said: list[str]
    ) -> Self:
        """From a file's array of images. `said` collects the warnings about that file."""
        data = cls.__new__(cls)
        data._warnings = said
        data._load(entry, name, annotations, reading)
        return data

    def _load(self, entry: Entry, name: str, annotations: Annotations, reading: Reading) -> None:
        strict = annotations.choice.strict
        pixels = _Pixels(entry, name, reading, strict)
        self.images = RowStore(pixels.shape, pixels.dtype, pixels.blocks())
        self.span = min(pixels.extremes), max(pixels.extremes)
        varies = self.span[0] < self.span[1]
        require(varies, f"Every pixel of {name} is {self.span[0]:g}. Check the images.")

        self.hashes = np.concatenate(pixels.hashes)
        annotations, copies = annotations.inspect([pixels.sketcher.sketch()], self.hashes)
        self._annotations = annotations
        self.factors = annotations.factors
        self.classes = annotations.classes
        self.division = annotations.divide(copies)
        self.splits, self.groups = self.division.splits, self.division.groups

        # Of the images and the factors, whichever file or array holds them.
        pixels.digest.update(annotations.choice.digest(annotations.columns))
        self.digest = pixels.digest.hexdigest()[:16]

        if pixels.dtype != np.uint8 and strict and not reading.nodata:
            sample = self._sample()
            refuse_nodata(sample, self.span, name)
            suggest_logarithm(sample, self.span, name)

    def __len__(self) -> int:
        return len(self.images)

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.images.shape[1:]

    @functools.cached_property
    def labels_digest(self) -> str:
        """Of the splits, and of the factors as they were read."""
        arrays = [*self.splits, *(self.factors[name] for name in sorted(self.factors))]
        return hashlib.sha256(b" ".join(x.tobytes() for x in arrays)).hexdigest()[:16]

    @functools.cached_property
    def scale(self) -> Scale:
        return Scale.of(self._sample())

    @functools.cached_property
    def usual_span(self) -> tuple[float, float]:
        """`span`, less a few pixels that lie far outside the rest."""
        if self.images.dtype == np.uint8:
            return self.span
        sample = self._sample()
        lit = sample[sample != sample.min()]
        if not lit.size:
            return self.span
        low, high = float(np.quantile(sample, 0.002)), float(np.quantile(lit, 0.998))
        reach = 3 * (high - low) or np.inf
        least, most = self.span
        return low if least < low - reach else least, high if most > high + reach else most

    def _sample(self) -> np.ndarray:
        return self.images[self.splits.train[: 1 + _SCALE_PIXELS // math.prod(self.image_shape)]]

    def __repr__(self) -> str:
        height, width, channels = self.image_shape
        sizes = "{:,} train, {:,} validate and {:,} test".format(*map(len, self.splits))
        lines = [
            f"{len(self):,} images of {height} × {width} with {channels} "
            f"{'channel' if channels == 1 else 'channels'}, {self.images.dtype} from "
            f"{self.span[0]:.4g} to {self.span[1]:.4g}",
            f"Factors: {'; '.join(map(self._describe_factor, self.factors)) or 'none'}",
            f"Groups: {self._describe_groups()}",
            f"Split: {sizes}, {'as given' if self.division.own_test else 'drawn at random'}",
            f"Left out: {'; '.join(self._left_out()) or 'nothing'}",
            *(f"Warning: {warning}" for warning in self._warnings),
        ]
        return "\n".join(lines)

    def _describe_factor(self, name: str) -> str:
        if name in self.classes:
            names = [str(x) for x in self.classes[name].tolist()]
            return f"{name} ({len(names):,} classes: {list_names(names)})"
        values = self.factors[name]
        return f"{name} (a number from {np.nanmin(values):.4g} to {np.nanmax(values):.4g})"

    def _describe_groups(self) -> str:
        count = self.groups.max() + 1
        if columns := list(self._annotations.grouping.columns):
            return f"{count:,}, by {list_names(columns)}"
        return f"{count:,}, since copies of an image stay together" if count < len(self) else "none"

    def _left_out(self) -> Iterator[str]:
        if unprobed := self._annotations.unprobed:
            yield f"as no factor, {list_names(unprobed)}"
        for name, values in self.factors.items():
            if unknown := np.sum(~is_known(values)):
                yield f"for {name}, {unknown:,} rows that have no value"
        if blank := len(self) - sum(map(len, self.splits)) - self.division.dropped:
            yield f"as in no split, {blank:,} of the rows"
        if self.division.dropped:
            yield f"as copies of held-out images, {self.division.dropped:,} of the rows"


def require_images(entry: Entry, name: str) -> None:
    count = entry.shape[0]
    require(count >= FEWEST_IMAGES, f"{name} has {count} images; a study needs {FEWEST_IMAGES}.")
    require(entry.dtype.kind in "biuf", f"{name} must be numbers, not {entry.dtype}.")


def _in_fewest_bytes(image: np.ndarray) -> np.ndarray:
    """So that a picture has one hash, whichever type holds its values."""
    if image.dtype == np.uint8 or not 0 <= image.min() <= image.max() <= 255:
        return image
    small = image.astype(np.uint8)
    return small if np.array_equal(small, image) else image


class _Pixels:
    """One pass over an array of images, which puts their channels last and notes what it sees."""

    def __init__(self, entry: Entry, name: str, reading: Reading, strict: bool) -> None:
        self._entry, self._name, self._reading = entry, name, reading
        count, *sides = entry.shape
        self._channels_first = has_channels_first(tuple(sides), reading.channel_axis, strict, name)
        if self._channels_first:
            sides = [*sides[1:], sides[0]]
        self.shape = (count, *image_shape(tuple(sides), name))

        if entry.dtype.itemsize >= 4 or reading.log:
            self.dtype = np.dtype("f4")
        else:
            self.dtype = np.dtype("u1" if entry.dtype == bool else entry.dtype.name)
        fits = math.prod(self.shape) * self.dtype.itemsize <= _MOST_BYTES
        require(fits, f"{name} is over the limit of {_MOST_BYTES >> 30} GiB. Give a sample.")

        self.digest = hashlib.sha256(f"{self.shape[1:]} {self.dtype}".encode())
        self.extremes: list[float] = []  # Each block's least and greatest pixel.
        self.hashes: list[np.ndarray] = []
        self.sketcher = Sketcher(_SKETCH_WIDTH)

    def blocks(self) -> Iterator[np.ndarray]:
        entry = self._entry
        with tqdm(desc="reading images", total=self.shape[0], leave=False, delay=2) as bar:
            for stored in entry.blocks() if entry.blocks else [entry.read()]:
                block = self._converted(stored)
                self.extremes += [float(block.min()), float(block.max())]
                if not np.isfinite(self.extremes[-2:]).all():
                    self._refuse_not_finite(block)
                self.digest.update(block.data)
                self.hashes.append(row_hashes(map(_in_fewest_bytes, block)))
                self.sketcher.add_images(block)
                bar.update(len(block))
                yield block

    def _converted(self, block: np.ndarray) -> np.ndarray:
        block = block.reshape(-1, *self._entry.shape[1:])
        if self._channels_first:
            block = np.moveaxis(block, 1, -1)
        block = block.reshape(-1, *self.shape[1:])
        with np.errstate(over="ignore"):
            return np.ascontiguousarray(self._reading.pixels(block), self.dtype)

    def _refuse_not_finite(self, block: np.ndarray) -> None:
        row = sum(map(len, self.hashes)) + np.isfinite(block).all((1, 2, 3)).argmin()
        raise InputError(
            f"Image {row} of {self._name} holds NaN or infinity. Fix it, or give "
            f"{option('data.nodata', 'nan')}."
        )
