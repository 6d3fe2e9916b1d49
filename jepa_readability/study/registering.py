"""Ties a folder's work to the configs that made it, so that nothing is filed under another."""

import functools
import os
from collections.abc import Iterable

from jepa_readability.errors import require
from jepa_readability.study import custom, measuring, records
from jepa_readability.study.catalogue import Config
from jepa_readability.study.config import implied, section
from jepa_readability.study.setting import Setting
from jepa_readability.study.sweep import Sweep
from jepa_readability.training import RunFolder
from jepa_readability.training.workdir import Workdir


def check(folder: Workdir, sweep: Sweep, measures: bool, stop_at: int | None = None) -> None:
    """Refuses a sweep that disagrees with the folder's work, or asks for what it has passed."""
    require(folder.kind() != "graph", f"{folder.path} holds a graph study. Use a new --workdir.")
    for setting in sweep.settings:
        home, runs = folder.setting(setting.name), folder.runs(setting.name)
        if folder.has_work(setting.name):
            _check_config(folder, setting, "Use a new --workdir.")
        for probe in setting.config["measure.probes"] if measures else ():
            if any(run.measurements(probe) for run in runs.values()):
                _check_method(folder, setting, probe)
        for seed in runs.keys() & sweep.seeds if measures else ():
            passed = measuring.passed_steps(setting, seed, runs[seed], stop_at)
            require(
                not passed,
                f"{home}/seed{seed} can't be measured at step {', '.join(map(str, passed))}: it "
                f"has trained past that, and kept checkpoints only at {runs[seed].steps()}. Choose "
                "measure.steps and --stop_at among those, or train again in a new --workdir.",
            )


def register(
    workdir: str | os.PathLike, sweep: Sweep, measures: bool, stop_at: int | None = None
) -> Workdir:
    """Stores the sweep's configs, and makes a folder for each run, which `status` then lists."""
    folder = Workdir.create(workdir)
    with folder.locked():
        check(folder, sweep, measures, stop_at)
        folder.record_versions(preset=sweep.preset, plan=section(sweep.settings[0].config, "plan"))
        for setting, seeds in sweep.share():
            home = folder.setting(setting.name)
            identity = _identity(folder, setting)
            if custom.is_custom(setting.config["objective"]):
                custom.keep_source(setting.config["objective"], home, identity)
            records.store_config(folder, setting.name, identity, implied())
            for probe in setting.config["measure.probes"] if measures else ():
                records.store(home / f"{probe}.json", _method(setting, probe), implied())
            for seed in seeds:
                folder.run(setting.name, seed).path.mkdir(exist_ok=True)
        records.complete_configs(folder, implied())
    return folder


def confirm(folder: Workdir, setting: Setting, probes: Iterable[str] = ()) -> None:
    """A config with no work yet can be replaced, so another process may have done that since."""
    remedy = "It has changed while this command ran. Use a new --workdir."
    _check_config(folder, setting, remedy)
    for probe in probes:
        path = folder.setting(setting.name) / f"{probe}.json"
        records.check_unchanged(path, _method(setting, probe), implied(), remedy)


def guarded_run(folder: Workdir, setting: Setting, seed: int) -> RunFolder:
    """A run that can be locked for training only while the stored config is the setting's."""
    return records.guarded(folder, setting.name, seed, functools.partial(confirm, folder, setting))


def _identity(folder: Workdir, setting: Setting) -> Config:
    """With the stored source's hash, if one's own objective differs from that in comments alone."""
    identity, name = setting.identity, setting.config["objective"]
    stored = folder.config(setting.name) or {}
    if custom.is_custom(name) and custom.is_kept(name, folder.setting(setting.name), stored):
        identity[custom.SOURCE] = stored[custom.SOURCE]
    return identity


def _check_config(folder: Workdir, setting: Setting, remedy: str) -> None:
    home, identity = folder.setting(setting.name), _identity(folder, setting)
    stored = folder.config(setting.name) or {}
    copy = custom.kept_source(home, stored)
    if copy.exists() and stored[custom.SOURCE] != identity.get(custom.SOURCE):
        remedy += f" Or put back the objective's source, which is kept as {copy}"
    records.check_unchanged(home / "config.json", identity, implied(), remedy)


def _check_method(folder: Workdir, setting: Setting, probe: str) -> None:
    path = folder.setting(setting.name) / f"{probe}.json"
    anew = f"to measure anew, delete {path} with {path.parent}/*/measurements/*-{probe}-*"
    require(path.exists(), f"{path} is missing. Restore it or, {anew}")
    remedy = f"Keep the stored values or, {anew}"
    records.check_unchanged(path, _method(setting, probe), implied(), remedy)


def _method(setting: Setting, probe: str) -> Config:
    return {f"probe.{key}": value for key, value in setting.method(probe).items()}
