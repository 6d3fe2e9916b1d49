"""A whole study: train, measure, report."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd
from tqdm.auto import tqdm

from jepa_readability import devices
from jepa_readability.errors import require, require_choice, require_range
from jepa_readability.files import write_json
from jepa_readability.report.page import write_report
from jepa_readability.report.results import write_results
from jepa_readability.study import measuring
from jepa_readability.study.config import coerce, section
from jepa_readability.study.examples import save_examples
from jepa_readability.study.setting import Setting
from jepa_readability.study.sweep import ConfigSource, Sweep, make_sweep
from jepa_readability.training import train
from jepa_readability.training.workdir import Workdir, check_unchanged

STAGES = ("train", "measure", "report")


def run(
    workdir: str | os.PathLike,
    *,
    preset: str | None = None,
    settings: Iterable[str] | None = None,
    seeds: Iterable[int] | None = None,
    config: ConfigSource = None,
    overrides: Mapping[str, Any] | None = None,
    stop_at: int | None = None,
    stages: Iterable[str] = STAGES,
) -> pd.DataFrame:
    """Does whatever part of a study `workdir` doesn't hold yet, and returns all its results.

    Args:
      workdir: the study's folder.
      preset: `quick` (the default), `desk` or `paper`.
      settings: names of published settings, or of those that `config` defines.
      seeds: the training seeds.
      config: a Python file with `get_config()`, or the mapping that one would return.
      overrides: config values by dotted key, which beat all others.
      stop_at: ends training at this step, with the schedules of the full length.
      stages: any of `train`, `measure` and `report`.
    """
    devices.set_up()
    stages = coerce("A stage", stages, STAGES)
    require(stages, f"Name at least one stage of {', '.join(STAGES)}.")
    for stage in stages:
        require_choice("A stage", stage, STAGES)
    if stop_at is not None:
        require_range("stop_at", stop_at, 1, 10**9)
    sweep = make_sweep(preset, settings, seeds, config, overrides)
    for setting in sweep.settings:
        setting.check()
    folder = Workdir.create(workdir)
    _register(folder, sweep, "measure" in stages)

    if "train" in stages:
        for setting in sweep.settings:
            if setting.trains:
                _train(folder, setting, sweep.seeds, stop_at)
    if "measure" in stages:
        _measure(folder, sweep, stop_at)
    if "report" in stages:
        if not (folder.path / "examples.npz").exists():
            save_examples(folder.path / "examples.npz", sweep.settings[0])
        write_report(folder.path)
    return write_results(folder)


def _register(folder: Workdir, sweep: Sweep, measures: bool) -> None:
    """Stores each setting's config, once all of them are known to agree with the folder."""
    pending = {}
    for setting in sweep.settings:
        home = folder.setting(setting.name)
        runs = folder.runs(setting.name).values()
        measured = any(any(run.path.glob("measurements/*.json")) for run in runs)
        if measured or any(run.steps() or run.failed_at() for run in runs):
            check_unchanged(home / "config.json", setting.identity, "Use a new --workdir.")
        pending[home / "config.json"] = setting.identity
        if measures:
            method = {f"probe.{k}": v for k, v in section(setting.config, "probe").items()}
            if measured:
                remedy = f"Keep the old values, or delete {folder.path}/settings/*/*/measurements."
                check_unchanged(home / "probe.json", method, remedy)
            pending[home / "probe.json"] = method
    for path, config in pending.items():
        write_json(path, config)
    folder.record_versions(preset=sweep.preset, plan=section(sweep.settings[0].config, "plan"))


def _train(folder: Workdir, setting: Setting, seeds: tuple[int, ...], stop_at: int | None) -> None:
    runs = {seed: folder.run(setting.name, seed) for seed in seeds}
    keep = setting.config["measure.steps"]
    train(setting.trainer, runs, stop_at, keep, recording=setting.recording, name=setting.name)


def _measure(folder: Workdir, sweep: Sweep, stop_at: int | None) -> None:
    todo: list[measuring.Subject] = []
    for setting in sweep.settings:
        end = min(stop_at or 10**9, setting.config["train.steps"])
        for seed in sweep.seeds_of(setting):
            todo += measuring.subjects(setting, seed, folder.run(setting.name, seed), end)
    # In this order each set of events is simulated once.
    todo.sort(key=lambda subject: (repr(subject.setting.world), subject.spots))
    try:
        for subject in tqdm(todo, "measuring", unit="encoder", disable=not todo):
            measuring.measure(subject)
    finally:
        measuring.probe_events.cache_clear()
