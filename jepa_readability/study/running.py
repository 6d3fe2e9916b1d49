"""A whole study: train, measure, report."""

import itertools
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import pandas as pd
from tqdm.auto import tqdm

from jepa_readability import devices
from jepa_readability.errors import require, require_choice, require_range
from jepa_readability.report.page import write_report
from jepa_readability.report.results import write_results
from jepa_readability.study import measuring, records
from jepa_readability.study.config import coerce, implied, section
from jepa_readability.study.examples import save_examples
from jepa_readability.study.records import check_unchanged
from jepa_readability.study.setting import Setting
from jepa_readability.study.sweep import ConfigSource, Sweep, make_sweep
from jepa_readability.study.watching import watchers
from jepa_readability.training import train
from jepa_readability.training.workdir import Workdir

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
    shard: tuple[int, int] = (0, 1),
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
      shard: (i, n) makes this the i-th, from 0, of n processes that share out the runs.
    """
    sweep, stages = prepare(preset, settings, seeds, config, overrides, stop_at, stages)
    mine = sweep.share(*shard)
    folder = register(workdir, sweep, "measure" in stages)
    if "train" in stages:
        for setting, own_seeds in mine:
            if setting.trains:
                _train(folder, setting, own_seeds, stop_at)
    if "measure" in stages:
        _measure(folder, mine, stop_at)
    if "report" in stages:
        if not (folder.path / "examples.npz").exists():
            save_examples(folder.path / "examples.npz", sweep.settings[0])
        write_report(folder.path)
    return write_results(folder)


def prepare(
    preset: str | None = None,
    settings: Iterable[str] | None = None,
    seeds: Iterable[int] | None = None,
    config: ConfigSource = None,
    overrides: Mapping[str, Any] | None = None,
    stop_at: int | None = None,
    stages: Iterable[str] = STAGES,
) -> tuple[Sweep, tuple[str, ...]]:
    """The sweep and the stages, once every argument has been checked."""
    devices.set_up()
    require(
        jax.process_count() == 1,
        "JAX has joined several hosts, but each must work alone here. On a TPU slice, set "
        "TPU_PROCESS_BOUNDS=1,1,1 and give each host its own --shard.",
    )
    chosen = coerce("A stage", stages, STAGES)
    require(chosen, f"Name at least one stage of {', '.join(STAGES)}.")
    for stage in chosen:
        require_choice("A stage", stage, STAGES)
    if stop_at is not None:
        require_range("stop_at", stop_at, 1, 10**9)
    sweep = make_sweep(preset, settings, seeds, config, overrides)
    for setting in sweep.settings:
        setting.check()
    for a, b in itertools.combinations(
        [(s.name, s.identity) for s in sweep.settings if s.trains], 2
    ):
        if a[1] == b[1]:
            print(f"At this scale {a[0]} and {b[0]} train the same model.", file=sys.stderr)
    return sweep, chosen


def agreed_records(folder: Workdir, sweep: Sweep, measures: bool) -> dict:
    """The configs to store, by path, once all are known to agree with the work in the folder."""
    require(not (folder.path / "corpus.json").exists(), f"{folder.path} holds a graph study.")
    agreed = {}
    for setting in sweep.settings:
        home, runs = folder.setting(setting.name), folder.runs(setting.name).values()
        if any(run.measurements() or run.state() != "waiting" for run in runs):
            check_unchanged(
                home / "config.json", setting.identity, implied(), "Use a new --workdir."
            )
        agreed[home / "config.json"] = setting.identity
        for probe in setting.config["measure.probes"] if measures else ():
            if any(run.measurements(probe) for run in runs):
                remedy = f"Keep the values, or delete {home}/*/measurements/*-{probe}-*"
                check_unchanged(home / f"{probe}.json", _method(setting, probe), implied(), remedy)
            agreed[home / f"{probe}.json"] = _method(setting, probe)
    return agreed


def _method(setting: Setting, probe: str) -> dict:
    return {f"probe.{key}": value for key, value in setting.method(probe).items()}


def _confirm(folder: Workdir, setting: Setting, probes: Iterable[str] = ()) -> None:
    """A config with no work yet can be replaced, so another process may have done that since."""
    home, remedy = folder.setting(setting.name), "Another process has changed it."
    check_unchanged(home / "config.json", setting.identity, implied(), remedy)
    for probe in probes:
        check_unchanged(home / f"{probe}.json", _method(setting, probe), implied(), remedy)


def register(workdir: str | os.PathLike, sweep: Sweep, measures: bool) -> Workdir:
    """Stores the sweep's configs, and makes a folder for each run, which `status` then lists."""
    folder = Workdir.create(workdir)
    for path, record in agreed_records(folder, sweep, measures).items():
        records.store(path, record, implied())
    records.complete_configs(folder, implied())
    for setting, seeds in sweep.share():
        for seed in seeds:
            folder.run(setting.name, seed).path.mkdir(exist_ok=True)
    folder.record_versions(preset=sweep.preset, plan=section(sweep.settings[0].config, "plan"))
    return folder


def _train(folder: Workdir, setting: Setting, seeds: list[int], stop_at: int | None) -> None:
    _confirm(folder, setting)
    runs = {seed: folder.run(setting.name, seed) for seed in seeds}
    keep = setting.config["measure.steps"]
    train(setting.trainer, runs, stop_at, keep, watchers(setting), setting.recording, setting.name)


def _measure(folder: Workdir, mine: list[tuple[Setting, list[int]]], stop_at: int | None) -> None:
    todo: list[measuring.Subject] = []
    for setting, seeds in mine:
        for seed in seeds:
            run = folder.run(setting.name, seed)
            wanted = list(measuring.subjects(setting, seed, run, stop_at))
            absent = {s.step for s in wanted if setting.trains and s.step not in run.steps()}
            todo += [subject for subject in wanted if subject.step not in absent]
            if absent and run.failed_at() is None:
                print(
                    f"{run.path} has no checkpoint to measure at {sorted(absent)}.", file=sys.stderr
                )
    # In this order each set of events is simulated once.
    todo.sort(key=lambda subject: (repr(subject.setting.world), subject.spots))
    try:
        for subject in tqdm(todo, "measuring", unit="encoder", disable=not todo):
            for probe, rows in measuring.measure(subject):
                _confirm(folder, subject.setting, [probe])
                subject.record(probe, rows)
    finally:
        measuring.probe_events.cache_clear()
