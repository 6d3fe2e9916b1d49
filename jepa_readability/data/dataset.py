"""A user's file of images and factors, checked and made ready to read in any order."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

from jepa_readability.data.factors import FactorChoice, Factors, names_column
from jepa_readability.data.pixels import Scale, image_shape
from jepa_readability.data.source import Splits
from jepa_readability.formats.arrays import list_names
from jepa_readability.formats.stored_images import RowStore, Stored, open_arrays
from jepa_readability.runtime.errors import require, warn

FEWEST_IMAGES = 30
_MOST_BYTES = 2**39
_MOST_HELD_OUT = 2000  # For validation, and as many for the test.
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
        """Shuffled rows, since files are often sorted by factor. Only `train` is trained on."""
        order = np.random.default_rng(0).permutation(self.images.shape[0]).astype(np.int32)
        held = min(len(order) // 6, _MOST_HELD_OUT)
        return Splits(order[2 * held :], order[held : 2 * held], order[:held])

    @functools.cached_property
    def scale(self) -> Scale:
        return Scale.of(
            self.images[self.splits.train[: 1 + _SCALE_PIXELS // math.prod(self.image_shape)]]
        )


def read_dataset(path: Path, images: str = "", choice: FactorChoice = FactorChoice()) -> Dataset:  # noqa: B008
    """The images under the key `images`, or else the one array with three or more axes."""
    require(path.is_file(), f"There is no file {path}.")
    return _read(path, path.stat().st_mtime_ns, path.stat().st_size, images, choice)


@functools.lru_cache(maxsize=2)
def _read(path: Path, _time: int, _size: int, key: str, choice: FactorChoice) -> Dataset:
    with open_arrays(path) as arrays:
        key = _images_key(path, arrays, key)
        stored, what = arrays.pop(key), f"`{key}` in {path}"
        count = stored.shape[0]
        require(
            count >= FEWEST_IMAGES, f"{what} has {count} images; a study needs {FEWEST_IMAGES}."
        )
        require(stored.dtype.kind in "biuf", f"{what} must be numbers, not {stored.dtype}.")
        channels_first = (
            stored.shape[1] in (1, 3, 4) and min(stored.shape[2:]) > 4 and len(stored.shape) == 4
        )
        if channels_first:
            warn(f"{what} is {stored.shape}, which is read as (images, channels, height, width).")
        shape = image_shape(
            (*stored.shape[2:], stored.shape[1]) if channels_first else stored.shape[1:], what
        )
        dtype = np.dtype(
            "u1"
            if stored.dtype == bool
            else stored.dtype.name
            if stored.dtype.itemsize < 4
            else "f4"
        )
        fits = count * math.prod(shape) * dtype.itemsize <= _MOST_BYTES
        require(fits, f"{what} is over the limit of {_MOST_BYTES >> 30} GiB. Save a sample.")
        factors = choice.read(_labels(path, arrays, count, choice), path)

        digest = hashlib.sha256(f"{shape} {dtype}".encode())
        ends: list[float] = []

        def blocks() -> Iterator[np.ndarray]:
            with tqdm(desc=f"reading {path.name}", total=count, leave=False, delay=2) as bar:
                for block in stored.blocks():
                    block = np.moveaxis(block, 1, -1) if channels_first else block
                    with np.errstate(over="ignore"):
                        block = np.ascontiguousarray(block, dtype).reshape(-1, *shape)
                    ends.extend((float(block.min()), float(block.max())))
                    if not np.isfinite(ends[-2:]).all():
                        row = bar.n + np.isfinite(block).all((1, 2, 3)).argmin()
                        require(False, f"Image {row} of {what} holds NaN or infinity. Mend it.")
                    digest.update(block.data)
                    bar.update(len(block))
                    yield block

        store = RowStore((count, *shape), dtype, blocks())
    require(min(ends) < max(ends), f"Every pixel of {what} is {ends[0]:g}. Check the file.")
    for name in sorted(factors):
        digest.update(name.encode() + factors[name].tobytes())
    return Dataset(store, factors, (min(ends), max(ends)), digest.hexdigest()[:16])


def _images_key(path: Path, arrays: Mapping[str, Stored], key: str) -> str:
    held = list_names([f"{name} {array.shape}" for name, array in arrays.items()])
    candidates = [name for name, array in arrays.items() if len(array.shape) >= 3]
    require(
        candidates and (not key or key in candidates),
        f"{path} has no images{f' named {key}' * bool(key)}, which would be an array of (images, "
        f"height, width) or (images, height, width, channels). It holds {held}.",
    )
    require(
        key or len(candidates) == 1,
        f"{path} has several arrays that could be the images: {list_names(candidates)}. Choose "
        "with --config.data.images=KEY.",
    )
    return key or candidates[0]


def _labels(path: Path, arrays: Mapping[str, Stored], count: int, choice: FactorChoice) -> dict:
    """The arrays that hold factors. One that is far too short is a table of names, or the like."""
    for name in choice.factors:
        known = any(names_column(key, name) for key in arrays)
        require(
            known, f"data.factors names {name!r}, but {path} has only {list_names(list(arrays))}."
        )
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
            f"{count:,} images. Mend its length, or choose others with --config.data.factors.",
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
