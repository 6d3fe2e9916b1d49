"""The commands that wrote the folders `tests/format1*`. Those of `run` stopped at step 20."""

from pathlib import Path

import numpy as np
from PIL import Image

from tests import tiny
from tests.graph.tu_sets import awkward_parts, write_set

TESTS = Path(__file__).parents[1]
HOME = f"settings/{tiny.SETTING}"
STUDY = ["run", f"--settings={tiny.SETTING}", "--seeds=1,2"]
STUDY += tiny.flags(**{"measure.steps": 20, "measure.probes": "linear,movement"})
GRAPH = ["graph", "--settings=baseline", "--steps=6", "--config.train.batch=8"]
GRAPH += ["--config.model.depth=0", "--config.model.width=4"]
GRAPH += ["--config.synthetic.papers=30", "--config.synthetic.width=8"]


def images_command(folder):
    """Writes the images, which are bars of two kinds at any height."""
    rng = np.random.default_rng(0)
    kind, height = rng.integers(2, size=240), rng.integers(8, size=240)
    images = rng.integers(40, size=(240, 8, 8), dtype=np.uint8)
    images[np.arange(240), height] += np.where(kind, 200, 100).astype(np.uint8)[:, None]
    np.savez(folder / "bars.npz", images=images, kind=kind, height=height.astype(float))
    keys = {k: v for k, v in tiny.CONFIG.items() if not k.startswith(("world", "views", "measure"))}
    del keys["probe.noise"]
    flags = [f"--config.{key}={value}" for key, value in keys.items()]
    settings = f"--settings={tiny.SETTING},simclr_shared"
    return ["run", f"--data={folder / 'bars.npz'}", settings, "--seeds=1", *flags]


def patches_command(folder):
    flags = "train.batch=12", "model.width=8", "model.depth=1", "patches.count=4", "patches.draws=2"
    graphs = write_set(folder / "TOY", awkward_parts())
    return ["graph", f"--tu={graphs}", "--steps=10", "--seeds=1", *(f"--config.{x}" for x in flags)]


def contents(folder):
    """Every file but the locks."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if not path.name.endswith("lock")}


def write_photos(folder):
    """Two classes of 8 × 8 PNG files, which differ in where they are bright."""
    rng = np.random.default_rng(0)
    for number in range(150):
        name = ("left", "right")[number % 2]
        image = rng.integers(160, size=(8, 8, 3), dtype=np.uint8)
        image[:, 4 * (number % 2) :][:, :4] += 12
        (folder / "photos" / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / "photos" / name / f"{number:03}.png")
    return folder / "photos"


def planted_command(folder):
    keys = "encoder.width=8", "encoder.depth=1", "train.batch=8", "train.steps=40"
    keys += "plan.precision=float32", "audit.every=0", "record.log_every=10", "measure.steps=20"
    words = "--settings=simclr", "--seeds=1", "--plant=pattern:0.5"
    return ["run", f"--data={write_photos(folder)}", *words, *(f"--config.{x}" for x in keys)]


def save_command(folder):
    """With `--save`, it wrote `tests/format1_saved.safetensors`."""
    encoder = TESTS / "format1_encoder.safetensors"
    return ["probe", images_command(folder)[1], f"--encoder={encoder}"]
