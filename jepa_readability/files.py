"""Writing files so that a crash or a full disk leaves the old version whole."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from jepa_readability.errors import InputError, require


def local_path(path: str | os.PathLike) -> Path:
    """`path` with `~` expanded. URLs are refused, since `Path` would make a folder named `gs:`."""
    require(
        "://" not in str(path),
        f"{path} is a URL, and only local paths work. Mount the bucket, or copy the files.",
    )
    return Path(path).expanduser()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is complete."""
    require(not path.is_dir(), f"{path} is a folder; name a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Restore it, or delete it.") from error
