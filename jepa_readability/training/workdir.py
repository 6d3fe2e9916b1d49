"""The layout of a study's folder, which `docs/reference/folders.md` describes."""

import contextlib
import dataclasses
import importlib.metadata
import os
import platform
import re
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from jepa_readability.runtime.errors import InputError, require
from jepa_readability.runtime.files import local_path, locked, read_json, write_json
from jepa_readability.runtime.options import option
from jepa_readability.training import migrate
from jepa_readability.training.run_folder import RunFolder

FORMAT = 1
CLASSIFICATION = "classification.json"
_OURS = ("results.csv", "report.html", "versions.json", "examples.npz", "figures", "settings")
_LIBRARIES = ("jepa_readability", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
_FIX_FORMAT = (
    f'Restore it, or write {{"format": {FORMAT}}} in it if no later release worked here, with '
    f'"defaults": {migrate.CURRENT_RULES.number} if this one began the study, or 2 if the last did.'
)


@dataclasses.dataclass(frozen=True)
class Workdir:
    path: Path

    @classmethod
    def peek(cls, path: str | os.PathLike, adopted: Collection[str] = ()) -> "Workdir":
        """A study's folder, or one that could become it with no file lost. Nothing is written."""
        folder = local_path(path)
        # Orbax reads a checkpoint's path as a pattern, and a job's script would run a second line.
        whole = str(folder.absolute())
        require(
            not re.search(r"[\[*?\x00-\x1f\x7f]", whole),
            f"A study's path can't hold [, *, ? or a control character, as {whole!r} does. Choose "
            f"another {option('workdir')}, or rename the folder.",
        )
        # Listed before the marker is sought, since another process may be making the study now.
        names = (*_OURS, *migrate.GRAPH_FILES, CLASSIFICATION)
        taken = [n for n in names if n not in adopted and _in_use(folder / n)]
        if (folder / "format.json").exists() or _has_runs(folder):
            return cls.open(folder)
        require(
            not taken,
            f"{folder} has someone else's {' and '.join(taken)}, which a study would write over. "
            f"Choose another {option('workdir')}.",
        )
        return cls(folder)

    @classmethod
    def create(cls, path: str | os.PathLike, adopted: Collection[str] = ()) -> "Workdir":
        """Opens a folder for writing, and makes it if need be. It may hold `adopted` files."""
        folder = cls.peek(path, adopted).path
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise InputError(
                f"Can't write to the folder {folder} ({error.strerror}). Choose another "
                f"{option('workdir')}."
            ) from error
        if not (folder / "format.json").exists():
            write_json(folder / "format.json", {"format": FORMAT})
        return cls(folder)

    @classmethod
    def open(cls, path: str | os.PathLike) -> "Workdir":
        folder = local_path(path)
        marker = folder / "format.json"
        has_runs = _has_runs(folder)
        require(
            marker.is_file() or has_runs,
            f"{folder} is not a study's folder. Name a {option('workdir')} of `run` or `graph`.",
        )
        require(marker.is_file(), f"{folder} holds a study, but no format.json. {_FIX_FORMAT}")
        remedy = _FIX_FORMAT if has_runs else "If it is your own, choose another folder."
        version = read_json(marker, remedy, dict).get("format")
        require(type(version) is int, f"{marker} names no format of a study. {remedy}")
        require(
            version <= FORMAT,
            f"{folder} has format {version}, and this release reads up to {FORMAT}. Upgrade it.",
        )
        return cls(folder)

    def locked(self) -> contextlib.AbstractContextManager:
        """Makes a check of the stored configs, and the write that rests on it, one step."""
        return locked(self.path / ".lock", 60, "writing to")

    def kind(self) -> str | None:
        """The kind of study, or None while the folder holds none."""
        marker = self.path / "format.json"
        stored = read_json(marker).get("kind") if marker.exists() else None
        return stored or migrate.kind(self.path, self.configs().values())

    def rules(self) -> migrate.Rules:
        """Those under which this study was begun, or today's if it hasn't been."""
        marker = self.path / "format.json"
        begun = marker.is_file() and any(self.path.glob("settings/*/config.json"))
        if not begun:
            return migrate.CURRENT_RULES
        number = read_json(marker, _FIX_FORMAT, dict).get("defaults", migrate.FIRST_RULES.number)
        return next((x for x in migrate.RULES if x.number == number), migrate.CURRENT_RULES)

    def set_kind(self, kind: str) -> None:
        rules = self.rules()
        defaults = {} if rules == migrate.FIRST_RULES else {"defaults": rules.number}
        write_json(self.path / "format.json", {"format": FORMAT, "kind": kind, **defaults})

    def setting(self, name: str) -> Path:
        return self.path / "settings" / name

    def training_images(self, setting: str) -> Path:
        """The file of their hashes, of 8 bytes each."""
        return self.setting(setting) / "trained_on.bin"

    def run(self, setting: str, seed: int) -> RunFolder:
        return RunFolder(self.setting(setting) / f"seed{seed}")

    def runs(self, setting: str) -> dict[int, RunFolder]:
        seeds = [p.name.removeprefix("seed") for p in self.setting(setting).glob("seed*")]
        return {s: self.run(setting, s) for s in sorted(int(s) for s in seeds if s.isdecimal())}

    def all_runs(self) -> list[tuple[str, int, RunFolder]]:
        """Each run, after its setting's name and its seed."""
        return [(name, *entry) for name in self.configs() for entry in self.runs(name).items()]

    def has_work(self, setting: str) -> bool:
        """Whether anything rests on the setting's config, which is then fixed."""
        runs = self.runs(setting).values()
        return any(run.measured() or run.state() != "waiting" for run in runs)

    def config(self, setting: str) -> dict | None:
        """The setting's resolved config, or None if it has neither that nor any work."""
        home = self.setting(setting)
        path = home / "config.json"
        remedy = f"Restore it, or move {home} out of the study, to start that setting anew."
        if path.exists() or not self.has_work(setting):
            return migrate.config(read_json(path, remedy, dict)) if path.exists() else None
        raise InputError(f"{path} is missing, so nothing says what made its results. {remedy}")

    def configs(self) -> dict[str, dict]:
        """The resolved config of every setting here, by name."""
        names = sorted(path.name for path in self.path.glob("settings/*/"))
        return {name: config for name in names if (config := self.config(name)) is not None}

    def failures(self) -> list[str]:
        """A sentence for each run whose loss stopped being finite."""
        return [
            f"{name}, seed {seed}, failed: its loss was not finite at step {run.failed_at()}."
            for name, seed, run in self.all_runs()
            if run.failed_at() is not None
        ]

    def truncated_logs(self) -> list[str]:
        """A warning for each finished run whose metrics end before its last step."""
        return [
            f"{(run.path / 'metrics.jsonl').relative_to(self.path)} is truncated, so its curves "
            f"end before step {end}. No score depends on it."
            for name, config in self.configs().items()
            for run in self.runs(name).values()
            if (end := config.get("train.steps")) in run.steps()
            and all(row["step"] < end for row in run.metrics())
        ]

    def versions(self) -> list[dict]:
        """The software and hardware that have worked here."""
        path, remedy = self.path / "versions.json", "Restore it, or delete it: no score needs it."
        return read_json(path, remedy, list) if path.exists() else []

    def record_versions(self, **details: Any) -> None:
        """Adds this software, with `details` such as the hardware, to `versions`."""
        entry = {
            "python": platform.python_version(),
            **{name: _version(name) for name in _LIBRARIES},
            **details,
        }
        if entry not in (entries := self.versions()):
            write_json(self.path / "versions.json", [*entries, entry])


def _version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:  # As when a clone is run in place.
        return "not installed"


def _has_runs(folder: Path) -> bool:
    return any(folder.glob("settings/*/seed[0-9]*/"))


def _in_use(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() and not path.suffix else os.path.lexists(path)
