"""Times the commands and the calls that users wait for, apart from training.

command: python -m experiments.waiting > experiments/results/waiting.csv
cost: about 15 minutes on 2 cores, which must be idle

Each case starts with no compiled program. `cold` is its first time, and `warm` its second, which
for a command is a new process. Arguments choose the cases whose names begin with them.
"""

import concurrent.futures
import itertools
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from experiments.speed.calls import CASES, embeddings

COLUMNS = ["work", "cold", "warm", "peer", "peak_gb"]
# In this order, since the later ones read the study. Its warm run has nothing left to do.
COMMANDS = {
    "run, of 20 steps": "run --data=images.npz --settings=simclr --config.train.steps=20 "
    "--workdir=study",
    "status": "status study",
    "report": "report study",
    "export": "export study/settings/simclr/seed1 --out=encoder{turn}.safetensors",
    "probe, 2,000 × 384": "probe --embeddings=x.npy --factors=y.npy",
    "probe, 60,000 × 768": "probe --embeddings=large_x.npy --factors=large_y.npy",
    "probe, a run's encoder on 2,000 images": "probe --data=images.npz "
    "--encoder=study/settings/simclr/seed1",
    "audit, 2,000 × 384": "audit x.npy",
    "audit, 60,000 × 768": "audit large_x.npy",
    "simulate, 200 events": "simulate --events=200 --out=few{turn}.npz",
    "simulate, 12,000 events": "simulate --events=12000 --out=events{turn}.npz",
    "graph, of 20 steps": "graph --steps=20 --workdir=graph{turn}",
}


def seconds(work: Callable, *arguments: object, **options: object) -> float:
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


def race(name: str) -> dict:
    """In a process of its own, so that the peak is ours, with Python and the inputs."""
    ours, peer = CASES[name]()
    times = {"cold": seconds(ours), "warm": seconds(ours)}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    first = seconds(peer)  # With its imports, which matter unless it is slow.
    return {"work": name, **times, "peer": first if first > 15 else seconds(peer), "peak_gb": peak}


def calls(names: list[str], folder: Path) -> Iterator[dict]:
    for number, name in enumerate(names):
        os.environ["XDG_CACHE_HOME"] = str(folder / f"cache{number}")
        with concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn")
        ) as pool:
            yield pool.submit(race, name).result()


def commands(names: list[str], folder: Path) -> Iterator[dict]:
    for prefix, size in (("large_", (60_000, 768)), ("", (2000, 384))):
        x, y = embeddings(*size, 10)
        np.save(folder / f"{prefix}x.npy", x)
        np.save(folder / f"{prefix}y.npy", y)
    np.savez(folder / "images.npz", images=x[:, :256].reshape(-1, 16, 16), label=y)
    program = Path(sys.executable).with_name("jepa-readability")
    for name in names:
        env = os.environ | {"XDG_CACHE_HOME": str(folder / name)}
        options = {"cwd": folder, "env": env, "check": True, "capture_output": True}
        yield {"work": name} | {
            turn: seconds(
                subprocess.run, [program, *COMMANDS[name].format(turn=turn).split()], **options
            )
            for turn in ("cold", "warm")
        }


if __name__ == "__main__":
    os.environ["HF_HOME"] = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
    wanted = tuple(sys.argv[1:]) or ("",)
    with tempfile.TemporaryDirectory() as scratch:
        rows = itertools.chain(
            calls([name for name in CASES if name.startswith(wanted)], Path(scratch)),
            commands([name for name in COMMANDS if name.startswith(wanted)], Path(scratch)),
        )
        print(*COLUMNS, sep=",")
        for row in rows:
            line = pd.DataFrame([row], columns=COLUMNS)
            line.to_csv(sys.stdout, header=False, index=False, float_format="%.3g")
            sys.stdout.flush()
