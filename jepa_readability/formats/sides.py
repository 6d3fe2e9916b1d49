"""Arrays that are saved split by split, such as `train_images` and `test_images`, as whole ones."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from jepa_readability.formats.arrays import Entries, Entry, entry_of
from jepa_readability.formats.names import SIDES, side_in
from jepa_readability.runtime.errors import require, warn

SPLIT = "split"


def joined_sides(path: Path, entries: Entries) -> Entries:
    """With such arrays joined, and a `split` beside them. Other `entries` come back as they are."""
    parts: dict[str, dict[int, Entry]] = defaultdict(dict)
    keys: dict[str, tuple[int, str]] = {}
    for key, entry in entries.items():
        if (found := side_in(key)) and entry.shape and found[0] not in parts[found[1]]:
            parts[found[1]][found[0]], keys[key] = entry, found
    matrices = [own for own in parts.values() if 0 in own and len(own) > 1 and own[0].is_matrix]
    if not matrices or SPLIT in entries:
        return entries
    sizes = {side: entry.shape[0] for side, entry in sorted(max(matrices, key=len).items())}
    for key, (side, name) in keys.items():
        entry, first = entries[key], next(iter(parts[name].values()))
        require(
            entry.shape == (sizes.get(side), *first.shape[1:]),
            f"{key} in {path} has the shape {entry.shape}, which doesn't suit the other arrays of "
            "its splits. Mend it, or name the arrays to use.",
        )
    joined = {name or "data": _joined(own, sizes) for name, own in parts.items()}
    counts = ", ".join(f"{size:,} {SIDES[side]}" for side, size in sizes.items())
    warn(f"The arrays of {path} are joined, with their split: {counts}.")
    split = entry_of(np.repeat([SIDES[side] for side in sizes], list(sizes.values())))
    return {k: x for k, x in entries.items() if k not in keys} | joined | {SPLIT: split}


def _joined(parts: Mapping[int, Entry], sizes: Mapping[int, int]) -> Entry:
    """A split that lacks the array, as a test set may lack its labels, has no values."""
    first = next(iter(parts.values()))
    blank = np.array("" if first.dtype.kind in "SU" else np.nan)
    dtype = np.result_type(*(x.dtype for x in parts.values()), *[blank] * (len(parts) < len(sizes)))

    def blocks() -> Iterator[np.ndarray]:
        for side, size in sizes.items():
            part = parts.get(side) or entry_of(np.broadcast_to(blank, (size, *first.shape[1:])))
            for block in part.blocks() if part.blocks else [part.read()]:
                yield block.astype(dtype, copy=False) if dtype.kind not in "SU" else block

    read = functools.partial(_whole, blocks)
    return Entry((sum(sizes.values()), *first.shape[1:]), dtype, read, blocks=blocks)


def _whole(blocks: Callable[[], Iterator[np.ndarray]]) -> np.ndarray:
    return np.concatenate(list(blocks()))
