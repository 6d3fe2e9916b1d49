"""A copy of the metrics for TensorBoard."""

import contextlib
from pathlib import Path
from typing import Any


class TensorBoard(contextlib.ExitStack):
    """One writer per folder, opened at its first row and closed with this context."""

    def __init__(self) -> None:
        super().__init__()
        self._writers: dict[Path, Any] = {}

    def write(self, folder: Path, rows: list[dict]) -> None:
        from tensorboardX import SummaryWriter

        for row in rows:
            if folder not in self._writers:
                # Purging hides what an earlier process logged after its last checkpoint.
                writer = SummaryWriter(str(folder), purge_step=row["step"])
                self._writers[folder] = self.enter_context(writer)
            for key, value in row.items():
                if isinstance(value, float):
                    self._writers[folder].add_scalar(key, value, row["step"])
