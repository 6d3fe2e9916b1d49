"""Spends a few minutes of a GPU or TPU on the most valuable work that has no result file yet.

command: python -m experiments.accelerator_queue --minutes=9 --out=piece
needs: this package's requirements, and PyTorch for the benchmark. It needn't be installed.

In order: a short check of what training needs; the I-JEPA step beside PyTorch's; the default and
the wider predictor at the paper's size to step 14,500, where the published ranges part, for three
seeds, with their probes; the references; the other checks and benchmarks; the other three seeds;
and then each later published epoch.

A call writes a few files to --out, and needs nothing else from the machine afterwards. Copy them
to `results/accelerator`, or give the same --out again, and the next call goes on from them. A
`.zip` is one run's latest checkpoint, of up to 15 MB. Without it, that run trains from step 0.
"""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from absl import app, flags

from experiments.speed.machine import platform_of_a_new_process
from jepa_readability.runtime.files import replacing, write_bytes, write_text
from jepa_readability.training.run_folder import RunFolder

ROOT = Path(__file__).resolve().parents[1]
COMMITTED = ROOT / "experiments/results/accelerator"
SETTINGS = ("ijepa_shared_default", "ijepa_shared_wider")
SEEDS = ((1, 3, 4), (5, 6, 7))
STEPS = (14_500, 24_500, 37_000, 49_500, 74_500, 99_500, 149_500, 199_500, 249_500)
_SAVING_SECONDS = 25  # A study saves within a dispatch of a signal.
_FIT_SECONDS = 75  # Of an attention probe on an H100, with its share of the start.


class Scale(NamedTuple):
    """What is trained, and further flags for each kind of command."""

    steps: Sequence[int] = STEPS
    seeds: Sequence[Sequence[int]] = SEEDS
    repeats: Sequence[str] = ()
    benchmark: Sequence[str] = ()
    study: Sequence[str] = ()
    probes: Sequence[str] = ()


# The paper's models, with little else, so that a CPU can go through the queue.
REHEARSAL = Scale(
    steps=(2, 4),
    seeds=SEEDS[:1],
    repeats=("--preset=tour",),
    benchmark=("--cases=simulator", "--rounds=1"),
    study=("--config.train.batch=4", "--config.audit.events=16"),
    probes=("--size=240", "--steps=5"),
)


class Task(NamedTuple):
    """Python commands, of which the last writes the file `name` in the scratch folder."""

    name: str
    commands: Sequence[Sequence[str]]
    runs: Sequence[Path] = ()  # Those that it trains, whose checkpoints outlast the call.
    optional: bool = False  # If it fails, its log stands in for its result and the queue goes on.
    needs: float = 0  # Seconds for the last command, which can't resume and so waits for them.


def tasks(scratch: Path, scale: Scale, events: str | None = None) -> Iterator[Task]:
    def command(module: str, name: str, *arguments: str) -> list[str]:
        return ["-m", f"experiments.{module}", f"--out={scratch / name}", *arguments]

    def check(name: str, checks: str, *more: str) -> Task:
        arguments = "--preset=paper", f"--checks={checks}", *more
        return Task(name, [command("accelerator_check", name, *arguments)])

    def speed(case: str) -> Task:
        name, arguments = f"speed_{case}.json", [f"--cases={case}", "--seeds=3", "--cache"]
        return Task(name, [command("benchmark", name, *arguments, *scale.benchmark)], optional=True)

    def probe(name: str, *arguments: str) -> list[str]:
        file = [f"--events={Path(events).absolute()}"] if events else []
        return command("paper_events", name, *arguments, *file, *scale.probes)

    def reference(name: str, *arguments: str, fits: int = 1) -> Task:
        return Task(name, [probe(name, *arguments)], needs=fits * _FIT_SECONDS)

    def study(setting: str, seeds: Sequence[int], step: int) -> Task:
        name = f"{setting}_step{step}_seeds{'-'.join(map(str, seeds))}.csv"
        workdir = scratch / "study"
        train = ["-m", "jepa_readability", "run", f"--workdir={workdir}", "--preset=paper"]
        train += [f"--settings={setting}", f"--seeds={','.join(map(str, seeds))}"]
        train += [f"--stop_at={step}", "--stages=train", *scale.study]
        runs = [workdir / "settings" / setting / f"seed{seed}" for seed in seeds]
        measure = probe(name, *map(str, runs), "--probes=attention,linear")
        return Task(name, [train, measure], runs, needs=len(runs) * _FIT_SECONDS)

    order = itertools.product(scale.steps, scale.seeds, SETTINGS)
    studies = [study(setting, seeds, step) for step, seeds, setting in order]
    yield check("check_training.json", "images,ijepa,attention")
    yield speed("ijepa")
    yield from studies[: len(SETTINGS)]
    yield reference("raw.csv", "raw", "--probes=attention,standardised", fits=2)
    yield reference("untrained.csv", "untrained", "--probes=attention,linear")
    yield reference("untrained_grainy.csv", "untrained", "--spots=100")
    yield check("check_others.json", "simclr,float32,linear,audit")
    yield check("check_scores.json", "scores")
    yield check("check_repeats.json", "repeats", *scale.repeats)._replace(optional=True)
    yield from map(speed, ("simclr", "starts"))
    yield from studies[len(SETTINGS) :]


def archive_name(run: Path) -> str:
    return f"{run.parent.name}_{run.name}.zip"


def pack(run: Path, out: Path) -> None:
    """Keeps a run's latest checkpoint, with its log and the files that describe its study."""
    if not (steps := RunFolder(run).steps()):
        return
    workdir = run.parents[2]
    files = [*workdir.glob("*.json"), *run.parent.glob("*.json"), *run.glob("*.json*")]
    files += (run / "checkpoints" / str(steps[-1])).rglob("*")
    with replacing(out / archive_name(run)) as file, zipfile.ZipFile(file, "w") as archive:
        for path in files:
            archive.write(path, path.relative_to(workdir))


def unpack(run: Path, folders: Sequence[Path]) -> None:
    """Restores a run from the first of these folders that has it."""
    kept = [path for folder in folders if (path := folder / archive_name(run)).exists()]
    if kept and not run.exists():
        with zipfile.ZipFile(kept[0]) as archive:
            archive.extractall(run.parents[2])


def _execute(command: Sequence[str], log: Path, deadline: float, grace: float) -> int | None:
    """The command's status, or None if the time ran out."""
    with log.open("a") as output:
        process = subprocess.Popen(
            [sys.executable, *command], cwd=ROOT, stdout=output, stderr=output, process_group=0
        )
    try:
        return process.wait(deadline - grace - time.monotonic())
    except subprocess.TimeoutExpired:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.8 * grace)
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _attempt(task: Task, log: Path, deadline: float, grace: float, needs: float) -> int | None:
    *first, last = task.commands
    for command in first:
        if (status := _execute(command, log, deadline, grace)) != 0:
            return status
    if deadline - grace - time.monotonic() < needs:
        return None
    return _execute(last, log, deadline, grace)


def _fits(files: set[str], most: int) -> bool:
    """Checkpoints are far larger than the other files, so at most half may be those."""
    return len(files) <= most and sum(name.endswith(".zip") for name in files) <= most / 2


def work(
    queue: Iterable[Task],
    scratch: Path,
    folders: Sequence[Path],
    seconds: float,
    most_files: int = 8,
) -> bool:
    """Does the tasks that have no file in `folders`, into the first. False if a vital one fails."""
    deadline, grace = time.monotonic() + seconds, min(_SAVING_SECONDS, seconds / 4)
    out, written = folders[0], set[str]()
    for task in queue:
        failure = f"{task.name}.log"
        names = (task.name, failure) if task.optional else (task.name,)
        if any((folder / name).exists() for folder in folders for name in names):
            continue
        had_all_the_time = not written
        written |= {task.name, *map(archive_name, task.runs)}
        if not _fits(written, most_files):
            print("No more files fit in this call. Run the same command to go on.")
            return True
        print(f"{deadline - time.monotonic():.0f} s left: {task.name}", flush=True)
        for run in task.runs:
            unpack(run, folders)
        # A short call must still try the task that it begins with.
        status = _attempt(task, scratch / failure, deadline, grace, min(task.needs, seconds / 2))
        for run in task.runs:
            pack(run, out)
        if status == 0:
            write_bytes(out / task.name, (scratch / task.name).read_bytes())
            (out / failure).unlink(missing_ok=True)
        elif status is not None or (task.optional and had_all_the_time):
            # A benchmark can't resume, so one that is too long would hold up every later call.
            said = (scratch / failure).read_text(errors="replace")[-4000:]
            write_text(out / failure, f"{said}\nStatus: {status or 'out of time'}\n")
            print(f"{said}\n{task.name} failed. See {out / failure}.", flush=True)
        if status is None:
            print("The time is up. Run the same command to go on.")
            return True
        if status and not task.optional:
            return False
    print("Everything is done.")
    return True


def main(_: Sequence[str]) -> None:
    options, began = flags.FLAGS, time.monotonic()
    if not options.rehearse and platform_of_a_new_process() == "cpu":
        sys.exit("error: JAX finds no GPU or TPU. To try this on the CPU, add --rehearse.")
    results = ROOT / "runs/rehearsal" if options.rehearse else COMMITTED
    folders = [Path(options.out or results), results]
    with tempfile.TemporaryDirectory() as scratch:
        queue = tasks(Path(scratch), REHEARSAL if options.rehearse else Scale(), options.events)
        seconds = 60 * options.minutes - (time.monotonic() - began)
        succeeded = work(queue, Path(scratch), folders, seconds, options.files)
    sys.exit(not succeeded)


if __name__ == "__main__":
    flags.DEFINE_float("minutes", 9, "It ends within this time.", lower_bound=0.5)
    flags.DEFINE_integer("files", 8, "The most files that it writes.", lower_bound=6)
    flags.DEFINE_string("out", None, "For the results. By default experiments/results/accelerator.")
    flags.DEFINE_string("events", None, "The paper's probe events, for experiments.paper_events.")
    flags.DEFINE_bool(
        "rehearse", False, "A few steps, on any device, going on from runs/rehearsal."
    )
    app.run(main)
