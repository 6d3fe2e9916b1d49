"""The one runner of every study: train, measure, report; and what it has left to do."""

import dataclasses
import functools
import gc
import hashlib
import itertools
import json
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import pandas as pd
from tqdm.auto import tqdm

from jepa_readability.probes.protocol import ProbeCheckpoint
from jepa_readability.report.scores import write_results
from jepa_readability.runtime import devices
from jepa_readability.runtime.config import coerce
from jepa_readability.runtime.errors import (
    require,
    require_choice,
    require_whole,
    warn,
)
from jepa_readability.runtime.files import local_path, read_json, write_json
from jepa_readability.runtime.hosts import ALONE, Hosts, joined
from jepa_readability.runtime.options import as_override, spelt
from jepa_readability.study.arguments import study_arguments
from jepa_readability.study.factors import FactorSetting
from jepa_readability.study.redrawing import update_report
from jepa_readability.study.register import check, confirm, guarded_run, register
from jepa_readability.study.setting import Job, Setting
from jepa_readability.study.sweep import ConfigSource, Sweep, check_idle_keys, make_sweep
from jepa_readability.training import migrate
from jepa_readability.training.loop import train
from jepa_readability.training.run_folder import RunFolder
from jepa_readability.training.stack import follow
from jepa_readability.training.trainer import Trainer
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
    data: Any = None,
    hosts: str | None = None,
    plant: Any = None,
    world: Any = None,
    encoder: Any = None,
) -> pd.DataFrame:
    """Does whatever part of a study `workdir` doesn't hold yet, and returns all its results.

    Args:
      workdir: the study's folder.
      preset: `tour`, `gap`, `quick` (the default), `desk` or `paper`; or for `data`, `images` (the
        default there) or `images_large`.
      settings: names of published settings, or of those that `config` defines.
      seeds: the training seeds.
      config: a Python file with `get_config()`, or the mapping that one would return.
      overrides: config values by dotted key, which beat all others.
      stop_at: ends training at this step, with the schedules of the full length.
      stages: any of `train`, `measure` and `report`.
      shard: (i, n) makes this the i-th, from 0, of n processes that share out the runs.
      data: your own images, as a `Dataset` or whatever makes one, or as a folder, `.zip`,
        `.parquet`, `.npz` or `.h5`; or your simulator, as an object or `FILE.py:Class`. Without
        it, the images are showers.
      hosts: trains on the devices of several hosts, which all make this call. `auto` finds those of
        a Slurm step or a TPU slice, and `I/N@ADDRESS:PORT` is the I-th of N, whose first is there.
      plant: adds the factor `planted` to the images, with each setting once for each amplitude. It
        is a `Plant`, a list of them, or `KIND:AMPLITUDE[,AMPLITUDE...]` with the kinds `pattern`,
        `texture`, `bits` and `FILE.py:Class`.
      world: the showers' `World`, in place of the preset's.
      encoder: the Flax module to train, in place of the preset's: a `models.Encoder`, or your own
        from a file of its own, whose source the folder keeps.

    Returns:
      The rows of `results.csv`, one per score. `docs/reference/folders.md` describes the columns.
      Hosts after the first get none.

    Examples:
      >>> images = np.random.default_rng(0).random((120, 8, 8))
      >>> data = jr.Dataset(images, {"brightness": images.mean((1, 2))})
      >>> short = {"settings": ["simclr"], "seeds": [1], "train.steps": 2}
      >>> rows = jr.run("study", data=data, config=short, stages=["train", "measure"])
      >>> sorted(set(rows.setting))
      ['constant', 'raw', 'simclr', 'untrained']
    """
    workdir = local_path(workdir)
    with spelt(as_override):
        with joined(hosts) as team:
            sweep, stages = prepare(
                preset,
                settings,
                seeds,
                config,
                overrides,
                stop_at=stop_at,
                stages=stages,
                data=data,
                workdir=workdir,
                plant=plant,
                world=world,
                encoder=encoder,
            )
            if not team.leads:
                follow(team, functools.partial(_same_trainer, sweep, team))
                return pd.DataFrame()
            with team.leading():
                folder = _train_all(workdir, sweep, stages, stop_at, shard, team)
        return write_results(_finish(folder, sweep, stages, stop_at, shard))


def execute(
    workdir: str | os.PathLike,
    sweep: Sweep,
    stages: Collection[str] = STAGES,
    stop_at: int | None = None,
    shard: tuple[int, int] = (0, 1),
) -> Workdir:
    """Does this shard's part of `stages`, for any kind of setting."""
    folder = _train_all(workdir, sweep, stages, stop_at, shard, ALONE)
    return _finish(folder, sweep, stages, stop_at, shard)


def _train_all(
    workdir: str | os.PathLike,
    sweep: Sweep,
    stages: Collection[str],
    stop_at: int | None,
    shard: tuple[int, int],
    hosts: Hosts,
) -> Workdir:
    is_pair = isinstance(shard, tuple | list) and len(shard) == 2
    require(is_pair, f"`shard` must be a pair such as (0, 4), not {shard!r}.")
    mine = sweep.share(*shard)
    folder = register(workdir, sweep, "measure" in stages, stop_at)
    if set(stages) != {"report"}:
        devices.announce(sweep.settings[0].plan, hosts.count)
    for setting, seeds in mine if "train" in stages else ():
        if _train(folder, setting, seeds, stop_at, hosts):
            # JAX's caches, and a reference cycle, hold each device's copy of the stored data.
            jax.clear_caches()
            gc.collect()
    return folder


def _finish(
    folder: Workdir,
    sweep: Sweep,
    stages: Collection[str],
    stop_at: int | None,
    shard: tuple[int, int],
) -> Workdir:
    if "measure" in stages:
        _measure(folder, sweep.share(*shard), stop_at)
    if "report" in stages:
        sweep.settings[0].prepare_report(folder)
        for setting in sweep.settings:
            setting.draw_pictures(folder)
        update_report(folder)
    else:
        warn(*folder.truncated_logs())
    return folder


def prepare(
    preset: str | None = None,
    settings: Iterable[str] | None = None,
    seeds: Iterable[int] | None = None,
    config: ConfigSource = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    stop_at: int | None = None,
    stages: Iterable[str] = STAGES,
    data: Any = None,
    workdir: str | os.PathLike | None = None,
    plant: Any = None,
    world: Any = None,
    encoder: Any = None,
) -> tuple[Sweep[FactorSetting], tuple[str, ...]]:
    """The sweep and the stages, once every argument has been checked."""
    chosen = coerce("A stage", stages, STAGES)
    require(chosen, f"Name at least one stage of {', '.join(STAGES)}.")
    for stage in chosen:
        require_choice("A stage", stage, STAGES)
    if stop_at is not None:
        require_whole("stop_at", stop_at, 1, 10**9)
    rules = migrate.CURRENT_RULES if workdir is None else Workdir.peek(workdir).rules()

    keys, grid, opener = study_arguments(overrides, data, plant, world, encoder)
    sweep = make_sweep(preset, settings, seeds, config, keys, grid=grid, opener=opener, rules=rules)
    for setting in sweep.settings:
        setting.check()
    check_idle_keys(sweep, rules.refuses_idle_keys)
    trained = {s.name: s.identity for s in sweep.settings if s.trains}
    for a, b in itertools.combinations(trained, 2):
        if trained[a] == trained[b]:
            warn(f"At this scale {a} and {b} train the same model.")
    return sweep, chosen


def _train(
    folder: Workdir, setting: Setting, seeds: list[int], stop_at: int | None, hosts: Hosts
) -> bool:
    """Returns whether that put stored data on the devices."""
    runs = {seed: guarded_run(folder, setting, seed) for seed in seeds}
    if not any(map(setting.wants_training, runs.values())):
        return False
    hosts.order("train", name=setting.name, digest=_digest(setting))
    hosts.agree_on(setting.name)
    trainer, keep = dataclasses.replace(setting.trainer, hosts=hosts), setting.config.measure.steps
    train(trainer, runs, stop_at, keep, setting.callbacks(), setting.recording, setting.name)
    return bool(jax.tree.leaves(trainer.source))


def _digest(setting: Setting) -> str:
    return hashlib.sha256(json.dumps(setting.identity, sort_keys=True).encode()).hexdigest()


def _same_trainer(sweep: Sweep, hosts: Hosts, name: str, digest: str) -> Trainer:
    """This host's trainer for the setting that the first host trains next."""
    same = [s for s in sweep.settings if s.name == name and _digest(s) == digest]
    hosts.agree_on(name, bool(same))
    return dataclasses.replace(same[0].trainer, hosts=hosts)


def _measure(folder: Workdir, mine: list[tuple[Setting, list[int]]], stop_at: int | None) -> None:
    by_probe_set: dict[str, list[tuple[Setting, int, RunFolder, Job]]] = {}
    for setting, seeds in mine:
        for seed in seeds:
            run = folder.run(setting.name, seed)
            for job in pending(setting, run, stop_at):
                by_probe_set.setdefault(job.source.probe_key, []).append((setting, seed, run, job))

    count = sum(map(len, by_probe_set.values()))
    with tqdm(desc="measuring", total=count, unit="probe", disable=not count) as bar:
        for key in sorted(by_probe_set):
            # These jobs share one source, which makes their probe set once and is then freed.
            jobs = by_probe_set.pop(key)
            source = jobs[0][-1].source
            loaded, model = None, None
            for setting, seed, run, job in jobs:
                if loaded != (run, job.step, job.copy):
                    loaded = run, job.step, job.copy
                    model = setting.model(run, seed, job.step, job.copy)
                _evaluate(folder, setting, run, job._replace(source=source), model)
                bar.update()


def pending(
    setting: Setting, run: RunFolder, stop_at: int | None, once_trained: bool = False
) -> list[Job]:
    """The jobs left to do that have a checkpoint, or will have. A warning names the others."""
    jobs = [
        job
        for job in setting.jobs(run, stop_at)
        if not job.path.exists() or migrate.holds_outdated(job.path)
    ]
    failed = run.failed_at() is not None
    if not setting.trains or (once_trained and not failed):
        return jobs
    absent = {job.step for job in jobs} - set(run.steps())
    if absent and not failed:
        warn(f"{run.path} has no checkpoint to measure at {sorted(absent)}. Add the train stage.")
    return [job for job in jobs if job.step not in absent]


def checkpoint_path(home: Path, job: Job) -> Path:
    """Named for the stored config, which is free to change until a measurement is made."""
    config = json.dumps([read_json(home / "config.json"), job.evaluator.config], sort_keys=True)
    return job.path.with_suffix(f".{hashlib.sha256(config.encode()).hexdigest()[:16]}.npz")


def _evaluate(folder: Workdir, setting: Setting, run: RunFolder, job: Job, model: object) -> None:
    """Stores one job's result, unless another process replaces the stored configs meanwhile."""
    path = checkpoint_path(folder.setting(setting.name), job)
    checkpoint = ProbeCheckpoint(path, setting.recording.save_seconds)
    confirm(folder, setting, job.evaluator)
    rows = dataclasses.replace(job.evaluator, checkpoint=checkpoint).rows(model, job.source)
    with folder.locked():
        confirm(folder, setting, job.evaluator)
        if not rows:
            return run.mark_failed(job.step)
        migrate.set_aside(job.path)
        write_json(job.path, setting.record(job, rows))
        for unfinished in job.path.parent.glob(f"{job.path.stem}.*.npz"):
            unfinished.unlink(missing_ok=True)


def dry_run(workdir: str | os.PathLike, shard: tuple[int, int], **arguments: Any) -> pd.DataFrame:
    """A row per run, with the work that `run` would do on it. Nothing is written."""
    sweep, stages = prepare(**arguments, workdir=workdir)
    folder, stop_at = Workdir.peek(workdir), arguments.get("stop_at")
    trains, measures = "train" in stages, "measure" in stages
    check(folder, sweep, measures, stop_at)
    rows = []
    for setting, seeds in sweep.share(*shard):
        for seed in seeds:
            run = folder.run(setting.name, seed)
            steps = max(setting.last_step(stop_at) - max(run.steps(), default=0), 0)
            probes = len(pending(setting, run, stop_at, trains)) if measures else 0
            steps = steps if trains and run.failed_at() is None else 0
            rows.append((setting.name, seed, steps, probes))
    return pd.DataFrame(rows, columns=["setting", "seed", "steps to train", "measurements to make"])
