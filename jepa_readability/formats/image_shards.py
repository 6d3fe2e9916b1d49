"""Hugging Face's Parquet layout: a column of encoded images, in shards named for their split."""

import functools
import io
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from jepa_readability.formats.decoding import File
from jepa_readability.formats.image_tables import plain_columns
from jepa_readability.formats.names import SIDES, SPLIT_NAMES, column_key, side_in
from jepa_readability.formats.shards import require_whole_series
from jepa_readability.formats.tables import open_parquet, parquet_entries
from jepa_readability.runtime.errors import list_names, require, warn
from jepa_readability.runtime.options import option

_BATCH = 32


def image_columns(shard: Path) -> list[str]:
    with open_parquet(shard) as parquet:
        return [field.name for field in parquet.schema_arrow if _is_image(field.type)]


def _is_image(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def image_key(shard: Path, key: str) -> str:
    columns = image_columns(shard)
    require(
        key in columns if key else len(columns) == 1,
        f"{shard} has encoded images in {list_names(columns)}. It needs one such column, or "
        f"{option('data.images', 'COLUMN')}.",
    )
    return key or columns[0]


def shard_files(shards: list[Path], key: str) -> Iterator[File]:
    for shard in shards:
        with open_parquet(shard) as parquet:
            batches = parquet.iter_batches(_BATCH, columns=[key])
            cells = (cell for batch in batches for cell in batch[0].to_pylist())
            for row, cell in enumerate(cells, 1):
                content = cell["bytes"] if isinstance(cell, dict) else cell
                yield f"in row {row} of {shard}", functools.partial(io.BytesIO, content or b"")


def shard_columns(shards: list[Path], key: str, checks: bool) -> pd.DataFrame:
    """The other columns, with classes by name, and the split that the shards' names give."""
    frames, by_split = [], defaultdict(list)
    for shard in shards:
        entries = parquet_entries(shard)
        require(key in entries, f"{shard} lacks the column {key}. Move it away.")
        frame = plain_columns(entries).reindex(range(entries[key].shape[0]))
        words = column_key(shard.stem).split("_") + column_key(shard.parent.name).split("_")
        split = next((word for word in words if word in SPLIT_NAMES), None)
        if checks:
            told = side_in(shard.stem) or side_in(shard.parent.name)
            split = split or (SIDES[told[0]] if told else None)
            frame = frame.assign(**dict(_named_classes(shard, frame)))
        by_split[split].append(shard)
        frames.append(frame if "split" in frame or not split else frame.assign(split=split))
    if unused := [
        name for name in entries if name not in (key, *frame) and not entries[name].columns
    ]:
        warn(f"Not used from {shard.parent}, as no single values: {list_names(unused)}.")
    for own in by_split.values() if checks else ():
        folders = sorted({str(shard.parent) for shard in own})
        require(
            len(folders) == 1,
            f"{list_names(folders)} each hold a set of their own. Name just one of those folders.",
        )
        require_whole_series(own)
    return pd.concat(frames, ignore_index=True)


def _named_classes(shard: Path, frame: pd.DataFrame) -> Iterator[tuple[str, np.ndarray]]:
    with open_parquet(shard) as parquet:
        about = json.loads((parquet.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    for key, feature in about.get("info", {}).get("features", {}).items():
        if key in frame and isinstance(feature, dict) and feature.get("names"):
            names, codes = feature["names"], frame[key].fillna(-1).to_numpy(int)
            require(codes.max() < len(names), f"{key} in {shard} has a class that has no name.")
            counts = Counter[str](names)  # ImageNet has two kinds of crane.
            names = [x if counts[x] == 1 else f"{x} {code}" for code, x in enumerate(names)]
            yield key, np.array([*names, ""])[codes.clip(-1)]
