"""A whole study: train, measure, report."""

import functools
import itertools
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd
from tqdm.auto import tqdm

from jepa_readability import devices
from jepa_readability.errors import require, require_choice, require_range, warn
from jepa_readability.report.page import write_report
from jepa_readability.report.results import write_results
from jepa_readability.study import idle_keys, measuring
from jepa_readability.study.config import coerce
from jepa_readability.study.examples import save_examples
from jepa_readability.study.registering import confirm, guarded_run, register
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
      preset: `tour`, `quick` (the default), `desk` or `paper`.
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
    folder = register(workdir, sweep, "measure" in stages, stop_at)
    if set(stages) != {"report"}:
        devices.announce(sweep.settings[0].plan)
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
    else:
        for line in folder.lost_rows():
            warn(line)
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
    chosen = coerce("A stage", stages, STAGES)
    require(chosen, f"Name at least one stage of {', '.join(STAGES)}.")
    for stage in chosen:
        require_choice("A stage", stage, STAGES)
    if stop_at is not None:
        require_range("stop_at", stop_at, 1, 10**9)
    sweep = make_sweep(preset, settings, seeds, config, overrides)
    for setting in sweep.settings:
        setting.check()
    idle_keys.check(sweep)
    for a, b in itertools.combinations(
        [(s.name, s.identity) for s in sweep.settings if s.trains], 2
    ):
        if a[1] == b[1]:
            print(f"At this scale {a[0]} and {b[0]} train the same model.", file=sys.stderr)
    return sweep, chosen


def _train(folder: Workdir, setting: Setting, seeds: list[int], stop_at: int | None) -> None:
    runs = {seed: guarded_run(folder, setting, seed) for seed in seeds}
    keep = setting.config["measure.steps"]
    train(setting.trainer, runs, stop_at, keep, watchers(setting), setting.recording, setting.name)


def _measure(folder: Workdir, mine: list[tuple[Setting, list[int]]], stop_at: int | None) -> None:
    todo = [
        subject
        for setting, seeds in mine
        for seed in seeds
        for subject in measuring.measurable(setting, seed, folder.run(setting.name, seed), stop_at)
    ]
    # In this order each set of events is simulated once.
    todo.sort(key=lambda subject: (repr(subject.setting.world), subject.spots))
    try:
        for subject in tqdm(todo, "measuring", unit="encoder", disable=not todo):
            for probe, rows in measuring.measure(subject, functools.partial(confirm, folder)):
                with folder.locked():
                    confirm(folder, subject.setting, [probe])
                    subject.record(probe, rows)
    finally:
        measuring.probe_events.cache_clear()
