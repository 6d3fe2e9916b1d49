"""A folder's files as one set of arrays. Files whose names differ only in numbers are shards."""

import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from jepa_readability.formats.arrays import Entries, Entry
from jepa_readability.runtime.errors import InputError, list_names, require, warn

Opener = Callable[[Path, int | None], Entries]  # From a file, and its rows if they are known.

# What tells shards apart: numbers, and the hashes that Spark and Hugging Face add.
_SERIAL = re.compile(r"(?<![a-z])[0-9a-f]{8}(-?[0-9a-f]{4,})*(?![a-z])|\d+(-of-\d+)?")
# A number after one of these counts something other than parts.
_COUNTED = re.compile(
    r"(?<![a-z])(layer|block|stage|level|depth|head|epoch|ep|step|iter|iteration|checkpoint|ckpt|seed"
    r"|run|fold|view|aug|model|version|dim|width|size|resnet|vit|[dlv])s?[\W_]?\d+",
    re.IGNORECASE,
)
_PART = re.compile(r"part|shard|batch|chunk|rank|-of-", re.IGNORECASE)
_METADATA = re.compile(r"meta(data)?\.tsv")  # Of TensorBoard's projector.


def folder_entries(files: Sequence[Path], open_file: Opener, rows: int | None) -> Entries:
    """Each series of shards, joined. Among several series, a file's name tells its arrays apart."""
    series = defaultdict(list)
    for file in sorted(files, key=_natural):
        series[_pattern(file)].append(file)
    _require_same_serials([shards for shards in series.values() if shards[1:]])

    def has_matrix() -> bool:
        firsts = (open_file(shards[0], None).values() for shards in series.values())
        return any(e.is_float and len(e.shape) > 1 for entries in firsts for e in entries)

    parts: list[tuple[str, Entries]] = []
    # Text comes last, and the smallest of it last of all, so that labels know their row count.
    for pattern in sorted(series, key=lambda pattern: _turn(series[pattern][0])):
        shards = series[pattern]
        if shards[1:]:
            entries = _joined(shards, open_file, rows, has_matrix)
        else:
            entries = open_file(shards[0], rows)
        rows = rows or next((e.shape[0] for e in entries.values() if e.is_matrix), None)
        if len(series) == 1:
            return entries
        name = pattern if shards[1:] else shards[0].name
        stem = name.partition(".")[0].strip("_- ") or name
        if list(entries) == ["0"]:  # One column with no header.
            column = entries["0"]
            # The projector's metadata holds classes, or else a caption for each row.
            classes = _METADATA.fullmatch(name) and 2 * len(set(column.read())) <= column.shape[0]
            entries = {"label" if classes else stem: column}
        parts.append((stem, entries))

    matrices = [p for p in parts if any(e.is_float and e.is_matrix for e in p[1].values())]
    arrays: list[tuple[str, str, Entry]] = []
    for stem, entries in parts:
        if len(matrices) == 1 and entries is not matrices[0][1]:
            from jepa_readability.formats.joining import (
                joined as by_id,  # pandas is slow to import.
            )

            entries = by_id(matrices[0][1], entries, f"{matrices[0][0]} and {stem}")
        arrays += [(stem, key, entry) for key, entry in entries.items()]
    counts = Counter(key or stem for stem, key, _ in arrays)

    def full(stem: str, key: str) -> str:
        return f"{stem}/{key}" if key and (counts[key] > 1 or key.isdecimal()) else key or stem

    joined: Entries = {}
    for stem, key, entry in arrays:
        require(
            full(stem, key) not in joined,
            f"{files[0].parent} holds {full(stem, key)} in two formats. Keep one, or name a file.",
        )
        columns = tuple(full(stem, column) for column in entry.columns)
        joined[full(stem, key)] = entry._replace(columns=columns)
    return joined


def _natural(file: Path) -> list[str | int]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", file.name))]


def _turn(file: Path) -> tuple[bool, int]:
    text = file.suffix.lower() in (".csv", ".tsv")
    return text, -file.stat().st_size if text else 0


def _pattern(file: Path) -> str:
    """The name that a file's fellow shards share."""
    counted = {match.end() for match in _COUNTED.finditer(file.name)}
    return _SERIAL.sub(lambda match: match[0] if match.end() in counted else "", file.name)


def _serial(file: Path) -> tuple[str, ...]:
    counted = {match.end() for match in _COUNTED.finditer(file.name)}
    found = (match[0] for match in _SERIAL.finditer(file.name) if match.end() not in counted)
    return tuple(serial.partition("-of-")[0].lstrip("0") or "0" for serial in found)


def _varying(shards: list[Path]) -> list[tuple[str, ...]]:
    """The numbers and hashes that tell the shards apart, by their place in the name."""
    return [place for place in zip(*map(_serial, shards), strict=False) if len(set(place)) > 1]


def _require_same_serials(series: list[list[Path]]) -> None:
    for one, other in itertools.pairwise(series):
        require(
            _varying(one) == _varying(other),
            f"In {one[0].parent}, the shards {one[0].name} to {one[-1].name} and {other[0].name} "
            f"to {other[-1].name} are not numbered alike, so their rows can't be paired. Give "
            "each the same parts, or a folder of its own.",
        )


def _check_numbers(shards: list[Path]) -> tuple[bool, str]:
    """Whether numbers give the shards an order, and a sentence on any gap in them."""
    folder = shards[0].parent
    if total := re.search(r"\d-of-(\d+)", shards[0].name):
        require(
            int(total[1]) == len(shards),
            f"{folder} has {len(shards)} shards, but {shards[0].name} is one of {int(total[1])}. "
            "Put exactly those in the folder.",
        )
    places = _varying(shards)
    numbered = [place for place in places if all(map(str.isdecimal, place))]
    for place in numbered:
        # They count parts from 0 or 1, or rows in even steps.
        numbers = sorted(set(map(int, place)))
        step = min(b - a for a, b in itertools.pairwise(numbers))
        start = numbers[0] if numbers[0] in (1, step) else 0
        step = step if step >= 8 else 1
        if gaps := [start + i * step for i, n in enumerate(numbers) if n != start + i * step]:
            return True, f"{folder} has no shard {gaps[0]} among those like {shards[0].name}."
    return bool(places) and places[0] in numbered, ""


def require_whole_series(files: Sequence[Path]) -> None:
    """Refuses files that aren't all the shards of one set."""
    series = {_pattern(file): file.name for file in files}
    require(
        len(series) == 1,
        f"{files[0].parent} has {list_names(list(series.values()))}, which are no shards of one "
        "set. Name one file, or give each set a folder.",
    )
    _, gap = _check_numbers(list(files))
    require(not gap, f"{gap} Add it, or rename the files that are no shards.")


def _require_batches(shards: list[Path], parts: list[Entry]) -> None:
    """Refuses files that may each hold one image's feature map, and not a batch of tokens."""
    shape = parts[0].shape
    if len(shape) == 3 and shape[0] > 1 and all(part.shape == shape for part in parts):
        a, b, c = shape
        require(
            _PART.search(shards[0].name) or not (b in (a, c) or c < min(a, 32)),
            f"Each file like {shards[0]} has the shape {shape}, which may be one image's map or a "
            "batch. Save one image with a first axis of size 1, or name batches part0, part1, …",
        )


def _past_headers(shards: list[Path], open_file: Opener, rows: int | None) -> Opener:
    """A word that begins every one-column table is its header, unless `rows` counts it."""
    tops, counts = set(), {}
    for shard in shards:
        entries = open_file(shard, None)
        if list(entries) != ["0"] or len(entries["0"].shape) > 1:
            return open_file
        column = entries["0"].read()
        tops.add(column[0])
        counts[shard] = len(column)
    # With no count to go by, a number is no header.
    if len(tops) > 1 or sum(counts.values()) == rows or not (rows or column.dtype.kind == "U"):
        return open_file
    return lambda shard, _: open_file(shard, counts[shard] - 1)


def _joined(
    shards: list[Path], open_file: Opener, rows: int | None, has_matrix: Callable[[], bool]
) -> Entries:
    ordered, gap = _check_numbers(shards)
    suffix = shards[0].suffix.lower()
    if suffix in (".csv", ".tsv"):
        open_file = _past_headers(shards, open_file, rows)
    may_stack = suffix not in (".csv", ".tsv", ".parquet", ".pq") and rows in (None, len(shards))
    # Only descriptions are kept, so that no shard stays in memory or open.
    nothing = functools.partial(np.empty, 0)
    layouts = [
        {key: entry._replace(read=nothing) for key, entry in open_file(shard, None).items()}
        for shard in shards
    ]
    entries = {}
    for key in dict.fromkeys(itertools.chain(*layouts)):
        parts = [layout.get(key) for layout in layouts]
        present = [part for part in parts if part]
        if present[0].shape:
            first = present[0]
            shape = (sum(part.shape[0] for part in present if part.shape), *first.shape[1:])
            vectors = len(shape) == 1 and all(
                p.is_float and p.shape == first.shape for p in present
            )
            # One embedding in each file. Beside a matrix, they are batches of a factor.
            if may_stack and vectors and first.shape[0] > 1 and not has_matrix():
                shape, ordered = (len(shards), *first.shape), ordered and not gap
            else:
                require(not gap, f"{gap} Add it, or rename the files that are no shards.")
                _require_batches(shards, present)
            read = functools.partial(_read, shards, parts, key, open_file, shape)
            entries[key] = first._replace(shape=shape, read=read, ordered=ordered)
    return entries


def _read(
    shards: list[Path],
    parts: list[Entry | None],
    key: str,
    open_file: Opener,
    joined: tuple[int, ...],
) -> np.ndarray:
    """One array of every shard, copied into place a shard at a time."""
    name, shapes = key or "the matrix", []
    for shard, part in zip(shards, parts, strict=True):
        if part is None or not part.shape:
            held = list_names([other for other in open_file(shard, None) if other])
            raise InputError(f"{shard} lacks {name}, which other shards have. It names {held}.")
        shapes.append(part.shape)
        require(
            part.shape[1:] == shapes[0][1:],
            f"In {shard}, {name} has shape {part.shape}, but in {shards[0].name} {shapes[0]}. "
            "Shards may differ only in their number of rows.",
        )
    whole, start = None, 0
    for shard, shape in zip(shards, shapes, strict=True):
        array = open_file(shard, None)[key].read()
        if whole is None:
            whole = np.empty((sum(shape[0] for shape in shapes), *shape[1:]), array.dtype)
        if array.dtype != whole.dtype:
            try:
                whole = whole.astype(np.result_type(whole, array), copy=False)
            except TypeError as error:
                raise InputError(
                    f"In {shard}, {name} is {array.dtype}, but before it {whole.dtype}. "
                    "Save every shard in one type."
                ) from error
        whole[start : start + shape[0]] = array
        start += shape[0]
        del array
    if len(joined) > 1:
        warn(
            f"Joined {len(shards)} shards of {shard.parent}, from {shards[0].name} to "
            f"{shard.name}. The first has shape {shapes[0]}, and the whole {joined}."
        )
    return np.asarray(whole).reshape(joined)
