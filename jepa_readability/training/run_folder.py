"""What one seed keeps on disk: checkpoints, metrics, a lock, and a mark if it failed."""

import contextlib
import dataclasses
import json
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import filelock
import jax
import orbax.checkpoint as ocp
from flax import traverse_util

from jepa_readability.errors import InputError
from jepa_readability.files import read_json, write_json, write_text


@dataclasses.dataclass(frozen=True)
class RunFolder:
    path: Path

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the run for this process. The system frees the lock if the process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        # The short wait outlasts a look by `state`.
        lock = filelock.FileLock(self.path / "lock", timeout=0.5)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"Another process is training {self.path}. Wait for it.") from None
        try:
            yield
        finally:
            lock.release()

    def state(self) -> str:
        """`failed`, `running`, `stopped`, or `waiting` if nothing has been saved."""
        if self.failed_at() is not None:
            return "failed"
        if (self.path / "lock").exists():
            try:
                with filelock.FileLock(self.path / "lock", blocking=False):
                    pass
            except filelock.Timeout:
                return "running"
        return "stopped" if self.steps() else "waiting"

    def measurements(self, probe: str = "*") -> list[Path]:
        return sorted(self.path.glob(f"measurements/step*-{probe}-*.json"))

    def steps(self) -> list[int]:
        """The steps that have a checkpoint. Orbax gives one its name only once it is whole."""
        return sorted(int(p.name) for p in self.path.glob("checkpoints/*") if p.name.isdigit())

    def _checkpoint(self, step: int) -> Path:
        return (self.path / "checkpoints" / str(step)).absolute()

    def keep(self, steps: Collection[int] = ()) -> set[int]:
        """Adds to the steps whose checkpoints are never deleted, and returns them all."""
        record = self.path / "kept_steps.json"
        kept = set(read_json(record)) if record.exists() else set()
        if not kept.issuperset(steps):
            kept.update(steps)
            write_json(record, sorted(kept))
        return kept

    def save(self, step: int, state: Any) -> None:
        """Writes a checkpoint, then deletes all but the kept ones and the latest two."""
        if step in self.steps():
            return
        for leftover in self.path.glob("checkpoints/*tmp*"):
            shutil.rmtree(leftover)
        flat = {_names(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}
        try:
            with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as writer:
                writer.save(self._checkpoint(step), traverse_util.unflatten_dict(flat))
        except ValueError as error:  # How TensorStore reports a failed write.
            raise OSError(f"Can't write {self._checkpoint(step)}: {_gist(error)}") from error
        for old in set(self.steps()[:-2]) - self.keep():
            # Renamed first, so that a half-deleted checkpoint is never taken for a whole one.
            path = self._checkpoint(old)
            shutil.rmtree(path.rename(path.with_suffix(".tmp")))

    def restore(self, step: int) -> dict:
        """A checkpoint, as nested dictionaries of host arrays."""
        try:
            with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as reader:
                return reader.restore(self._checkpoint(step))
        except Exception as error:  # Orbax and TensorStore raise many kinds, the base one too.
            raise InputError(
                f"The checkpoint {self._checkpoint(step)} is damaged ({_gist(error)}). "
                "Restore it, or delete that folder to go on from the checkpoint before it."
            ) from error

    def restore_like(self, step: int, template: Any) -> Any:
        """A checkpoint, in the structure of the state that was saved."""
        flat = traverse_util.flatten_dict(self.restore(step))
        return jax.tree.map_with_path(lambda path, _: flat[_names(path)], template)

    def metrics(self) -> list[dict]:
        """The logged rows, less a last one that is still being written."""
        path = self.path / "metrics.jsonl"
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        try:
            return [json.loads(line) for line in lines]
        except ValueError as error:
            raise InputError(f"{path} is damaged ({error}). Restore it, or delete it.") from error

    def log(self, rows: list[dict]) -> None:
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(_lines(rows))

    def rewind_metrics(self, step: int) -> None:
        """Forgets the rows after `step`, which a resumed run is about to log again."""
        rows = [row for row in self.metrics() if row["step"] <= step]
        write_text(self.path / "metrics.jsonl", _lines(rows))

    def failed_at(self) -> int | None:
        """The step at which the loss stopped being finite, if it did."""
        path = self.path / "failed.json"
        return read_json(path)["step"] if path.exists() else None

    def mark_failed(self, step: int) -> None:
        write_json(self.path / "failed.json", {"step": step, "cause": "The loss is not finite."})


def _names(path: tuple) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _lines(rows: list[dict]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def _gist(error: Exception) -> str:
    """The last link in TensorStore's chain of causes."""
    return str(error).partition("\n")[0].partition(" [")[0].rpartition(": ")[2][:200]
