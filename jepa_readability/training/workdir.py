"""The layout of a study's folder, which `docs/folders.md` describes."""

import dataclasses
import importlib.metadata
import os
import platform
import tempfile
from pathlib import Path
from typing import Any

import jax

from jepa_readability.errors import InputError, require
from jepa_readability.files import local_path, read_json, write_json
from jepa_readability.training.run_folder import RunFolder

FORMAT = 1
_LIBRARIES = ("jepa_readability", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


@dataclasses.dataclass(frozen=True)
class Workdir:
    path: Path

    @classmethod
    def create(cls, path: str | os.PathLike) -> "Workdir":
        """Opens a folder for writing, and makes it if need be."""
        folder = local_path(path)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise InputError(
                f"Can't write to the folder {folder} ({error.strerror}). Choose another --workdir."
            ) from error
        if not (folder / "format.json").exists():
            taken = [name for name in ("results.csv", "report.html") if (folder / name).exists()]
            require(
                not taken, f"{folder} has someone else's {' and '.join(taken)}. Choose another."
            )
            write_json(folder / "format.json", {"format": FORMAT})
        return cls.open(folder)

    @classmethod
    def open(cls, path: str | os.PathLike) -> "Workdir":
        folder = local_path(path)
        marker = folder / "format.json"
        require(marker.is_file(), f"{folder} is not a study's folder. Name a --workdir of `run`.")
        found = read_json(marker)["format"]
        require(
            found <= FORMAT,
            f"{folder} has format {found}, and this release reads up to {FORMAT}. Upgrade it.",
        )
        return cls(folder)

    def setting(self, name: str) -> Path:
        return self.path / "settings" / name

    def run(self, setting: str, seed: int) -> RunFolder:
        return RunFolder(self.setting(setting) / f"seed{seed}")

    def configs(self) -> dict[str, dict]:
        """The resolved config of every setting here, by name."""
        paths = sorted(self.path.glob("settings/*/config.json"))
        return {path.parent.name: read_json(path) for path in paths}

    def runs(self, setting: str) -> dict[int, RunFolder]:
        seeds = [p.name.removeprefix("seed") for p in self.setting(setting).glob("seed*")]
        return {s: self.run(setting, s) for s in sorted(int(s) for s in seeds if s.isdigit())}

    def record_versions(self, **details: Any) -> None:
        """Adds this software and hardware, with `details`, to those that have worked here."""
        entry = {
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in _LIBRARIES},
            "devices": f"{jax.local_device_count()} × {jax.local_devices()[0].device_kind}",
            **details,
        }
        path = self.path / "versions.json"
        entries = read_json(path) if path.exists() else []
        if entry not in entries:
            write_json(path, [*entries, entry])
