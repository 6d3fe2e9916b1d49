"""Kills a tiny sweep at random moments, resumes it, and compares its bits with an unbroken one's.

command: python -m experiments.kill_and_resume --kills=100
cost: about 15 minutes on 2 cores
"""

import collections
import json
import multiprocessing
import random
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import jax
from absl import app, flags, logging

from jepa_readability.cli.main import main as command_line
from jepa_readability.training.workdir import Workdir

# Five seeds in places for four: two waves, and seeds that share both a device and a mask bucket.
SWEEP = ["--settings=ijepa_shared_default", "--seeds=1,2,3,4,5", "--stages=train,measure"]
CONFIG = {
    "world.cells": 24,
    "encoder.width": 8,
    "encoder.depth": 1,
    "masks.targets": 2,
    "masks.context_min": 2,
    "views.spots": 30,
    "train.batch": 4,
    "train.steps": 12,
    "plan.seeds_per_device": 2,
    "plan.steps_per_dispatch": 4,
    "record.log_every": 1,
    "record.save_seconds": 0,
    "audit.every": 6,
    "audit.events": 16,
    "probe.events": 120,
    "probe.noise": "0,0.1",
    "measure.spots": 30,
    "measure.steps": 6,
}


def _files(folder: Path) -> set:
    """What is there and how large, which changes with every write."""
    try:
        return {(path, path.stat().st_size) for path in folder.rglob("*") if path.is_file()}
    except FileNotFoundError:  # It was renamed meanwhile.
        return set()


def _sweep(folder: Path, log: Path) -> None:
    jax.config.update("jax_num_cpu_devices", 2)
    overrides = [f"--config.{key}={value}" for key, value in CONFIG.items()]
    sys.stdout = sys.stderr = log.open("w", buffering=1)
    command_line(["run", f"--workdir={folder}", *SWEEP, *overrides])


def live(folder: Path, changes: int | None = None, delay: float = 0) -> bool:
    """Runs the sweep, and kills it `delay` seconds after that many changes to its folder.

    Counting changes puts the kills among the writes, where most of a life is starting up. Returns
    whether the sweep ended by itself.
    """
    # Forked from a process that has only imported the package, which saves seconds each time.
    context, log = multiprocessing.get_context("forkserver"), folder.with_suffix(".log")
    context.set_forkserver_preload(["jepa_readability.study.run"])
    process, seen = context.Process(target=_sweep, args=(folder, log)), _files(folder)
    process.start()
    while changes and process.is_alive():
        time.sleep(0.05)
        before, seen = seen, _files(folder)
        changes -= before != seen
    process.join(None if changes is None else delay)
    process.kill()
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL) or "warning:" in log.read_text():
        raise RuntimeError(f"A resumed sweep complained:\n{log.read_text()}")
    return process.exitcode == 0


def contents(folder: Path) -> dict[str, object]:
    """Every loss, audit, kept state and score. JSON holds floats exactly."""
    study, found = Workdir.open(folder), {"results.csv": (folder / "results.csv").read_bytes()}
    for name in study.configs():
        for seed, run in study.runs(name).items():
            found[f"{name}/{seed}/metrics"] = json.dumps(run.metrics())
            found |= {f"{name}/{seed}/{p.name}": p.read_bytes() for p in run.measurements()}
            for step in run.keep():
                leaves = jax.tree.leaves(run.restore(step))
                found[f"{name}/{seed}/{step}"] = [leaf.tobytes() for leaf in leaves]
    return found


def _stage(folder: Path) -> str:
    if any(folder.glob("settings/*/*/measurements/*")):
        return "measuring"
    return "training" if any(folder.glob("settings/*/*/metrics.jsonl")) else "setting up"


def trial(home: Path, kills: int, seed: int, most_changes: int = 40) -> tuple[dict, list[str]]:
    """The kills by stage with the number of sweeps, and whatever differs from the unbroken one."""
    rng, counts, different = random.Random(seed), collections.Counter[str](), []
    live(home / "unbroken")
    expected = contents(home / "unbroken")
    while kills:
        counts["sweeps"] += 1
        folder, ended = home / str(counts["sweeps"]), False
        while kills and not ended:
            ended = live(folder, rng.randint(1, most_changes), rng.uniform(0, 0.1))
            kills -= not ended
            counts[f"kills while {_stage(folder)}"] += not ended
        if not ended:
            live(folder)
        found = contents(folder)
        different += [
            f"{folder.name}/{k}" for k in found | expected if found.get(k) != expected.get(k)
        ]
        print(dict(counts), different, file=sys.stderr)
    return dict(counts) | {"items compared per sweep": len(expected)}, different


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    with tempfile.TemporaryDirectory() as home:
        counts, different = trial(Path(home), flags.FLAGS.kills, flags.FLAGS.seed)
    print(json.dumps(counts | {"different": different}, indent=2))
    sys.exit(bool(different))


if __name__ == "__main__":
    flags.DEFINE_integer("kills", 100, "How many in all.", lower_bound=1)
    flags.DEFINE_integer("seed", 0, "Of the moments.")
    app.run(main)
