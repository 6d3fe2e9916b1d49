"""Times the commands and the calls that users wait for, apart from training and the audit.

command: python -m experiments.waiting > experiments/results/waiting.csv
cost: about 8 minutes on 2 cores, which must be idle

Each case starts with no compiled program. `cold` is its first time, and `warm` its second, which
for a command is a new process. Arguments choose the cases whose names begin with them.
"""

import concurrent.futures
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

# In this order, since the later ones read the study. Its warm run has nothing left to do.
COMMANDS = {
    "run, of 20 steps": "run --data=images.npz --settings=simclr --config.train.steps=20 "
    "--workdir=study",
    "status": "status study",
    "report": "report study",
    "export": "export study/settings/simclr/seed1 --out=encoder{turn}.safetensors",
    "probe, 2,000 × 384": "probe --embeddings=x.npy --factors=y.npy",
    "audit, 2,000 × 384": "audit x.npy",
    "simulate, 12,000 events": "simulate --events=12000 --out=events{turn}.npz",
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
    x, y = embeddings(2000, 384, 10)
    np.save(folder / "x.npy", x)
    np.save(folder / "y.npy", y)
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
        rows = [
            *calls([name for name in CASES if name.startswith(wanted)], Path(scratch)),
            *commands([name for name in COMMANDS if name.startswith(wanted)], Path(scratch)),
        ]
    pd.DataFrame(rows).to_csv(sys.stdout, index=False, float_format="%.3g")
