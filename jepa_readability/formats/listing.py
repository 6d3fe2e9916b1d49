"""The files in a folder or a zip, each once, with a word on any that are passed over."""

import collections
import functools
import io
import os
import posixpath
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from jepa_readability.runtime.errors import blaming, list_names, require, warn

Opener = Callable[[], IO[bytes]]


def list_files(path: Path) -> dict[str, Opener]:
    """By their paths inside `path`, in order, and less hidden ones."""
    found = dict(_in_folder(path) if path.is_dir() else _in_zip(path))
    hidden = {name for name in found if any(map(_is_hidden, name.split("/")))}
    for name in found.keys() - hidden:
        is_text = name.encode(errors="replace").decode() == name
        require(is_text, f"The name {name!a} in {path} is not UTF-8. Rename it.")
    # Operating systems leave the others everywhere.
    if own := sorted(x for x in hidden if not any(map(_is_litter, x.split("/")))):
        warn(f"Left out of {path}, as hidden: {len(own):,} files, such as {own[0]!a}.")
    return {name: found[name] for name in sorted(found.keys() - hidden)}


def _is_hidden(part: str) -> bool:
    return part.startswith((".", "__MACOSX"))


def _is_litter(part: str) -> bool:
    return part.startswith(("._", "__MACOSX", ".DS_Store", ".git", ".cache", ".ipynb_checkpoints"))


def _in_folder(root: Path) -> Iterator[tuple[str, Opener]]:
    """Links are followed last, so that a folder is known by its own name."""
    waiting, seen = collections.deque([""]), set()
    while waiting:
        prefix = waiting.popleft()
        folder = root / prefix
        if (real := folder.resolve()) in seen or (prefix and root.resolve().is_relative_to(real)):
            warn(f"Left out: {folder}, a link to a folder that is read already.")
            continue
        seen.add(real)
        if prefix and (folder / "format.json").is_file() and (folder / "settings").is_dir():
            warn(f"Left out: {folder}, which holds a study.")
            continue
        with os.scandir(folder) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                if entry.is_symlink() and not _is_hidden(entry.name):
                    is_whole = Path(entry.path).exists()
                    require(is_whole, f"{entry.path} links to nothing. Mend it, or take it out.")
                if not entry.is_dir():
                    yield prefix + entry.name, functools.partial(io.FileIO, entry.path)
                elif entry.is_symlink():
                    waiting.append(f"{prefix}{entry.name}/")
                else:
                    waiting.appendleft(f"{prefix}{entry.name}/")


def _in_zip(path: Path) -> Iterator[tuple[str, Opener]]:
    with blaming(f"Can't read {path}", "Get it again."):
        archive = zipfile.ZipFile(path)
    members = [x for x in archive.infolist() if not x.filename.endswith(("/", "\\"))]
    # From the root, which drops any ./ and ../ that a name begins with.
    names = [posixpath.normpath("/" + x.filename.replace("\\", "/")).lstrip("/") for x in members]
    twice = [name for name, count in collections.Counter(names).items() if count > 1]
    require(not twice, f"{path} holds {list_names(twice[:3])} twice. Make the zip again.")
    for name, member in zip(names, members, strict=True):
        yield name, functools.partial(archive.open, member)
