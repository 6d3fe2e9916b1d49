"""What the folders around images say of them: their split, their class, and any deeper levels."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jepa_readability.formats.names import CLASS_NAME, SIDES, SPLIT_NAMES, is_named, side_in
from jepa_readability.runtime.errors import InputError, list_names, require, warn
from jepa_readability.runtime.options import option

_KEY = "data.folders"
_FEW_FOLDERS = 24
_MASK = re.compile(r"(.+)[_-](?:mask|segmentation)(?:_\d+)?\.\w+")
_PICTURES = re.compile(r"(jpeg_?)?(images?|imgs?)")
_SERIAL = re.compile(r"(\D{3,})\d+")

Folders = list[list[str]]  # For each image, those above it that have no role yet.


class Layout(NamedTuple):
    """Each has a text for each image, which is empty where the folders don't say."""

    columns: dict[str, Sequence[str]]  # Such as `split` and `label`.
    places: dict[str, np.ndarray]  # The levels below the classes, such as patients.


def kept_images(path: Path, names: list[str], said: Sequence[str], checks: bool) -> list[str]:
    """Less those under a `FOLDER=none`, and masks such as `a_mask.png` beside `a.png`."""
    folders = [name.split("/")[:-1] for name in names]
    _unwrap(folders)
    unwanted = {entry.removesuffix("=none") for entry in said if entry.endswith("=none")}
    for name in unwanted.difference(*folders):
        raise InputError(f"{option(_KEY)} leaves out {name!r}, but {path} has no such subfolder.")
    stems = {name.rpartition(".")[0] for name in names}

    def is_mask(name: str) -> bool:
        match = _MASK.fullmatch(name)
        return checks and match is not None and match[1] in stems

    pairs = zip(names, folders, strict=True)
    kept = [name for name, parts in pairs if unwanted.isdisjoint(parts) and not is_mask(name)]
    if gone := sorted(set(names) - set(kept)):
        warn(f"Left out of {path}, as asked or as masks: {len(gone):,} images, such as {gone[0]}.")
    return kept


def read_layout(path: Path, names: list[str], said: Sequence[str], checks: bool) -> Layout:
    """From the images' paths.

    Args:
      path: the folder or the zip.
      names: the images' paths inside it.
      said: the user's word: each level's column, from the top, and `FOLDER=SIDE` for a split.
      checks: if false, a split has one of the plainest names, and the next level is the class.
    """
    folders = [name.split("/")[:-1] for name in names]
    sides = dict(x.rsplit("=", 1) for x in said if "=" in x and not x.endswith("=none"))
    known = {part for parts in folders for part in parts}
    for name, side in sides.items():
        require(name in known, f"{option(_KEY)} names {name!r}, but {path} has no such folder.")
        require(
            side in SPLIT_NAMES,
            f"{option(_KEY)} makes {name} {side!r}. Use train, val, test or none.",
        )
    _unwrap(folders)

    columns: dict[str, Sequence[str]] = {}
    if roles := [entry for entry in said if "=" not in entry]:
        depth = max(map(len, folders))
        require(
            len(roles) <= depth and len(set(roles) - {"_"}) == len(roles) - roles.count("_"),
            f"{option(_KEY)} must name each of up to {depth} levels in {path} once, or be `_`.",
        )
        columns = {role: _take(folders) for role in roles}
        columns.pop("_", None)
        if "split" in columns:
            # A name that tells no side stays, and is refused as a split's value.
            told = {name: _side(name, sides) or name for name in set(columns["split"])}
            columns["split"] = [told[name] for name in columns["split"]]
    elif checks:
        if split := _take_split(path, folders, sides):
            columns["split"] = split
        columns |= _take_classes(path, folders, split or [""] * len(names))
    else:
        columns = _take_plainly(path, folders)
    return Layout(columns, _take_places(folders, columns.get("label", [""] * len(names))))


def _unwrap(folders: Folders) -> None:
    """Drops any top folders that hold all these images."""
    while len({tuple(parts[:1]) for parts in folders}) == 1 and folders[0]:
        _take(folders)


def _take(folders: Folders, depth: int = 0) -> list[str]:
    return [parts.pop(depth) if len(parts) > depth else "" for parts in folders]


def _side(name: str, said: dict[str, str]) -> str:
    if name in said:
        return said[name]
    found = side_in(name)
    return SIDES[found[0]] if found else ""


def _take_split(path: Path, folders: Folders, said: dict[str, str]) -> list[str] | None:
    """The first level that has a folder to train on and one to hold out."""
    for depth in range(max(map(len, folders))):
        below = defaultdict(set)
        for parts in folders:
            below[parts[depth] if len(parts) > depth else ""].update(parts[depth + 1 :])
        sides = {name: _side(name, said) for name in below}
        others = [name for name in below if not sides[name]]
        classes = set().union(*(below[name] for name in below if sides[name] == "train"))
        # Among many classes, one may be a train and another a test tube.
        plain = sum(name.lower() in SPLIT_NAMES or name in said for name in below)
        is_sure = (
            plain > 1
            or not others
            or any(below[x] & classes for x in below if sides[x] in SIDES[1:])
        )
        if len(set(sides.values()) - {""}) < 2 or not is_sure:
            continue
        # Images that have no class beside a split that has classes can change no score.
        doubtful = [
            name
            for name in others
            if len(classes) < 2 or below[name] & classes or len(below[name]) > 1
        ]
        require(
            not doubtful,
            f"{path} has {list_names([x or 'loose images' for x in doubtful])} beside its splits. "
            f"Move those into one, or give {option(_KEY, [f'{x}=none' for x in doubtful[:3]])}, "
            "with train, val or test in place of none.",
        )
        return [sides[name] for name in _take(folders, depth)]
    return None


def _take_classes(path: Path, folders: Folders, split: list[str]) -> dict[str, Sequence[str]]:
    """Each split may wrap its classes in folders of its own, or have no classes."""
    by_side = defaultdict(list)
    for parts, side in zip(folders, split, strict=True):
        by_side[side].append(list(parts))
    classes = set()
    for own in by_side.values():
        _unwrap(own)
        if len(level := {parts[0] for parts in own if parts}) > 1:
            _refuse_other_folders(path, own)
            _refuse_like_siblings(path, own)
            classes |= level
    labels = []
    for parts in folders:
        depth = next((i for i, part in enumerate(parts) if part in classes), len(parts))
        labels.append("".join(parts[depth : depth + 1]))
        del parts[: depth + 1]
    return {"label": labels} if classes else {}


def _refuse_other_folders(path: Path, folders: Folders) -> None:
    """Those beside `images` hold masks or the like, and one that holds the classes is a copy."""
    classes = {parts[0] for parts in folders if parts}
    below = {parts[1] for parts in folders if len(parts) > 1}
    others = {parts[0] for parts in folders if len(parts) > 1 and parts[1] in classes - {parts[0]}}
    for level in (classes, below):
        pictures = {name for name in level if is_named(_PICTURES, name)}
        others |= level - pictures if pictures else set()
    require(
        not others,
        f"In {path}, {list_names(sorted(others))} may hold masks or a copy, and no class. Give "
        f"{option(_KEY, [f'{x}=none' for x in sorted(others)[:5]])} to leave that out, or name the "
        f"levels from the top, as in {option(_KEY, ['label'])}.",
    )


def _refuse_like_siblings(path: Path, folders: Folders) -> None:
    """Folders that hold the same folders may be splits or sites, and no classes."""
    children = defaultdict(set)
    for parts in folders:
        if len(parts) > 1:
            children[parts[0]].add(parts[1])
    every = set().union(*children.values())
    shared = sum(map(len, children.values())) >= 1.6 * len(every)
    if len(every) < 2 or not shared or _are_serial(every):
        return
    first, second, *_ = sorted(children)
    raise InputError(
        f"In {path}, {first} and {second} hold the same folders, such as {min(every)}. If those "
        f"two are splits, give {option(_KEY, [f'{first}=train', f'{second}=test'])}. Otherwise "
        f"name the levels from the top, as in {option(_KEY, ['site', 'label'])}.",
    )


def _are_serial(names: Collection[str]) -> bool:
    """Such as patient_07, which each class may number from the start."""
    stems = {match[1] if (match := _SERIAL.fullmatch(name)) else None for name in names}
    return len(stems) == 1 and None not in stems and not is_named(CLASS_NAME, str(*stems))


def _take_plainly(path: Path, folders: Folders) -> dict[str, Sequence[str]]:
    columns: dict[str, Sequence[str]] = {}
    level = _take(folders)
    if sum(name.lower() in SPLIT_NAMES for name in set(level)) > 1:
        _unwrap(folders)
        columns["split"], level = level, _take(folders)
    return columns | ({"label": level} if len(set(level) - {""}) > 1 else {})


def _take_places(folders: Folders, above: Sequence[str]) -> dict[str, np.ndarray]:
    places: dict[str, np.ndarray] = {}
    while any(folders):
        level = _take(folders)
        above = [f"{top}/{name}" if name else "" for top, name in zip(above, level, strict=True)]
        if len(set(level) - {""}) > 1:
            count = len(set(level))
            is_numbered_anew = 2 * count <= len(set(above)) and count < _FEW_FOLDERS
            key = f"folder_{len(places) + 1}" if places else "folder"
            places[key] = np.array(above if is_numbered_anew else level)
    return places
