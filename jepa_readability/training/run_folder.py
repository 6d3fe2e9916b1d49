"""What one seed keeps on disk: checkpoints, metrics, a lock, and a mark if it failed.

Only reading or writing a checkpoint imports JAX, so that `status` answers at once.
"""

import contextlib
import dataclasses
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from jepa_readability.runtime.errors import require
from jepa_readability.runtime.files import (
    is_locked,
    locked,
    naming,
    read_json,
    write_json,
    write_text,
)
from jepa_readability.runtime.options import option

MEASURED = "measured.json"  # A graph run's one measurement.


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """`guard` is called once the run is locked, and may refuse to let it train."""

    path: Path
    guard: Callable[[], None] = dataclasses.field(default=lambda: None, compare=False, repr=False)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the run for this process."""
        self.path.mkdir(parents=True, exist_ok=True)
        # The short wait outlasts a look by `state`.
        with locked(self.path / "lock", 0.5, "training"):
            self.guard()
            yield

    def state(self) -> str:
        """`failed`, `running`, `stopped`, or `waiting` if nothing has been saved."""
        if self.failed_at() is not None:
            return "failed"
        if is_locked(self.path / "lock"):
            return "running"
        return "stopped" if self.steps() else "waiting"

    def measured(self) -> int:
        """How many measurements the run holds."""
        return len(self.measurements()) + (self.path / MEASURED).exists()

    def measurements(self, probe: str = "*") -> list[Path]:
        return sorted(self.path.glob(f"measurements/step*-{probe}-*.json"))

    def steps(self) -> list[int]:
        """The steps that have a checkpoint. One gets its name only once it is whole."""
        return sorted(int(p.name) for p in self.path.glob("checkpoints/*") if p.name.isdecimal())

    def _checkpoint(self, step: int) -> Path:
        return (self.path / "checkpoints" / str(step)).absolute()

    def keep(self, steps: Collection[int] = ()) -> set[int]:
        """Adds to the steps whose checkpoints are never deleted, and returns them all."""
        record = self.path / "kept_steps.json"
        # Without the record, any checkpoint may have been one to keep.
        remedy = "Delete it, and every checkpoint that is there now will be kept."
        listed = read_json(record, remedy, list) if record.exists() else self.steps()
        require(all(type(step) is int for step in listed), f"{record} must list steps. {remedy}")
        kept = set(listed)
        if not (record.exists() and kept.issuperset(steps)):
            kept.update(steps)
            write_json(record, sorted(kept))
        return kept

    def save(self, step: int, state: Any) -> None:
        """Writes a checkpoint, then deletes all but the kept ones and the latest two."""
        from jepa_readability.training import checkpoints

        if step in self.steps():
            return
        for leftover in self.path.glob("checkpoints/*tmp*"):
            shutil.rmtree(leftover)
        kept, partial = self.keep(), self._checkpoint(step).with_suffix(".tmp")
        with naming(self._metrics), self._metrics.open("a") as file:
            os.fsync(file.fileno())  # So that a power cut leaves no checkpoint without its rows.
        checkpoints.write(partial, state)
        if not self.steps():  # What keeps one checkpoint from being read would keep all.
            checkpoints.read(partial, "can't be read back", f"Choose another {option('workdir')}.")
        partial.rename(self._checkpoint(step))
        for old in set(self.steps()[:-2]) - kept:
            # Renamed first, so that a half-deleted checkpoint is never taken for a whole one.
            path = self._checkpoint(old)
            shutil.rmtree(path.rename(path.with_suffix(".tmp")))

    def restore(self, step: int) -> dict:
        """A checkpoint, as nested dictionaries of host arrays."""
        from jepa_readability.training import checkpoints

        require(
            step in self.steps(),
            f"The checkpoint {self._checkpoint(step)} is missing. Restore it, or delete "
            f"{self.path} to train that seed anew.",
        )
        remedy = "Restore it, or delete that folder to go on from the checkpoint before it."
        return checkpoints.read(self._checkpoint(step), "is damaged", remedy)

    def restore_like(self, step: int, template: Any) -> Any:
        """A checkpoint, in the structure of the state that was saved."""
        from jepa_readability.training import checkpoints

        return checkpoints.shaped_like(self.restore(step), template)

    @property
    def _metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    def metrics(self) -> list[dict]:
        """The logged rows, less a last one that is still being written."""
        *lines, last = self._metrics.read_bytes().split(b"\n") if self._metrics.exists() else [b""]
        for number, line in enumerate(lines, 1):
            remedy = "Restore the file, or delete that line."
            whole = _row(line) or not line.strip()
            require(whole, f"Line {number} of {self._metrics} is damaged. {remedy}")
        return list(filter(None, map(_row, [*lines, last])))

    def log(self, rows: list[dict]) -> None:
        with naming(self._metrics), self._metrics.open("a") as file:
            file.write(_lines(rows))

    def rewind_metrics(self, step: int) -> None:
        """Forgets the rows after `step`, which a resumed run is about to log again."""
        write_text(self._metrics, _lines(row for row in self.metrics() if row["step"] <= step))

    def failed_at(self) -> int | None:
        """The step at which the loss stopped being finite, if it did."""
        path, remedy = self.path / "failed.json", "Delete it, and that seed is tried again."
        if not path.exists():
            return None
        step = read_json(path, remedy, dict).get("step")
        require(isinstance(step, int), f"{path} names no step. {remedy}")
        return step

    def mark_failed(self, step: int) -> None:
        write_json(self.path / "failed.json", {"step": step, "cause": "The loss is not finite."})


def _row(line: bytes) -> dict | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def _lines(rows: Iterable[dict]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)
