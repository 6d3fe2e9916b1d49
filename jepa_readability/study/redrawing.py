"""Drawing a study's page takes seconds, so `run` does it only if something has changed."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from jepa_readability.runtime.errors import warn
from jepa_readability.runtime.files import write_bytes
from jepa_readability.study.kinds import write_report
from jepa_readability.training.workdir import Workdir

_SOURCES = ("*.json", "data.txt", "examples.npz", "settings/**/*")
_DRAWN = ("report.html", "results.csv", "figures/*", "tables/*")
_TEXT = (".json", ".jsonl", ".txt")


def update_report(folder: Workdir) -> None:
    stamp = folder.path / ".drawn"
    installed = str(Path(__file__).stat().st_mtime_ns).encode()  # An upgrade may draw otherwise.
    # The sources are read first, since another shard may add to them meanwhile.
    basis = installed + _digest(folder.path, _SOURCES)
    if stamp.is_file() and stamp.read_bytes() == basis + _digest(folder.path, _DRAWN):
        warn(*folder.truncated_logs())
    else:
        write_report(folder.path)
        write_bytes(stamp, basis + _digest(folder.path, _DRAWN))


def _digest(folder: Path, patterns: Sequence[str]) -> bytes:
    """Of the folder's name, and of the files' names and text, or else their sizes."""
    digest = hashlib.sha256(os.fsencode(folder.resolve().name))
    for path in sorted(path for pattern in patterns for path in folder.glob(pattern)):
        try:
            state = path.read_bytes() if path.suffix in _TEXT else b"%d" % path.stat().st_size
        except OSError:  # Another shard has just removed it.
            continue
        digest.update(os.fsencode(path.relative_to(folder)) + state)
    return digest.hexdigest().encode()
