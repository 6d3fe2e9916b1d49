"""A user's file of images and factors, checked and made a source."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.tree_util import Partial
from tqdm.auto import tqdm

from jepa_readability.data.factors import FactorChoice, Factors, names_column, select
from jepa_readability.data.pixels import Augmentation, Scale, image_shape
from jepa_readability.data.source import BatchFunction, ProbeSet, RowStore, Source, Stream, Views
from jepa_readability.data.statistics import Splits
from jepa_readability.formats.arrays import Entries, numpy_entries
from jepa_readability.formats.hdf5 import hdf5_datasets
from jepa_readability.formats.reading import HDF5_SUFFIXES
from jepa_readability.runtime.devices import WHOLE, Share
from jepa_readability.runtime.errors import InputError, list_names, require, require_range, warn
from jepa_readability.runtime.plan import Plan

FEWEST_IMAGES = 30
_MOST_BYTES = 2**39
_MOST_FACTOR_VALUES = 2**27
_SCALE_PIXELS = 2**24


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    images: RowStore  # (rows, height, width, channels)
    factors: Factors
    span: tuple[float, float]  # The least and the greatest pixel.
    digest: str  # Of the images and the factors, whichever file holds them.

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.images.shape[1:]

    @functools.cached_property
    def splits(self) -> Splits:
        """Only `train` is trained on."""
        return Splits.shuffled(self.images.shape[0])

    @functools.cached_property
    def scale(self) -> Scale:
        count = 1 + _SCALE_PIXELS // math.prod(self.image_shape)
        return Scale.of(self.images[self.splits.train[:count]])


def read_dataset(path: Path, images: str = "", choice: FactorChoice = FactorChoice()) -> Dataset:  # noqa: B008
    """The images under the key `images`, or else the one array with three or more axes."""
    require(path.is_file(), f"There is no file {path}.")
    return _read(path, path.stat().st_mtime_ns, path.stat().st_size, images, choice)


@functools.lru_cache(maxsize=2)
def _read(path: Path, _time: int, _size: int, key: str, choice: FactorChoice) -> Dataset:
    arrays = _arrays(path)
    key = _images_key(path, arrays, key)
    stored, what = arrays.pop(key), f"`{key}` in {path}"
    count, *sides = stored.shape
    require(count >= FEWEST_IMAGES, f"{what} has {count} images; a study needs {FEWEST_IMAGES}.")
    require(stored.dtype.kind in "biuf", f"{what} must be numbers, not {stored.dtype}.")
    if channels_first := len(sides) == 3 and sides[0] in (1, 3, 4) and min(sides[1:]) > 4:
        warn(f"{what} is {stored.shape}, which is read as (images, channels, height, width).")
    shape = image_shape((*sides[1:], sides[0]) if channels_first else tuple(sides), what)
    narrow = "u1" if stored.dtype == bool else stored.dtype.name
    dtype = np.dtype(narrow if stored.dtype.itemsize < 4 else "f4")
    fits = count * math.prod(shape) * dtype.itemsize <= _MOST_BYTES
    require(fits, f"{what} is over the limit of {_MOST_BYTES >> 30} GiB. Save a sample.")
    factors = choice.read(_labels(path, arrays, count, choice), path)

    digest = hashlib.sha256(f"{shape} {dtype}".encode())
    ends: list[float] = []

    def blocks() -> Iterator[np.ndarray]:
        done = 0
        with tqdm(desc=f"reading {path.name}", total=count, leave=False, delay=2) as bar:
            for block in stored.blocks() if stored.blocks else [stored.read()]:
                block = np.moveaxis(block, 1, -1) if channels_first else block
                with np.errstate(over="ignore"):
                    block = np.ascontiguousarray(block, dtype).reshape(-1, *shape)
                ends.extend((float(block.min()), float(block.max())))
                if not np.isfinite(ends[-2:]).all():
                    row = done + np.isfinite(block).all((1, 2, 3)).argmin()
                    raise InputError(f"Image {row} of {what} holds NaN or infinity. Fix it.")
                digest.update(block.data)
                bar.update(len(block))
                done += len(block)
                yield block

    store = RowStore((count, *shape), dtype, blocks())
    require(min(ends) < max(ends), f"Every pixel of {what} is {ends[0]:g}. Check the file.")
    for name in sorted(factors):
        digest.update(name.encode() + factors[name].tobytes())
    return Dataset(store, factors, (min(ends), max(ends)), digest.hexdigest()[:16])


def _arrays(path: Path) -> Entries:
    """Less scalars, empty arrays and objects, which are never unpickled."""
    require(
        path.suffix.lower() in (".npz", *HDF5_SUFFIXES),
        f"Can't take images from {path}. Name an .npz, an .h5, or a simulator as FILE.py:Class.",
    )
    entries = (numpy_entries if path.suffix.lower() == ".npz" else hdf5_datasets)(path)
    if objects := [name for name, x in entries.items() if x.dtype.hasobject]:
        warn(f"Skipped in {path}, as pickled or ragged objects: {', '.join(objects)}.")
    return {k: x for k, x in entries.items() if math.prod(x.shape) > 1 and k not in objects}


def _images_key(path: Path, arrays: Entries, key: str) -> str:
    held = list_names([f"{name} {array.shape}" for name, array in arrays.items()])
    candidates = [name for name, array in arrays.items() if len(array.shape) >= 3]
    named = f" named {key}" if key else ""
    require(
        candidates and (not key or key in candidates),
        f"{path} has no images{named}, which would be an array of (images, height, width) or "
        f"(images, height, width, channels). It holds {held}.",
    )
    require(
        key or len(candidates) == 1,
        f"{path} has several arrays that could be the images: {list_names(candidates)}. Choose "
        "with --config.data.images=KEY.",
    )
    return key or candidates[0]


def _labels(path: Path, arrays: Entries, count: int, choice: FactorChoice) -> dict:
    """The arrays that hold factors. One that is far too short is a table of names, or the like."""
    held = list_names(list(arrays))
    for name in choice.factors:
        known = any(names_column(key, name) for key in arrays)
        require(known, f"data.factors names {name!r}, but {path} has only {held}.")
    wanted = {
        key: array
        for key, array in arrays.items()
        if not choice.factors or any(names_column(key, name) for name in choice.factors)
    }
    labels = {k: x for k, x in wanted.items() if x.shape[0] == count and len(x.shape) < 3}
    unused = [key for key in wanted if key not in labels]
    for key in unused:
        shape = wanted[key].shape
        aside = len(shape) >= 3 or shape[0] <= count / (2 if wanted[key].dtype.kind in "SU" else 10)
        require(
            aside and labels and not choice.factors,
            f"`{key}` in {path} has the shape {shape}, but a factor needs one row for each of the "
            f"{count:,} images. Fix its length, or choose others with --config.data.factors.",
        )
    require(labels, f"{path} has no factors. Add an array with one row for each image.")
    require(
        sum(math.prod(x.shape) for x in labels.values()) <= _MOST_FACTOR_VALUES,
        f"{path} has too many factors. Choose among {list_names(list(labels))} with "
        "--config.data.factors.",
    )
    if unused:
        warn(f"Not used from {path}, for their shapes: {list_names(unused)}.")
    return {key: array.read() for key, array in labels.items()}


@dataclasses.dataclass(frozen=True)
class RowSubset:
    """Some rows of a store, which are read only when they are sliced."""

    store: Any  # Takes an array of rows as its index.
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Any) -> np.ndarray:
        return self.store[self.rows[which]]


@dataclasses.dataclass(frozen=True)
class StoredImages(Source):
    """Views are two augmentations of one image, or of two that agree on the factors in `match`.

    Attributes:
      aligned: both views get one crop and flip, as an objective that predicts by position needs.
      single: the second view is the first.
    """

    data: Dataset
    scale: Scale
    augmentation: Augmentation
    match: tuple[str, ...] = ()
    aligned: bool = False
    single: bool = False

    @property
    def identity(self) -> Mapping[str, Any]:
        return {"data.digest": self.data.digest, "data.shape": self.data.image_shape}

    def batches(self, size: int, plan: Plan) -> BatchFunction:
        images = None if self.stream(size, plan) else _whole(self.data.images)
        return Partial(functools.partial(self._views, size), images, self._sampler(size))

    def stream(self, size: int, plan: Plan) -> Stream | None:
        store = self.data.images
        fits = store.nbytes <= plan.resident_mb * 2**20
        return None if fits else Stream(self._sampler(size), store)

    def _sampler(self, size: int) -> Partial:
        rows, *groups = training_rows(self.data, self.match)
        require_range("A batch, on these training images,", size, 2, len(rows))
        return Partial(functools.partial(self._rows, size), rows, *groups)

    def _rows(self, size: int, rows: Any, first: Any, count: Any, key: jax.Array) -> jax.Array:
        """(size, 1) rows of the store, or (size, 2) with `match`."""
        turn, pick, partner, _, _ = jax.random.split(key, 5)
        # One row from each arc of a ring that is turned at random: distinct, with no sort.
        bounds = np.arange(size + 1) * len(rows) // size
        at = jax.random.randint(pick, (size,), bounds[:-1], bounds[1:])
        at = (at + jax.random.randint(turn, (), 0, len(rows)))[None] % len(rows)
        if self.match:
            start, members = jnp.asarray(first)[at], jnp.asarray(count)[at]
            other = (at - start + jax.random.randint(partner, at.shape, 1, members)) % members
            at = jnp.concatenate([at, start + other])
        return jnp.asarray(rows)[at.T]

    def _views(
        self,
        size: int,
        images: Any,
        rows: Partial,
        key: jax.Array,
        share: Share = WHOLE,
        fetched: jax.Array | None = None,
    ) -> Views:
        pair = self.scale(self._fetch(images, share.own(rows(key))) if fetched is None else fetched)
        keys = jax.random.split(key, 5)[3:]
        places, tones = (share.own(list(jax.random.split(k, (2, size)))) for k in keys)
        augment = jax.vmap(self.augmentation)
        view = augment(places[0], tones[0], pair[:, 0])
        other = view if self.single else augment(places[1 - self.aligned], tones[1], pair[:, -1])
        return share.whole(Views(view, other))

    def _fetch(self, images: Any, index: jax.Array) -> jax.Array:
        if images is not None:
            return jnp.asarray(images)[index]
        # For a batch outside training, such as the audit's, which nothing has read ahead.
        store = self.data.images
        result = jax.ShapeDtypeStruct((*index.shape, *store.shape[1:]), store.dtype)
        return jax.pure_callback(store.__getitem__, result, index, vmap_method="expand_dims")

    def make_probe_set(self, size: int, plan: Plan) -> ProbeSet:
        train, validation, test = self.data.splits
        held = min(len(test), size // 6)
        splits = Splits(train[: size - 2 * held], validation[:held], test[:held])
        return subset(self.data.images, self.data.factors, splits)


@functools.lru_cache(maxsize=1)
def _whole(store: RowStore) -> np.ndarray:
    return store[np.arange(store.shape[0])]


def subset(store: Any, factors: Factors, splits: Splits) -> ProbeSet:
    """The rows in `splits`, one split after another."""
    rows = np.concatenate(splits)
    own = {name: values[rows] for name, values in factors.items()}
    return ProbeSet(RowSubset(store, rows), own, Splits.in_order(len(rows), len(splits.test)))


@functools.lru_cache(maxsize=4)
def training_rows(data: Dataset, match: tuple[str, ...]) -> tuple[Any, Any, Any]:
    """With `match`, the rows that have a partner, by group, with their group's start and size."""
    rows = data.splits.train
    if not match:
        return rows, None, None
    columns = select("data.match, which takes factors of data.factors,", match, data.factors)
    table = pd.DataFrame({name: data.factors[name][rows] for name in columns})
    group = table.groupby(columns).ngroup().to_numpy()
    paired = np.flatnonzero(np.bincount(group)[group] > 1)
    require(
        2 * len(paired) >= len(rows),
        f"Only {len(paired):,} of {len(rows):,} training images have a partner with the same "
        f"{', '.join(match)}. Give data.match fewer factors, or ones with fewer values.",
    )
    paired = paired[np.argsort(group[paired], kind="stable")]
    _, first, count = np.unique(group[paired], return_index=True, return_counts=True)
    return rows[paired], *(x.repeat(count).astype(np.int32) for x in (first, count))  # type: ignore[return-value]
