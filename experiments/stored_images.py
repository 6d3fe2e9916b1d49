"""Peak memory, and loading's share of a step, on stand-ins for dSprites and Shapes3D at full size.

command: python -m experiments.stored_images dsprites|shapes3d FOLDER
cost: about 2 minutes each, and 6 GB in the temporary folder
"""

import argparse
import json
import multiprocessing
import operator
import resource
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

import h5py
import jax
import numpy as np

from jepa_readability import run
from jepa_readability.study.run import prepare
from jepa_readability.training.stack import Stack
from jepa_readability.training.trainer import Layout

SETTING = "ijepa_shared_default"


def factors(*levels: int) -> np.ndarray:
    """Every combination, sorted as the real sets are."""
    return np.indices(levels).reshape(len(levels), -1).T


def squares(x: np.ndarray, y: np.ndarray, radius: np.ndarray) -> np.ndarray:
    rows, columns = (np.abs(np.arange(64) - at[:, None]) < radius[:, None] for at in (y, x))
    return (rows[:, :, None] & columns[:, None]).view(np.uint8)


def dsprites(path: Path) -> None:
    classes = factors(1, 3, 6, 40, 32, 32)
    others = {"latents_classes": classes, "latents_values": classes / 2, "metadata": np.array({})}
    np.savez(path, **others)
    header = {"descr": "|u1", "fortran_order": False, "shape": (len(classes), 64, 64)}
    with (
        zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("imgs.npy", "w", force_zip64=True) as file,
    ):
        np.lib.format.write_array_header_1_0(file, header)
        for part in np.split(classes, 180):
            file.write(squares(16 + part[:, 4], 16 + part[:, 5], 5 + part[:, 2]).tobytes())


def shapes3d(path: Path) -> None:
    labels = factors(10, 10, 10, 8, 4, 15)
    with h5py.File(path, "w") as file:
        file["labels"] = labels / 10
        shape, chunks = (len(labels), 64, 64, 3), (15_000, 4, 4, 3)
        images = file.create_dataset("images", shape, "u1", chunks=chunks, compression=1)
        for i, part in enumerate(np.split(labels, 32)):
            inside = squares(25 + part[:, 5], 30 + part[:, 4], 8 + part[:, 3])[..., None]
            images[15_000 * i : 15_000 * (i + 1)] = inside * np.uint8(
                20 + 25 * part[:, None, None, :3]
            )


def cpu_seconds(work: Callable[[], object], rounds: int) -> float:
    times = []
    for _ in range(1 + rounds):
        start = time.process_time()
        jax.block_until_ready(work())
        times.append(time.process_time() - start)
    return float(np.median(times[1:]))


def measure(path: Path) -> dict:
    options = {"settings": [SETTING], "seeds": [1], "data": path, "overrides": {"train.steps": 20}}
    start = time.process_time()
    trainer = prepare(**options)[0].settings[0].trainer
    opening = time.process_time() - start
    run(path.with_suffix(".study"), **options)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9

    keys, draw = iter(jax.random.split(jax.random.key(0), 100)), jax.jit(operator.call)
    source = jax.device_put(trainer.source)
    loading = cpu_seconds(lambda: draw(source, next(keys)), 40)
    stack = Stack(trainer, Layout(1, 1)).load([jax.device_get(trainer.init(1))])
    steps = stack.reach(0)
    step = cpu_seconds(lambda: stack.advance([steps]), 4) / steps
    return {"opening_s": opening, "peak_gb": peak, "loading_s": loading, "step_s": step}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=("dsprites", "shapes3d"))
    parser.add_argument("folder", type=Path)
    name, folder = vars(parser.parse_args()).values()
    folder.mkdir(parents=True, exist_ok=True)
    writer, file = (dsprites, "dsprites.npz") if name == "dsprites" else (shapes3d, "shapes3d.h5")
    if not (folder / file).exists():
        # In a process of its own, so that writing doesn't count towards the peak.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(writer, [folder / file])
    print(json.dumps(measure(folder / file)))
