"""Atomic writes, so that a crash or a full disk leaves the old version whole, and locks."""

import contextlib
import glob
import json
import os
import platform
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import filelock

from jepa_readability.runtime.errors import InputError, require, type_name


def local_path(path: str | os.PathLike) -> Path:
    """`path` with `~` expanded. URLs are refused, since `Path` would make a folder named `gs:`."""
    is_path = isinstance(path, str | os.PathLike)
    require(is_path, f"A path must be text or a Path, not {type_name(path)}.")
    require(
        "://" not in str(path),
        f"{path} is a URL, and only local paths work. Mount the bucket, or copy the files.",
    )
    return Path(path).expanduser()


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Makes a failed write name `path`. By itself it names no file, or a temporary one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is complete."""
    require(not path.is_dir(), f"{path} is a folder; name a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    stem = f".{path.name}.{platform.node()}."
    for leftover in path.parent.glob(f"{glob.escape(stem)}[0-9]*.partial"):
        try:
            os.kill(int(leftover.name.removeprefix(stem).partition("-")[0]), 0)
        except ProcessLookupError:  # Its writer was killed.
            leftover.unlink(missing_ok=True)
        except (PermissionError, ValueError):
            continue
    partial = path.with_name(f"{stem}{os.getpid()}-{uuid.uuid4().hex[:8]}.partial")
    with naming(path):
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def require_room(folder: Path, size: int) -> None:
    """Raises `OSError` unless `size` bytes can be written. Only trying meets a quota too."""
    with naming(folder), tempfile.TemporaryFile(dir=folder) as file:
        file.write(bytes(size))
        file.flush()
        os.fsync(file.fileno())


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def read_json(path: Path, remedy: str = "Restore it.", kind: type = object) -> Any:
    """The value in `path`, which must be a `kind`. Only the caller knows a harmless `remedy`."""
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error}). {remedy}") from error
    require(isinstance(value, kind), f"{path} is damaged (it holds no {kind.__name__}). {remedy}")
    return value


@contextlib.contextmanager
def locked(path: Path, seconds: float, activity: str) -> Iterator[None]:
    """Holds the lock at `path`, having waited up to `seconds` for another holder's `activity`.

    The system frees a lock when its process dies, if the file system has `flock`.
    """
    try:
        lock = filelock.FileLock(path, timeout=seconds).acquire()
    except filelock.Timeout:
        raise InputError(
            f"Another process is {activity} {path.parent}. Wait for it. If it is dead, which a "
            f"file system without flock can't tell from another host, delete {path}"
        ) from None
    with lock:
        yield


def is_locked(path: Path) -> bool:
    """Whether a process holds the lock. The right to read it is enough."""
    if not path.exists():
        return False
    try:
        import fcntl

        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except (ImportError, OSError):  # Without flock, only trying to take it tells.
        with contextlib.suppress(OSError), filelock.FileLock(path, blocking=False):
            return False
        return True
    return False
