"""A run's `metrics.jsonl`: a row per logged step, and a row wherever some were lost."""

import itertools
import json
import os
from pathlib import Path

from jepa_readability.runtime.errors import require
from jepa_readability.runtime.files import naming, write_text

_LOST = "rows_lost_after"


def read(path: Path) -> list[dict]:
    """The rows, less a last one that is half written."""
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    rows = []
    for number, line in enumerate(lines, 1):
        row = _parse(line)
        require(
            row or not line.strip() or number == len(lines),
            f"Line {number} of {path} is damaged. Restore the file, or delete that line.",
        )
        rows += [row] if row else []
    return rows


def _parse(line: bytes) -> dict | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def append(path: Path, rows: list[dict]) -> None:
    with naming(path), path.open("a") as file:
        file.write(_lines(rows))


def flush(path: Path) -> None:
    """Puts the rows on the disk, so that a power cut leaves no checkpoint without them."""
    with naming(path), path.open("a") as file:
        os.fsync(file.fileno())


def last_step(rows: list[dict]) -> int:
    return rows[-1]["step"] if rows else -1


def rewind(path: Path, step: int, logged: int | None) -> None:
    """Drops the rows after `step`, and marks any loss, which later rows would hide."""
    rows = [row for row in read(path) if row["step"] <= step]
    if _cut_short(rows, step, logged):
        rows.append({"step": step, _LOST: last_step(rows)})
    write_text(path, _lines(rows))


def losses(path: Path, step: int, logged: int | None) -> list[tuple[int, int]]:
    """The first and last step of each range whose rows are gone.

    Args:
      path: the file.
      step: of the latest checkpoint.
      logged: the last step that had a row when it was saved, if that was recorded.
    """
    rows = read(path)
    spans = [(row[_LOST] + 1, row["step"]) for row in rows if _LOST in row]
    return spans + ([(last_step(rows) + 1, step)] if _cut_short(rows, step, logged) else [])


def _cut_short(rows: list[dict], step: int, logged: int | None) -> bool:
    if logged is not None:
        return last_step(rows) < logged
    # Release 0.1.0 kept no record, but it logged step 1, and then at regular intervals.
    steps = [0, *(row["step"] for row in rows if row["step"] > 1)]
    interval = max((b - a for a, b in itertools.pairwise(steps)), default=step)
    return last_step(rows) < (max(step - interval + 1, 1) if step > 0 else -1)


def _lines(rows: list[dict]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)
