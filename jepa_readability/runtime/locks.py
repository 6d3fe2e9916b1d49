"""Locks on files. The system frees one when its process dies, if the file system has `flock`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from jepa_readability.runtime.errors import InputError


@contextlib.contextmanager
def holding(path: Path, seconds: float, activity: str) -> Iterator[None]:
    """Holds the lock at `path`, having waited up to `seconds` for another holder's `activity`."""
    try:
        lock = filelock.FileLock(path, timeout=seconds).acquire()
    except filelock.Timeout:
        raise InputError(
            f"Another process is {activity} {path.parent}. Wait for it. If it is dead, which a "
            f"file system without flock can't tell from another host, delete {path}"
        ) from None
    with lock:
        yield


def is_held(path: Path) -> bool:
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
