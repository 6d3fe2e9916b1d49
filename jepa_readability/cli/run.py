"""Trains settings over seeds, probes them, and writes results.csv and report.html.

Running the same command again resumes it. --config.KEY=VALUE changes any config key.

examples:
  jepa-readability run --data=photos/ --workdir=runs/photos
  jepa-readability run --preset=desk --settings=simclr_shared,mae_singleview --seeds=1,2 \\
      --config.train.steps=2000 --workdir=runs/mine
"""

import re
from typing import Any

from absl import flags

from jepa_readability.cli import options
from jepa_readability.runtime.errors import InputError, require, require_choice

CONFIGURABLE = True
_PASSED_ON = ("preset", "settings", "seeds", "config", "stop_at", "stages", "data", "plant")
_RETRY = "Try a lower train.learning_rate in a new --workdir."
FLAGS: options.Flags = {
    "workdir": (str, "The study's folder. Required."),
    "data": (str, "Images: a folder, .zip, .parquet, .npz or .h5; or a simulator FILE.py:Class."),
    "factors": (str, "FILE[:KEY,KEY], a table of the factors of the image files in --data."),
    "plant": (str, options.PLANT),
    "preset": (
        str,
        "tour, gap, quick (default), desk, paper; images (default with --data), images_large.",
    ),
    "settings": (list, "What to train; see --list. By default, the preset's."),
    "seeds": (list, "Training seeds. By default, the preset's."),
    "config": (str, "A Python file that defines get_config()."),
    "stop_at": (int, "Stop at this step; schedules stay."),
    "stages": (["train", "measure", "report"], "The stages to run."),
    "list": (False, "List the settings and config keys, and exit."),
    "dry_run": (False, "List the work that is left, and exit."),
    "shard": ("0/1", "I/N: do the I-th, from 0, of N shares of the runs."),
    "hosts": (str, "Train across hosts: auto on Slurm or a TPU slice, or I/N@ADDRESS:PORT."),
    "executor": (str, "Submit as jobs: slurm, or local to try them here."),
    "jobs": (int, "How many; one per setting if unset."),
    "minutes": (24 * 60, "Each job's time limit."),
    "sbatch": ((), "NAME[=VALUE], such as gres=gpu:1. Repeats."),
}


def execute(values: flags.FlagValues, _: list[str], overrides: dict[str, str]) -> None:
    require(values.workdir or values.list, "Name the study's folder with --workdir=DIR.")
    _refuse_idle_flags(values)
    sbatch = dict(map(_option, values.sbatch))
    shard = _shard(values.shard)
    require(shard == (0, 1) or not values.executor, "Give --shard or --executor, not both.")
    if values.factors:
        require("data.table" not in overrides, "Give --factors or --config.data.table, not both.")
        overrides = overrides | {"data.table": values.factors}
    arguments: dict = {name: values[name].value for name in _PASSED_ON} | {"overrides": overrides}
    import jax

    from jepa_readability.study import kinds, launch, run

    if values.list:
        _list(arguments)
    elif values.dry_run:
        print(run.dry_run(values.workdir, shard, **arguments).to_string(index=False))
        if values.executor:
            jobs_text = "a job per setting" if values.jobs is None else f"{values.jobs} jobs"
            asks = [f"{values.minutes} minutes", *values.sbatch]
            print(f"\n{values.executor} would get {jobs_text}, each with {', '.join(asks)}.")
    elif values.executor:
        arguments |= {name: values[name].value for name in ("executor", "jobs", "minutes", "hosts")}
        jobs = launch.launch(values.workdir, sbatch=sbatch, **arguments)
        print(f"Submitted jobs {' '.join(jobs)}. `jepa-readability status` shows how they fare.")
    else:
        run.run(values.workdir, shard=shard, hosts=values.hosts, **arguments)
        if jax.process_index() == 0:
            report = kinds.open_report(values.workdir)
            print(report.text())
            if "report" in values.stages:
                print(f"\nReport: {report.folder.path / 'report.html'}")
            failures = len(report.folder.failures())
            require(not failures, f"{failures} of the runs failed. {_RETRY}")


def _refuse_idle_flags(values: flags.FlagValues) -> None:
    options.refuse_empty(values)
    if values.list:
        options.only(
            values, "list", ("preset", "settings", "config", "data", "factors", "plant"), {}
        )
    if values.executor:
        require_choice("The executor", values.executor, ("slurm", "local"))
    works = set(values.stages) != {"report"}
    needs = {
        "jobs": (values.executor, "--executor=slurm or --executor=local"),
        "minutes": (values.executor, "--executor=slurm or --executor=local"),
        "sbatch": (values.executor == "slurm", "--executor=slurm"),
        "stop_at": (works, "the train or measure stage"),
        "shard": (works, "the train or measure stage"),
        "hosts": ("train" in values.stages, "the train stage"),
    }
    for name in options.given(values):
        met, need = needs.get(name, (True, ""))
        require(met, f"--{name} needs {need}. Add that, or leave it out.")


def _shard(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"\s*(\d{1,9})/(\d{1,9})\s*", text):
        return int(match[1]), int(match[2])
    raise InputError(f"--shard must be I/N, such as 0/4, not {text!r}.")


def _option(text: str) -> tuple[str, str | bool]:
    if match := re.fullmatch(r"-*([a-z][\w-]*)(?:=(.+))?", text):
        return match[1].replace("-", "_"), match[2] or True
    raise InputError(f"--sbatch must be NAME or NAME=VALUE, such as partition=gpu, not {text!r}.")


def _list(arguments: dict[str, Any]) -> None:
    from jepa_readability.runtime.config import flatten
    from jepa_readability.study.run import prepare

    first = prepare(**arguments)[0].settings[0]
    print("settings:", *sorted(first.named), sep="\n  ")
    lines = (f"{key} = {value}" for key, value in flatten(first.config).items())
    print(f"\nconfig keys, as {first.name} has them:", *lines, sep="\n  ")
