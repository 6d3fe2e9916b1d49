"""Folders, zips and Parquet files of images, as one array of images and columns of labels."""

import contextlib
import functools
import io
import itertools
import os
import tempfile
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from PIL import ExifTags, Image, ImageOps
from tqdm.auto import tqdm

from jepa_readability.formats.arrays import UNNAMED, Entries, Entry, entry_of, row_blocks
from jepa_readability.formats.names import SPLIT_NAMES, column_key
from jepa_readability.formats.reading import open_arrays
from jepa_readability.formats.tables import open_parquet, parquet_entries
from jepa_readability.runtime.errors import blaming, list_names, require, warn
from jepa_readability.runtime.options import option

IMAGES = "images"  # The key of the decoded images.
_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # None of which runs a program.
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_DEEP = {"I;16": "u2", "I;16B": "u2", "I;16L": "u2", "I": "f4", "F": "f4"}
_CHUNK = 32
_FEW_FOLDERS = 24

Opener = Callable[[], IO[bytes]]


class ImageFiles(NamedTuple):
    files: Callable[[], Iterator[tuple[str, Opener]]]  # Each image's name and bytes, in order.
    columns: pd.DataFrame
    places: Mapping[str, np.ndarray] = {}  # The folders below those of the classes.


def holds_image_files(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in (".zip", ".parquet")


def image_entries(path: Path, size: int, key: str = "") -> Entries:
    """The images, which are decoded a block at a time, and each column that describes them.

    They all take the commonest shape, or else a square, with a shorter side of at most `size`. One
    of another shape is resized and cropped about its centre. `key` names a Parquet column.
    """
    found = _find(path, key)
    count = len(found.columns)
    headers = Counter(
        _header(*file) for file in tqdm(found.files(), "listing", count, False, delay=2)
    )
    height, width = _common_size(headers, size)
    modes = {mode for *_, mode in headers}
    deep = np.result_type(*(_DEEP[mode] for mode in modes)) if modes <= _DEEP.keys() else None
    mode = "F" if deep else "L" if modes <= {"1", "L", "LA", *_DEEP} else "RGB"
    shape, dtype = (count, height, width, 3 if mode == "RGB" else 1), deep or np.dtype("u1")

    def decode(files: list[tuple[str, Opener]]) -> np.ndarray:
        images = np.stack([_decode(*file, mode, (width, height)) for file in files])
        return images.clip(0, 65535).astype(dtype) if dtype == "u2" else images

    def blocks() -> Iterator[np.ndarray]:
        files = found.files()
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as threads:
            for rows in row_blocks(shape, dtype):
                some = list(itertools.islice(files, rows.stop - rows.start))
                chunks = (some[start : start + _CHUNK] for start in range(0, len(some), _CHUNK))
                yield np.concatenate(list(threads.map(decode, chunks))).reshape(-1, *shape[1:])

    entries = {str(name): entry_of(_plain(column)) for name, column in found.columns.items()}
    for name, folders in found.places.items():
        entries.setdefault(name, entry_of(folders)._replace(is_place=True))
    return entries | {
        key or IMAGES: Entry(shape, dtype, lambda: np.concatenate(list(blocks())), blocks=blocks)
    }


def _plain(column: pd.Series) -> np.ndarray:
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy()
    return column.fillna("").astype(str).str[:256].to_numpy(str)


def _reading(name: str) -> contextlib.AbstractContextManager:
    return blaming(f"Can't read the image {name}", "Replace it, or take it out.")


def _header(name: str, opener: Opener) -> tuple[int, int, str]:
    with _reading(name), opener() as file, Image.open(file, formats=_FORMATS) as image:
        turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
        width, height = image.size[::-1] if turned else image.size
        return height, width, image.mode


def _common_size(headers: Counter, most: int) -> tuple[int, int]:
    sizes = Counter((height, width) for height, width, _ in headers.elements())
    ((size, count),) = sizes.most_common(1)
    if 2 * count <= sizes.total():
        size = (int(np.median([min(size) for size in sizes.elements()])),) * 2
    height, width = (round(side * min(most / min(size), 1)) for side in size)
    if sizes.keys() != {(height, width)}:
        warn(f"Images are resized and cropped to {height} × {width}. See {option('data.size')}.")
    return height, width


def _decode(name: str, opener: Opener, mode: str, size: tuple[int, int]) -> np.ndarray:
    with _reading(name), opener() as file, Image.open(file, formats=_FORMATS) as stored:
        stored.draft(None, (2 * max(size),) * 2)  # A JPEG decodes faster at a fraction of its size.
        image = ImageOps.exif_transpose(stored)
        if image.mode in _DEEP:
            image = Image.fromarray(np.asarray(image, np.float32) / (1 if mode == "F" else 257))
        elif image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        image = image.convert(mode)
        return np.asarray(image if image.size == size else ImageOps.fit(image, size))


def _find(path: Path, key: str) -> ImageFiles:
    openers: dict[str, Opener]
    if path.is_dir():
        paths = (
            Path(folder, name)
            for folder, _, names in os.walk(path, followlinks=True)
            for name in names
        )
        openers = {x.relative_to(path).as_posix(): functools.partial(io.FileIO, x) for x in paths}
    elif path.suffix.lower() == ".zip":
        with blaming(f"Can't read {path}", "Get it again."):
            archive = zipfile.ZipFile(path)
        openers = {
            name.replace("\\", "/"): functools.partial(archive.open, name)
            for name in archive.namelist()
        }
    else:
        return _parquet([path], key)
    visible = sorted(
        n for n in openers if not any(p.startswith((".", "__MACOSX")) for p in n.split("/"))
    )
    names = [name for name in visible if name.lower().endswith(_SUFFIXES)]
    if (
        not names
        and path.is_dir()
        and (shards := [path / n for n in visible if n.endswith(".parquet")])
    ):
        return _parquet(shards, key)
    require(
        names,
        f"{path} holds no images of {', '.join(_SUFFIXES)}. It has {list_names(visible[:5])}.",
    )
    columns, places = _folder_columns(path, names)
    if tables := {n: openers[n] for n in visible if n.rpartition("/")[2].lower() in _METADATA}:
        metadata = _metadata(path, tables, names)
        columns = columns.drop(columns=metadata.columns, errors="ignore").join(metadata)
    return ImageFiles(
        lambda: ((f"{path}/{name}", openers[name]) for name in names), columns, places
    )


def _folder_columns(path: Path, names: list[str]) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    """The `split` and `label` of torchvision's layout, and any deeper levels, such as patients."""
    folders, columns = [name.split("/")[:-1] for name in names], {}

    def descend() -> list[str]:
        """The next folder of each image, below any that holds them all."""
        while len({tuple(parts[:1]) for parts in folders}) == 1 and folders[0]:
            for parts in folders:
                del parts[0]
        return [parts.pop(0) if parts else "" for parts in folders]

    level = descend()
    splits = {name for name in level if name.lower() in SPLIT_NAMES}
    if len(splits) > 1:  # Alone, "train" may be a class.
        others = sorted(name or "loose images" for name in set(level) - splits)
        require(
            not others, f"{path} has {list_names(others)} beside its splits. Move those into one."
        )
        columns["split"], level = level, descend()
    if len(set(level) - {""}) > 1:
        columns["label"] = level
    places, whole = dict[str, np.ndarray](), level
    while any(folders):
        level = descend()
        whole = [
            f"{above}/{name}" if name else "" for above, name in zip(whole, level, strict=True)
        ]
        # Each class may number its own folders from the start.
        is_numbered_anew = 2 * len(set(level)) <= len(set(whole)) and len(set(level)) < _FEW_FOLDERS
        key = f"folder_{len(places) + 1}" if places else "folder"
        places[key] = np.array(whole if is_numbered_anew else level)
    return pd.DataFrame(columns, range(len(names))), places


def _metadata(path: Path, tables: dict[str, Opener], names: list[str]) -> pd.DataFrame:
    """Hugging Face's layout: `file_name` names each row's image, from the table's own folder."""
    frames = []
    for name, opener in tables.items():
        with opener() as stream, tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, PurePosixPath(name).name)).write_bytes(stream.read())
            with blaming(f"Can't read {path}/{name}"):
                lines = file.suffix == ".jsonl"
                frame = (
                    pd.read_json(file, lines=True) if lines else _frame(open_arrays(file).entries)
                )
        keys = [key for key in frame if column_key(key) in ("file_name", "filename")]
        require(keys, f"{path}/{name} needs a column file_name. It has {list_names(list(frame))}.")
        files = (PurePosixPath(name).parent / str(x).replace("\\", "/") for x in frame.pop(keys[0]))
        frames.append(frame.set_axis([unicodedata.normalize("NFC", str(x)) for x in files]))
    table, names = pd.concat(frames), [unicodedata.normalize("NFC", name) for name in names]
    twice, absent = table.index[table.index.duplicated()], table.index.difference(names)
    require(
        twice.empty, f"The metadata of {path} list {list_names(list(twice))} twice. Keep one row."
    )
    require(
        absent.empty, f"The metadata of {path} list {list_names(list(absent[:3]))}, which it lacks."
    )
    return table.reindex(names).reset_index(drop=True)


def _frame(entries: Entries) -> pd.DataFrame:
    """The columns that hold one plain value in each row."""
    plain = {k: x for k, x in entries.items() if len(x.shape) == 1 and x.dtype != object}
    return pd.DataFrame({key: entry.read() for key, entry in plain.items() if key != UNNAMED})


def _is_image(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _parquet(shards: list[Path], key: str) -> ImageFiles:
    """Hugging Face's layout: a column of {bytes, path}, in shards named for their split."""
    with open_parquet(shards[0]) as parquet:
        columns = [field.name for field in parquet.schema_arrow if _is_image(field.type)]
    require(
        key in columns if key else len(columns) == 1,
        f"{shards[0]} has encoded images in {list_names(columns)}. It needs one such column, or "
        f"{option('data.images', 'COLUMN')}.",
    )
    key, frames = key or columns[0], []
    for shard in shards:
        entries = parquet_entries(shard)
        frame = _frame(entries).reindex(range(entries[key].shape[0]))
        words = column_key(shard.stem).split("_") + column_key(shard.parent.name).split("_")
        split = next((word for word in words if word in SPLIT_NAMES), None)
        frames.append(frame if "split" in frame or not split else frame.assign(split=split))

    def files() -> Iterator[tuple[str, Opener]]:
        for shard in shards:
            with open_parquet(shard) as parquet:
                cells = (
                    x for b in parquet.iter_batches(_CHUNK, columns=[key]) for x in b[0].to_pylist()
                )
                for row, cell in enumerate(cells, 1):
                    content = cell["bytes"] if isinstance(cell, dict) else cell
                    yield f"in row {row} of {shard}", functools.partial(io.BytesIO, content or b"")

    return ImageFiles(files, pd.concat(frames, ignore_index=True))
