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

from jepa_readability.data.augmentation import Augmentation
from jepa_readability.data.factors import FactorChoice, Factors, is_known, names_column, select
from jepa_readability.data.pixels import (
    SIDES,
    Scale,
    filled,
    has_channels_first,
    image_shape,
    refuse_nodata,
)
from jepa_readability.data.source import (
    LATEST_PROBE_SET,
    BatchFunction,
    ProbeSet,
    RowStore,
    Source,
    Stream,
    Views,
)
from jepa_readability.data.splits import Annotations, row_hashes
from jepa_readability.data.statistics import Splits
from jepa_readability.formats.arrays import Entries, numpy_entries
from jepa_readability.formats.hdf5 import hdf5_datasets
from jepa_readability.formats.images import holds_image_files, image_entries
from jepa_readability.formats.reading import HDF5_SUFFIXES, ArrayFile
from jepa_readability.runtime.devices import WHOLE, Share
from jepa_readability.runtime.errors import InputError, list_names, require, require_range, warn
from jepa_readability.runtime.plan import Plan

FEWEST_IMAGES = 30
_MOST_BYTES = 2**39
_MOST_FACTOR_VALUES = 2**27
_SCALE_PIXELS = 2**24


@dataclasses.dataclass(frozen=True)
class Reading:
    """The `data.*` keys that say how a file's images are read.

    Attributes:
      images: the key of the images; by default the one array with three or more axes.
      channel_axis: 1 or -1, if the shape doesn't show it.
      nodata: the value of a pixel that has no data, or `none`.
      size: the most pixels on the shorter side of an image that is decoded from a file.
      reshape: the shape of one image, if each is stored as a flat row.
      log: if positive, a pixel x becomes ln(1 + x / log).
    """

    images: str = ""
    channel_axis: int = 0
    nodata: str = ""
    size: int = 256
    reshape: tuple[int, ...] = ()
    log: float = 0.0

    def __post_init__(self) -> None:
        require_range("data.size", self.size, *SIDES)
        require_range("data.log", self.log, 0, 1e30)

    def pixels(self, images: np.ndarray) -> np.ndarray:
        images = filled(images, self.nodata)
        require(not self.log or images.min() >= 0, "data.log needs pixels that are not negative.")
        return np.log1p(images / self.log) if self.log else images


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    images: RowStore  # (rows, height, width, channels)
    factors: Factors
    splits: Splits  # Only `train` is trained on.
    groups: np.ndarray
    own_test: bool  # Whether the user chose the test rows, which are then all scored.
    span: tuple[float, float]  # The least and the greatest pixel.
    digest: str  # Of the images and the factors, whichever file holds them.

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.images.shape[1:]

    @functools.cached_property
    def labels_digest(self) -> str:
        """Of the splits, and of the factors as they were read."""
        arrays = [*self.splits, *(self.factors[name] for name in sorted(self.factors))]
        return hashlib.sha256(b" ".join(x.tobytes() for x in arrays)).hexdigest()[:16]

    @property
    def sample(self) -> np.ndarray:
        return self.images[self.splits.train[: 1 + _SCALE_PIXELS // math.prod(self.image_shape)]]

    @functools.cached_property
    def scale(self) -> Scale:
        return Scale.of(self.sample)


def read_dataset(
    path: Path,
    reading: Reading = Reading(),
    choice: FactorChoice = FactorChoice(),  # noqa: B008
) -> Dataset:
    require(path.exists(), f"There is no file or folder {path}.")
    return _read(path, path.stat().st_mtime_ns, path.stat().st_size, reading, choice)


def forget_datasets() -> None:
    """Called when a command ends, since nothing cheap shows that a folder has changed."""
    _read.cache_clear()
    LATEST_PROBE_SET.clear()


@functools.lru_cache(maxsize=2)
def _read(path: Path, _time: int, _size: int, reading: Reading, choice: FactorChoice) -> Dataset:
    decoded = holds_image_files(path)
    arrays = image_entries(path, reading.size, reading.images) if decoded else _arrays(path)
    for name, entry in arrays.items():
        if reading.reshape and entry.shape[1:] == (math.prod(reading.reshape),):
            arrays[name] = entry._replace(shape=(entry.shape[0], *reading.reshape))
    key = _images_key(path, arrays, reading.images)
    stored, what = arrays.pop(key), f"`{key}` in {path}"
    count, *sides = stored.shape
    require(count >= FEWEST_IMAGES, f"{what} has {count} images; a study needs {FEWEST_IMAGES}.")
    require(stored.dtype.kind in "biuf", f"{what} must be numbers, not {stored.dtype}.")
    first = not decoded and has_channels_first(
        tuple(sides), reading.channel_axis, choice.strict, what
    )
    shape = image_shape((*sides[1:], sides[0]) if first else tuple(sides), what)
    narrow = "u1" if stored.dtype == bool else stored.dtype.name
    dtype = np.dtype(narrow if stored.dtype.itemsize < 4 and not reading.log else "f4")
    fits = count * math.prod(shape) * dtype.itemsize <= _MOST_BYTES
    require(fits, f"{what} is over the limit of {_MOST_BYTES >> 30} GiB. Save a sample.")
    columns = choice.columns(_labels(path, arrays, count, choice), path)
    beside = ArrayFile(path, arrays).columns(functools.partial(Annotations.needs, choice), count)
    annotations = Annotations.read(choice, columns, beside, path)

    digest = hashlib.sha256(f"{shape} {dtype}".encode())
    ends: list[float] = []
    hashes: list[np.ndarray] = []

    def blocks() -> Iterator[np.ndarray]:
        with tqdm(desc=f"reading {path.name}", total=count, leave=False, delay=2) as bar:
            for block in stored.blocks() if stored.blocks else [stored.read()]:
                block = block.reshape(-1, *sides)
                block = (np.moveaxis(block, 1, -1) if first else block).reshape(-1, *shape)
                with np.errstate(over="ignore"):
                    block = np.ascontiguousarray(reading.pixels(block), dtype)
                ends.extend((float(block.min()), float(block.max())))
                if not np.isfinite(ends[-2:]).all():
                    row = sum(map(len, hashes)) + np.isfinite(block).all((1, 2, 3)).argmin()
                    raise InputError(
                        f"Image {row} of {what} holds NaN or infinity. Fix it, or give "
                        "--config.data.nodata=nan."
                    )
                digest.update(block.data)
                hashes.append(row_hashes(block))
                bar.update(len(block))
                yield block

    store = RowStore((count, *shape), dtype, blocks())
    require(min(ends) < max(ends), f"Every pixel of {what} is {ends[0]:g}. Check the file.")
    digest.update(choice.digest(columns))
    division, span = annotations.divide(np.concatenate(hashes)), (min(ends), max(ends))
    own_test = annotations.split is not None
    data = Dataset(store, annotations.factors, *division, own_test, span, digest.hexdigest()[:16])
    if dtype != np.uint8 and choice.strict and not reading.nodata:
        refuse_nodata(sample := data.sample, span, what)
        if span[0] >= 0 and (lit := sample[sample > 0]).size and lit.max() > 1000 * np.median(lit):
            warn(
                f"The pixels of {what} reach {span[1]:.3g}, but half of those above 0 are under "
                f"{np.median(lit):.2g}. Try their logarithm: "
                f"--config.data.log={np.median(lit):.2g}."
            )
    return data


def _arrays(path: Path) -> Entries:
    """Less scalars, empty arrays and objects, which are never unpickled."""
    require(
        path.suffix.lower() in (".npz", *HDF5_SUFFIXES),
        f"Can't take images from {path}. Name a folder, a .zip, a .parquet, an .npz, an .h5, or a "
        "simulator as FILE.py:Class.",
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
        f"(images, height, width, channels). It holds {held}. For flat rows, give their shape as "
        "--config.data.reshape.",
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
        data = self.data
        return {
            "data.digest": data.digest,
            "data.labels": data.labels_digest,
            "data.shape": data.image_shape,
        }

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
        augment = jax.vmap(functools.partial(self.augmentation, scale=self.scale))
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
        data, (train, validation, test) = self.data, self.data.splits
        validation, test = validation[: size // 6], test if data.own_test else test[: size // 6]
        train = train[: size - len(validation) - (0 if data.own_test else len(test))]
        return subset(data.images, data.factors, Splits(train, validation, test), data.groups)


@functools.lru_cache(maxsize=1)
def _whole(store: RowStore) -> np.ndarray:
    return store[np.arange(store.shape[0])]


def subset(store: Any, factors: Factors, splits: Splits, groups: np.ndarray) -> ProbeSet:
    """The rows in `splits`, one split after another."""
    rows, ends = np.concatenate(splits), np.cumsum([0, *map(len, splits)]).tolist()
    own = {name: values[rows] for name, values in factors.items()}
    return ProbeSet(
        RowSubset(store, rows), own, Splits(*map(slice, ends, ends[1:])), None, groups[rows]
    )


@functools.lru_cache(maxsize=4)
def training_rows(data: Dataset, match: tuple[str, ...]) -> tuple[Any, Any, Any]:
    """With `match`, the rows that have a partner, by group, with their group's start and size."""
    rows = data.splits.train
    if not match:
        return rows, None, None
    columns = select("data.match, which takes factors of data.factors,", match, data.factors)
    rows = rows[np.all([is_known(data.factors[name][rows]) for name in columns], 0)]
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
