"""Writes a report's files into a folder that may hold other people's too."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from jepa_readability.runtime.errors import require
from jepa_readability.runtime.files import read_json, write_bytes, write_json

_RECORD = ".written.json"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def write_own(folder: Path, files: Mapping[str, bytes], remedy: str) -> None:
    """Puts `files`, by relative path, in place of those that the last call wrote to `folder`.

    A file counts as ours only while it is as we wrote it. If any other is in the way, nothing is
    written.
    """
    record = folder / _RECORD
    known = (
        read_json(record, "Delete it, with the files beside it.", list) if record.exists() else []
    )
    ours = {
        name
        for name, digest in known
        if (folder / name).is_file() and _digest((folder / name).read_bytes()) == digest
    }
    taken = [name for name in files if name not in ours and os.path.lexists(folder / name)]
    homes = dict.fromkeys(home for name in files for home in Path(name).parents)
    blocked = [folder / home for home in homes if (folder / home).is_file()]
    require(not blocked, f"{', '.join(map(str, blocked))} is a file, not a folder. {remedy}")
    require(
        not taken,
        f"{folder} has someone else's or an edited {', '.join(taken[:3])}, which a report would "
        f"write over. {remedy}",
    )
    if not (files or known):
        return
    new = [[name, _digest(data)] for name, data in files.items()]
    write_json(record, known + new)  # Both, in case this is cut short.
    for name, data in files.items():
        write_bytes(folder / name, data)
    for name in ours - files.keys():
        if (folder / name).resolve().is_relative_to(folder.resolve()):
            (folder / name).unlink()
    write_json(record, new)
