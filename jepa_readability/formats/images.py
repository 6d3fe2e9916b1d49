"""Folders, zips and Parquet files of images, as one array of images and columns of labels."""

import functools
import itertools
import mimetypes
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from jepa_readability.formats.arrays import Entries, Entry, entry_of, row_blocks
from jepa_readability.formats.decoding import Decoder, File, Header, is_image, read_header
from jepa_readability.formats.image_shards import (
    image_columns,
    image_key,
    shard_columns,
    shard_files,
)
from jepa_readability.formats.image_tables import with_tables
from jepa_readability.formats.layout import kept_images, read_layout
from jepa_readability.formats.listing import Opener, list_files
from jepa_readability.runtime.errors import list_names, require, warn
from jepa_readability.runtime.options import option

IMAGES = "images"  # The key of the decoded images.
_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_UNREAD_IMAGES = (".dcm", ".nii", ".fits", ".heic", ".heif", ".exr", ".jxl")  # Beside MIME's.
_CHUNK = 32


class Wishes(NamedTuple):
    """How images are to be read.

    Attributes:
      size: the most pixels on the shorter side.
      key: a Parquet file's column of images.
      table: of their labels.
      folders: as `read_layout` takes them.
      checks: if false, folders and files are taken by their names, and Pillow decodes them all.
    """

    size: int
    key: str = ""
    table: Path | None = None
    folders: Sequence[str] = ()
    checks: bool = True


class ImageFiles(NamedTuple):
    files: Callable[[], Iterator[File]]  # Each image's name and bytes, in order.
    columns: pd.DataFrame
    places: Mapping[str, np.ndarray] = {}  # The folders below those of the classes.


def holds_image_files(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in (".zip", ".parquet")


def image_entries(path: Path, wishes: Wishes) -> Entries:
    """The images, which are decoded a block at a time, and each column that describes them."""
    found = (
        _in_shards([path], wishes)
        if path.suffix.lower() == ".parquet" and path.is_file()
        else _find(path, wishes)
    )
    count = len(found.columns)
    listed = tqdm(found.files(), "listing", count, False, delay=2)
    headers = [read_header(name, opener, wishes.checks) for name, opener in listed]
    decoder = Decoder.of(headers, found.files(), wishes.size, wishes.checks)
    shape = (count, *decoder.shape)

    def decode(files: list[tuple[File, Header]]) -> np.ndarray:
        return np.stack([decoder(*file, header) for file, header in files])

    def blocks() -> Iterator[np.ndarray]:
        files = zip(found.files(), headers, strict=True)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as threads:
            for rows in row_blocks(shape, decoder.dtype):
                some = list(itertools.islice(files, rows.stop - rows.start))
                chunks = (some[start : start + _CHUNK] for start in range(0, len(some), _CHUNK))
                yield np.concatenate(list(threads.map(decode, chunks)))

    entries = {str(name): entry_of(_plain(column)) for name, column in found.columns.items()}
    for name, folders in found.places.items():
        entries.setdefault(name, entry_of(folders)._replace(is_place=True))
    key = wishes.key or IMAGES
    require(key not in entries, f"{path} has a column named {key}, as its images are. Rename it.")
    images = Entry(shape, decoder.dtype, lambda: np.concatenate(list(blocks())), blocks=blocks)
    return entries | {key: images}


def _plain(column: pd.Series) -> np.ndarray:
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy()
    return column.fillna("").astype(str).str[:256].to_numpy(str)


def _find(path: Path, wishes: Wishes) -> ImageFiles:
    files = list_files(path)
    parquet = [x for x in files if path.is_dir() and x.lower().endswith(".parquet")]
    if shards := [name for name in parquet if image_columns(path / name)]:
        _account_for(path, [name for name in files if name not in shards])
        return _in_shards([path / name for name in shards], wishes)

    images = _images_among(path, files, wishes.checks)
    names = kept_images(path, images, wishes.folders, wishes.checks)
    require(names, f"{path} holds no images. It has {list_names(list(files)[:5])}.")
    layout = read_layout(path, names, wishes.folders, wishes.checks)
    others = {name: files[name] for name in sorted(files.keys() - set(images))}
    columns = pd.DataFrame(layout.columns, range(len(names)))
    columns, used = with_tables(path, others, names, columns, wishes.table, wishes.checks)
    _account_for(path, [name for name in others if name not in used])
    return ImageFiles(
        lambda: ((f"{path}/{name}", files[name]) for name in names), columns, layout.places
    )


def _in_shards(shards: list[Path], wishes: Wishes) -> ImageFiles:
    for key, given in (("data.table", wishes.table), ("data.folders", wishes.folders)):
        require(not given, f"{option(key)} has no effect on Parquet files. Leave it out.")
    key = image_key(shards[0], wishes.key)
    return ImageFiles(
        functools.partial(shard_files, shards, key), shard_columns(shards, key, wishes.checks)
    )


def _by_suffix(names: Sequence[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name in names:
        _, dot, suffix = name.rpartition("/")[2].lower().rpartition(".")
        found[dot + suffix if dot and suffix.isalnum() and len(suffix) < 9 else ""].append(name)
    return found


def _images_among(path: Path, files: Mapping[str, Opener], checks: bool) -> list[str]:
    """Those of the usual suffixes, and any others whose content is an image."""
    images = []
    for suffix, names in _by_suffix(list(files)).items():
        if suffix in _SUFFIXES or (checks and suffix and is_image(files[names[0]])):
            images += names
        elif checks and not suffix:
            images += [name for name in names if is_image(files[name])]
        elif checks:
            kind = mimetypes.types_map.get(suffix, "")
            is_unread = suffix in _UNREAD_IMAGES or (kind.startswith("image/") and len(names) > 2)
            require(
                not is_unread,
                f"{path} has {len(names):,} {suffix} files, such as {names[0]}, which can't be "
                "read. Save them as PNG or TIFF, or take them out.",
            )
    return sorted(images)


def _account_for(path: Path, unread: list[str]) -> None:
    kinds = _by_suffix(unread)
    parts = [x[0] if len(x) == 1 else f"{len(x):,} files like {x[0]}" for x in kinds.values()]
    has_table = kinds.keys() & {".csv", ".tsv", ".jsonl"}
    remedy = f" {option('data.table')} names a table of labels." if has_table else ""
    if parts:
        warn(f"Not read from {path}: {list_names(parts)}.{remedy}")
