"""The configs that a folder remembers, and whether today's agree with them.

A key that a stored config lacks is newer than that config, and has its `implied` value there.
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jepa_readability.errors import require
from jepa_readability.files import read_json, write_json
from jepa_readability.training import RunFolder
from jepa_readability.training.workdir import Workdir

Record = Mapping[str, Any]


def changes(stored: Record, record: Record, implied: Record) -> list[str]:
    """A phrase for each key whose value in `record` is not the stored one."""
    old, new = (json.loads(json.dumps({**implied, **side})) for side in (stored, record))
    return [
        f"{key} was {old.get(key)} and is now {new.get(key)}"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
    ]


def check_unchanged(path: Path, record: Record, implied: Record, remedy: str) -> None:
    """Refuses a `record` that differs from the one stored at `path`, if there is one."""
    if not path.exists():
        return
    stored = read_json(path, "Restore it, or use a new --workdir.", dict)
    found = changes(stored, record, implied)
    more = f"; and {len(found) - 5} more" if len(found) > 5 else ""
    require(not found, f"{path} holds another config: {'; '.join(found[:5])}{more}. {remedy}")


def store(path: Path, record: Record, implied: Record) -> None:
    """Writes `record`, unless the stored one means the same."""
    if not _is_stored(path, record, implied):
        write_json(path, record)


def _is_stored(path: Path, record: Record, implied: Record) -> bool:
    """For a record that either agrees with the work in the folder, or has none resting on it."""
    return path.exists() and not changes(read_json(path, "Delete it.", dict), record, implied)


def store_config(folder: Workdir, name: str, config: Record, implied: Record) -> None:
    """Stores a setting's config. Another in its place has no work, but may have logged losses."""
    path = folder.setting(name) / "config.json"
    if not _is_stored(path, config, implied):
        for metrics in path.parent.glob("seed*/metrics.jsonl"):
            metrics.unlink()
        write_json(path, config)


def guarded(folder: Workdir, name: str, seed: int, confirm: Callable[[], None]) -> RunFolder:
    """A run that calls `confirm` once it is locked, after which no process changes its config."""

    def guard() -> None:
        with folder.locked():
            confirm()

    return RunFolder(folder.run(name, seed).path, guard)


def completed(stored: Record, implied: Record) -> dict[str, Any]:
    """`stored`, with the keys that its sections have gained since it was written."""
    sections = {key.partition(".")[0] for key in stored}
    gained = {k: v for k, v in implied.items() if k.partition(".")[0] in sections}
    return {**stored, **{k: v for k, v in gained.items() if k not in stored}}


def complete_configs(folder: Workdir, implied: Record) -> None:
    """Spells out the implied keys, so that a report can set old settings beside new ones."""
    for name, stored in folder.configs().items():
        home, whole = folder.setting(name), completed(stored, implied)
        # An unfinished probe is found by a digest of the stored config.
        if whole != stored and not any(home.glob("seed*/measurements/*.npz")):
            write_json(home / "config.json", whole)
