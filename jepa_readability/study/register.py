"""Ties a folder's work to the configs that made it, so that nothing is filed under another.

A key that a stored config lacks is newer than that config, and has its `implied` value there.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from jepa_readability.probes.protocol import Evaluator
from jepa_readability.runtime import devices
from jepa_readability.runtime.config import Keys, flatten
from jepa_readability.runtime.errors import require
from jepa_readability.runtime.files import read_json, write_bytes, write_json
from jepa_readability.runtime.options import option
from jepa_readability.runtime.user_code import is_kept, keep_source, kept_source
from jepa_readability.study.kinds import require_kind
from jepa_readability.study.setting import Setting
from jepa_readability.study.sweep import Sweep
from jepa_readability.training import migrate
from jepa_readability.training.run_folder import RunFolder
from jepa_readability.training.workdir import Workdir


def check(folder: Workdir, sweep: Sweep, measures: bool, stop_at: int | None = None) -> None:
    """Refuses a sweep that disagrees with the folder's work, or asks for what it has passed."""
    require_kind(folder, sweep.settings[0].kind)
    for setting in sweep.settings:
        runs = folder.runs(setting.name)
        if folder.has_work(setting.name):
            _check_config(folder, setting, f"Use a new {option('workdir')}.")
        for probe in setting.evaluators if measures else ():
            if any(run.measurements(probe.name) for run in runs.values()):
                _check_method(folder, setting, probe)
        for seed in runs.keys() & sweep.seeds if measures else ():
            _check_steps(setting, runs[seed], stop_at)


def register(
    workdir: str | os.PathLike, sweep: Sweep, measures: bool, stop_at: int | None = None
) -> Workdir:
    """Stores the sweep's configs, and makes a folder for each run, which `status` then lists."""
    folder, first = Workdir.create(workdir), sweep.settings[0]
    implied = first.implied()
    with folder.locked():
        check(folder, sweep, measures, stop_at)
        folder.set_kind(first.kind)
        preset = {"preset": sweep.preset} if sweep.preset else {}
        folder.record_versions(devices=devices.describe(), **preset, plan=dict(first.config.plan))
        for setting, seeds in sweep.share():
            home, identity = folder.setting(setting.name), _identity(folder, setting)
            for role, name in setting.user_code.items():
                keep_source(role, name, home, identity)
            if _changes(home / "config.json", identity, implied, "Delete it.") != []:
                # The config in its place has no work, but may have logged losses.
                for metrics in home.glob("seed*/metrics.jsonl"):
                    metrics.unlink()
                write_json(home / "config.json", identity)
            stored = read_json(home / "config.json")
            if (updated := migrate.with_later_digests(stored, identity)) != stored:
                write_json(home / "config.json", updated)
            if hashes := setting.training_images:
                write_bytes(folder.training_images(setting.name), hashes)
            for probe in setting.evaluators if measures else ():
                path, method = _method(folder, setting, probe)
                if _changes(path, method, implied, "Delete it.") != []:
                    write_json(path, method)
            for seed in seeds:
                folder.run(setting.name, seed).path.mkdir(exist_ok=True)
        # Implied keys are spelt out, so that a report can set old settings beside new ones.
        for name, stored in folder.configs().items():
            home, whole = folder.setting(name), migrate.completed(stored, implied)
            # An unfinished probe is found by a digest of the stored config.
            if whole != stored and not any(home.glob("seed*/measurements/*.npz")):
                write_json(home / "config.json", whole)
    return folder


def confirm(folder: Workdir, setting: Setting, *evaluators: Evaluator) -> None:
    """A config with no work yet can be replaced, so another process may have done that since."""
    remedy = f"It has changed during this work. Use a new {option('workdir')}."
    _check_config(folder, setting, remedy)
    for evaluator in evaluators:
        check_unchanged(*_method(folder, setting, evaluator), setting.implied(), remedy)


def guarded_run(folder: Workdir, setting: Setting, seed: int) -> RunFolder:
    """A run that can be locked for training only while the stored config is the setting's."""

    def guard() -> None:
        with folder.locked():
            confirm(folder, setting)

    return RunFolder(folder.run(setting.name, seed).path, guard)


def check_unchanged(path: Path, record: Mapping, implied: Keys, remedy: str) -> None:
    """Refuses a `record` that differs from the one stored at `path`, if there is one."""
    changes = (
        _changes(path, record, implied, f"Restore it, or use a new {option('workdir')}.") or []
    )
    more = f"; and {len(changes) - 5} more" if len(changes) > 5 else ""
    require(not changes, f"{path} holds another config: {'; '.join(changes[:5])}{more}. {remedy}")


def _changes(path: Path, record: Mapping, implied: Keys, if_damaged: str) -> list[str] | None:
    """A phrase for each key whose value is not the stored one, or None if nothing is stored."""
    if not path.exists():
        return None
    sides = migrate.config(read_json(path, if_damaged, dict)), record
    old, new = (json.loads(json.dumps({**implied, **side})) for side in sides)
    old = migrate.with_later_digests(old, new)
    keys = (key for key in sorted(old.keys() | new.keys()) if old.get(key) != new.get(key))
    return [f"{key} was {old.get(key)} and is now {new.get(key)}" for key in keys]


def _identity(folder: Workdir, setting: Setting) -> Keys:
    """With the stored source's hash, if one's own code differs from that in comments alone."""
    identity, home = setting.identity, folder.setting(setting.name)
    stored = folder.config(setting.name) or {}
    for role, name in setting.user_code.items():
        if is_kept(role, name, home, stored):
            identity[f"{role}_source"] = stored[f"{role}_source"]
    return identity


def _method(folder: Workdir, setting: Setting, probe: Evaluator) -> tuple[Path, Keys]:
    return folder.setting(setting.name) / f"{probe.name}.json", flatten(probe.config, "probe.")


def _check_config(folder: Workdir, setting: Setting, remedy: str) -> None:
    home, identity = folder.setting(setting.name), _identity(folder, setting)
    stored = folder.config(setting.name) or {}
    for role in setting.user_code:
        copy, key = kept_source(role, home, stored), f"{role}_source"
        if copy.exists() and stored[key] != identity[key]:
            remedy += f" Or put back the {role}'s source, which is kept as {copy}"
    check_unchanged(home / "config.json", identity, setting.implied(), remedy)


def _check_method(folder: Workdir, setting: Setting, probe: Evaluator) -> None:
    path, method = _method(folder, setting, probe)
    anew = f"to measure anew, delete {path} with {path.parent}/*/measurements/*-{probe.name}-*"
    require(path.exists(), f"{path} is missing. Restore it or, {anew}")
    check_unchanged(path, method, setting.implied(), f"Keep the stored values or, {anew}")


def _check_steps(setting: Setting, run: RunFolder, stop_at: int | None) -> None:
    saved = run.steps()
    wanted = {job.step for job in setting.jobs(run, stop_at) if not job.path.exists()}
    passed = sorted(step for step in wanted - set(saved) if step < max(saved, default=0))
    require(
        not passed,
        f"{run.path} can't be measured at step {', '.join(map(str, passed))}: it has trained past "
        f"that, and kept checkpoints only at {saved}. Choose measure.steps and "
        f"{option('stop_at')} among those, or train again in a new {option('workdir')}.",
    )
