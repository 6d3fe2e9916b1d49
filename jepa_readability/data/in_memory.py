"""A caller's images and labels, from an array, a tensor, a PyTorch dataset or a list."""

import collections
import os
from collections.abc import Iterator, Mapping
from typing import Any

import ml_dtypes
import numpy as np
from PIL import Image
from tqdm.auto import tqdm

from jepa_readability.data.arrays import to_numpy
from jepa_readability.data.rows import RowStore
from jepa_readability.formats.arrays import Entry, row_blocks
from jepa_readability.runtime.errors import list_names, require, type_name

# Pillow's modes whose values are no intensities of grey or of red, green and blue.
_CODED_MODES = ("P", "PA", "CMYK", "YCbCr", "HSV", "LAB")


def images_and_labels(images: Any) -> tuple[Entry, dict[str, Any]]:
    """The images, to be read a block at a time, and any labels that come with them."""
    is_path = isinstance(images, str | bytes | os.PathLike)
    require(not is_path, "`images` is a path. Open files and folders with `read`.")
    if hasattr(images, "__array__"):
        array = _pixels(images)
        require(array.ndim, f"`images` must have a row for each image, not {type_name(images)}.")
        return _entry(array), {}
    is_sequence = hasattr(images, "__getitem__") and hasattr(images, "__len__")
    require(
        is_sequence and not isinstance(images, Mapping),
        "`images` must be an array, a tensor, a list or a PyTorch dataset that has a length, not "
        f"{type_name(images)}. Of a DataLoader, give its `dataset`.",
    )
    require(len(images), "`images` is empty.")
    return _read_items(images)


def _entry(rows: Any) -> Entry:
    def blocks() -> Iterator[np.ndarray]:
        return (rows[span] for span in row_blocks(rows.shape, rows.dtype))

    return Entry(rows.shape, rows.dtype, lambda: rows[:], blocks=blocks)


def _read_items(items: Any) -> tuple[Entry, dict[str, Any]]:
    """Takes each item once, since a dataset may decode it or change it at random."""
    first, first_labels = _image_and_labels(items[0])
    labels: dict[str, list] = collections.defaultdict(list)

    def rows() -> Iterator[np.ndarray]:
        for number in tqdm(range(len(items)), "reading items", leave=False, delay=2):
            image, own = _image_and_labels(items[number]) if number else (first, first_labels)
            require(
                (image.shape, image.dtype) == (first.shape, first.dtype),
                f"Image {number} is {image.dtype} {image.shape}, but the first is {first.dtype} "
                f"{first.shape}. Give them all one size and type.",
            )
            for name, value in own.items():
                labels[name].append(np.array(to_numpy(name, value)))
            yield np.array(image[None], order="C")

    store = RowStore((len(items), *first.shape), first.dtype, rows())
    return _entry(store), dict(labels)


def _image_and_labels(item: Any) -> tuple[np.ndarray, dict[str, Any]]:
    if isinstance(item, tuple):
        image, *rest = item
        if len(rest) == 1 and isinstance(rest[0], Mapping):
            return _image(image), dict(rest[0])
        names = ["label"] if len(rest) == 1 else [f"label_{i}" for i in range(len(rest))]
        return _image(image), dict(zip(names, rest, strict=True))
    if isinstance(item, Mapping):
        keys = [k for k, x in item.items() if isinstance(x, Image.Image) or np.ndim(x) >= 2]
        require(
            len(keys) == 1,
            f"An item of `images` has {list_names(list(map(str, item)))}, of which just one must "
            "be an image. Give (image, labels) pairs.",
        )
        return _image(item[keys[0]]), {k: x for k, x in item.items() if k != keys[0]}
    return _image(item), {}


def _image(image: Any) -> np.ndarray:
    if isinstance(image, Image.Image) and image.mode in _CODED_MODES:
        image = image.convert("RGB")
    array = _pixels(image)
    require(
        array.ndim >= 2 and array.dtype.kind in "biuf",
        f"Each item of `images` must be an image, or begin with one, unlike {type_name(image)}.",
    )
    return array


def _pixels(images: Any) -> np.ndarray:
    array = to_numpy("`images`", images)
    return array.astype(np.float32) if array.dtype == ml_dtypes.bfloat16 else array
