"""A file or a folder of images, as a `Dataset`."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jepa_readability.data.arrays import LAST
from jepa_readability.data.dataset import Dataset, Reading, require_images
from jepa_readability.data.factors import FactorChoice, names_column
from jepa_readability.data.roles import Annotations, factor_choice
from jepa_readability.formats.arrays import Entries, numpy_entries
from jepa_readability.formats.hdf5 import hdf5_datasets
from jepa_readability.formats.images import Wishes, holds_image_files, image_entries
from jepa_readability.formats.reading import HDF5_SUFFIXES, ArrayFile, split_source
from jepa_readability.runtime.config import coerce
from jepa_readability.runtime.errors import collecting_warnings, list_names, require, warn
from jepa_readability.runtime.files import local_path
from jepa_readability.runtime.options import option

_MOST_FACTOR_VALUES = 2**27


def read(
    path: str | os.PathLike,
    *,
    factors: Sequence[str] | None = None,
    groups: str = "",
    split: str = "",
    classes: Sequence[str] | None = None,
    numbers: Sequence[str] | None = None,
    missing: Any = None,
    images: str = "",
    table: str | os.PathLike = "",
    folders: Sequence[str] | Mapping[str, str] = (),
    size: int = Reading.size,
    reshape: Sequence[int] = (),
    channel_axis: int | None = None,
    nodata: float | str | None = None,
    log: float = 0.0,
) -> Dataset:
    """Reads images and their factors from a folder, a `.zip`, Parquet, an `.npz` or HDF5.

    `print` of the result says how they were understood. The arguments that aren't listed here are
    those of `Dataset`.

    Args:
      path: the file or folder, in a layout of `docs/guides/images.md`.
      factors: the columns to probe; by default all but ids, groups and splits.
      groups: the column whose equal values keep rows in one split, or `"none"`.
      split: the column of train, val and test, or `"none"`.
      images: the key of the images; by default the one array with three or more axes.
      table: a file with the images' factors, and a column that names their files. `factors` may
        name it too.
      folders: what each level of folders is, from the top, such as `["site", "label"]`, with `_`
        for none. Or which are splits, such as `{"A": "train", "B": "test", "C": "none"}`.
      size: the most pixels on the shorter side of an image that is decoded from a file.
      reshape: the shape of one image, if each is stored as a flat row.

    Returns:
      A `Dataset`.

    Examples:
      >>> images = np.random.default_rng(0).random((60, 8, 8))
      >>> np.savez("noise.npz", images=images, corner=images[:, 0, 0])
      >>> data = jr.read("noise.npz")
      >>> data.images.shape, list(data.factors)
      ((60, 8, 8, 1), ['corner'])
    """
    if isinstance(factors, str | os.PathLike) and not table and split_source(factors)[0].is_file():
        table, factors = factors, None
    if isinstance(folders, Mapping):
        folders = [f"{name}={side}" for name, side in folders.items()]
    choice = dataclasses.replace(
        factor_choice(factors=factors, classes=classes, numbers=numbers, missing=missing),
        group=coerce("`groups`, the name of a column,", groups, ""),
        split=coerce("`split`, the name of a column,", split, ""),
    )
    reading = Reading(
        images=coerce("`images`, the name of a column,", images, ""),
        table=os.fspath(table),
        folders=coerce("Each of `folders`", folders, ("",)),
        channel_axis=0 if channel_axis is None else channel_axis,
        nodata="" if nodata is None else str(nodata),
        size=size,
        reshape=coerce("Each of `reshape`", reshape, (0,)),
        log=log,
    )
    return read_dataset(local_path(path), reading, choice)


def read_dataset(
    path: Path,
    reading: Reading = Reading(),  # noqa: B008
    choice: FactorChoice = FactorChoice(),  # noqa: B008
) -> Dataset:
    require(path.exists(), f"There is no file or folder {path}.")
    with collecting_warnings() as said:
        table, keys = split_source(reading.table) if reading.table else (None, None)
        if keys:
            require(
                not choice.factors,
                f"Name the factors once: in {option('data.factors')}, or after the table.",
            )
            choice = dataclasses.replace(choice, factors=tuple(keys.split(",")))
        if holds_image_files(path):
            arrays = image_entries(
                path, Wishes(reading.size, reading.images, table, reading.folders, choice.inspect)
            )
            reading = dataclasses.replace(reading, channel_axis=LAST)  # As they are decoded.
        else:
            for key, given in (("data.table", table), ("data.folders", reading.folders)):
                require(
                    not given, f"{option(key)} is for image files, unlike {path}. Leave it out."
                )
            arrays = (
                ArrayFile(path, _arrays(path))
                .with_sides_joined(reading.images, *choice.factors)
                .entries
            )
        for name, entry in arrays.items():
            if reading.reshape and entry.shape[1:] == (math.prod(reading.reshape),):
                arrays[name] = entry._replace(shape=(entry.shape[0], *reading.reshape))

        key = _images_key(path, arrays, reading.images)
        images = arrays.pop(key)
        name = f"`{key}` in {path}"
        require_images(images, name)

        count = images.shape[0]
        file = ArrayFile(path, arrays)
        episodes = file.episodes(count)
        offered = {k: x for k, x in arrays.items() if not x.is_place and k not in episodes}
        columns = choice.columns(_labels(path, offered, count, choice), path)
        beside = file.side_columns(count, (choice.group, choice.split))
        annotations = Annotations.read(choice, columns, beside, path)
        return Dataset.of_entry(images, name, annotations, reading, said)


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
        f"{option('data.reshape')}.",
    )
    require(
        key or len(candidates) == 1,
        f"{path} has several arrays that could be the images: {list_names(candidates)}. Choose "
        f"with {option('data.images', 'KEY')}.",
    )
    return key or candidates[0]


def _labels(path: Path, arrays: Entries, count: int, choice: FactorChoice) -> dict:
    """The arrays that hold factors. One that is far too short is a table of names, or the like."""
    held = list_names(list(arrays))
    for name in choice.factors:
        known = any(names_column(key, name) for key in arrays)
        require(known, f"{option('data.factors')} names {name!r}, but {path} has only {held}.")
    wanted = {
        key: array
        for key, array in arrays.items()
        if not choice.factors or any(names_column(key, name) for name in choice.factors)
    }
    labels = {k: x for k, x in wanted.items() if x.shape[0] == count and len(x.shape) < 3}
    unused = [key for key in wanted if key not in labels]
    for key in unused:
        shape = wanted[key].shape
        is_text = wanted[key].dtype.kind in "SU"
        is_far_shorter = shape[0] <= count / (2 if is_text else 10)
        is_no_factor = len(shape) >= 3 or is_far_shorter
        require(
            is_no_factor and labels and not choice.factors,
            f"`{key}` in {path} has the shape {shape}, but a factor needs one row for each of the "
            f"{count:,} images. Fix its length, or choose others with {option('data.factors')}.",
        )
    require(
        sum(math.prod(x.shape) for x in labels.values()) <= _MOST_FACTOR_VALUES,
        f"{path} has too many factors. Choose among {list_names(list(labels))} with "
        f"{option('data.factors')}.",
    )
    if unused:
        warn(f"Not used from {path}, for their shapes: {list_names(unused)}.")
    return {key: array.read() for key, array in labels.items()}
