"""Spends a given time on a GPU or TPU, on the most valuable work that has no result file yet.

command: python -m experiments.accelerator_queue --minutes=20
needs: this package's requirements, and PyTorch for the benchmark. It needn't be installed.

In order: the accelerator check; the benchmark; the default and the wider predictor at the paper's
size to step 14,500, where the published ranges part, for three seeds and then the other three;
and then each later published epoch. Call it again to go on. Keep --workdir if you can, since a
study that has lost its checkpoints trains from step 0.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from absl import app, flags

from jepa_readability.runtime.files import read_json, write_text

ROOT = Path(__file__).resolve().parents[1]
COMMITTED = ROOT / "experiments/results/accelerator"
SETTINGS = ("ijepa_shared_default", "ijepa_shared_wider")
SEEDS = ((1, 3, 4), (5, 6, 7))
STEPS = (14_500, 24_500, 37_000, 49_500, 74_500, 99_500, 149_500, 199_500, 249_500)
_SAVING_SECONDS = 25  # A study saves within a dispatch of a signal.
_TINY = {
    "world.cells": 16,
    "encoder.width": 12,
    "encoder.depth": 1,
    "masks.context_min": 2,
    "masks.targets": 1,
    "train.batch": 4,
    "audit.every": 0,
    "probe.events": 240,
    "probe.steps": 100,
}


class Task(NamedTuple):
    """A Python command. Once it has succeeded, `result()` is the text of the file `name`."""

    name: str
    arguments: Sequence[str]
    result: Callable[[], str]
    optional: bool = False  # If it fails, its log stands in for its result and the queue goes on.


def tasks(workdir: Path, rehearse: bool) -> Iterator[Task]:
    scratch = workdir / "latest.json"
    check = ["-m", "experiments.accelerator_check", f"--out={scratch}"]
    yield Task("check.json", [*check, "--preset=tour"] if rehearse else check, scratch.read_text)
    for case in ("simulator",) if rehearse else ("ijepa", "simclr", "starts"):
        command = ["-m", "experiments.benchmark", f"--cases={case}", f"--out={scratch}"]
        command += ["--rounds=1"] if rehearse else ["--seeds=3", "--seeds=1"]
        yield Task(f"speed_{case}.json", command, scratch.read_text, optional=True)
    for step in (4, 8) if rehearse else STEPS:
        for seeds in SEEDS:
            yield from (_study(workdir / "study", s, seeds, step, rehearse) for s in SETTINGS)


def _study(folder: Path, setting: str, seeds: Sequence[int], step: int, rehearse: bool) -> Task:
    config = {"measure.steps": step, "measure.probes": "linear,attention", "measure.references": ""}
    config |= {"probe.noise": "0,0.01", "record.save_seconds": 60} | (_TINY if rehearse else {})
    command = ["-m", "jepa_readability", "run", f"--workdir={folder}", "--preset=paper"]
    command += [f"--settings={setting}", f"--seeds={','.join(map(str, seeds))}"]
    command += [f"--stop_at={step}", "--stages=train,measure"]
    command += [f"--config.{key}={value}" for key, value in config.items()]

    def rows() -> str:
        table = pd.read_csv(folder / "results.csv")
        table = table[(table.setting == setting) & (table.step == step) & table.seed.isin(seeds)]
        device = read_json(folder / "versions.json")[-1]["devices"]
        return table.assign(hardware=device).to_csv(index=False, float_format="%.5g")

    return Task(f"{setting}_step{step}_seeds{'-'.join(map(str, seeds))}.csv", command, rows)


def _execute(task: Task, log: Path, deadline: float, grace: float) -> int | None:
    """The command's status, or None if the time ran out."""
    with log.open("w") as output:
        command = [sys.executable, *task.arguments]
        process = subprocess.Popen(
            command, cwd=ROOT, stdout=output, stderr=output, start_new_session=True
        )
    try:
        return process.wait(deadline - grace - time.monotonic())
    except subprocess.TimeoutExpired:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.9 * grace)
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def work(queue: Iterable[Task], out: Path, seconds: float, earlier: Sequence[Path] = ()) -> bool:
    """Does the tasks that have no file in `out` or `earlier`. False if one that matters fails."""
    deadline, grace = time.monotonic() + seconds, min(_SAVING_SECONDS, seconds / 4)
    had_all_the_time = True
    for task in queue:
        failure = f"{task.name}.log"
        names = (task.name, failure) if task.optional else (task.name,)
        if any((folder / name).exists() for folder in (out, *earlier) for name in names):
            continue
        print(f"{deadline - time.monotonic():.0f} s left: {task.name}", flush=True)
        with tempfile.NamedTemporaryFile() as file:
            status = _execute(task, Path(file.name), deadline, grace)
            said = Path(file.name).read_text(errors="replace")[-4000:]
        if status == 0:
            write_text(out / task.name, task.result())
            (out / failure).unlink(missing_ok=True)
        elif status is not None or (task.optional and had_all_the_time):
            # A benchmark can't resume, so one that is too long would hold up every later call.
            write_text(out / failure, f"{said}\nStatus: {status or 'out of time'}\n")
            print(f"{said}\n{task.name} failed. See {out / failure}.", flush=True)
        if status is None:
            print("The time is up. Run the same command to go on.")
            return True
        if status and not task.optional:
            return False
        had_all_the_time = False
    print("Everything is done.")
    return True


def main(_: Sequence[str]) -> None:
    options, began = flags.FLAGS, time.monotonic()
    # In a process of its own, so that this one never holds the accelerator.
    ask = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    if not options.rehearse and subprocess.check_output(ask, text=True).strip() == "cpu":
        sys.exit("error: JAX finds no GPU or TPU. To try this on the CPU, add --rehearse.")
    name = "rehearsal" if options.rehearse else "accelerator"
    workdir = Path(options.workdir or ROOT / "runs" / name).absolute()
    out = Path(options.out or (workdir / "results" if options.rehearse else COMMITTED))
    seconds = 60 * options.minutes - (time.monotonic() - began)
    earlier = () if options.rehearse else (COMMITTED,)
    sys.exit(not work(tasks(workdir, options.rehearse), out, seconds, earlier))


if __name__ == "__main__":
    flags.DEFINE_float("minutes", 20, "It ends within this time.", lower_bound=0.5)
    flags.DEFINE_string("out", None, "For the results. By default experiments/results/accelerator.")
    flags.DEFINE_string("workdir", None, "For the checkpoints. By default runs/accelerator.")
    flags.DEFINE_bool("rehearse", False, "At a tiny size, on any device, into runs/rehearsal.")
    app.run(main)
