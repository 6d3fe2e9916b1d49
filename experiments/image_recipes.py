"""The `images` preset on Fashion-MNIST and CIFAR-10: the search for its recipe, and its results.

    python -m experiments.image_recipes --data=fashion --settings=ijepa,simclr --seeds=1,2,3
    python -m experiments.image_recipes --data=cifar10_part.zip --search --set=train.steps=500

`fashion` is Debian's `dataset-fashion-mnist`. With `--search` the official test images are left
out, and scores are of held-out training images. Each run adds its rows to
`results/image_recipes.csv`, or to `results/image_search.csv`, and a run that has rows is skipped.
"""

import gzip
import hashlib
import itertools
import time
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
from absl import app, flags
from filelock import FileLock

import jepa_readability

_DATA = flags.DEFINE_string("data", "fashion", "`fashion`, or a zip with train and test folders.")
_SETTINGS = flags.DEFINE_list("settings", ["ijepa", "simclr"], "Settings, or references.")
_SEEDS = flags.DEFINE_list("seeds", ["1", "2", "3"], "The training seeds.")
_SET = flags.DEFINE_multi_string("set", [], "KEY=VALUE, a change to the preset.")
_SEARCH = flags.DEFINE_bool("search", False, "Leave out the official test images.")
_WORKDIR = flags.DEFINE_string("workdir", "runs/image_recipes", "Where the runs' folders go.")
_RESULTS = flags.DEFINE_string("results", str(Path(__file__).parent / "results"), "For the rows.")
FASHION = Path("/usr/share/datasets/fashion-mnist")


def prepared(name: str, search: bool, folder: Path) -> Path:
    """The file to train on."""
    path = (
        folder
        / f"{Path(name).stem}{'-train' if search else ''}.{'npz' if name == 'fashion' else 'zip'}"
    )
    if name != "fashion" and not search:
        return Path(name)
    if path.exists():
        return path
    if name != "fashion":
        with zipfile.ZipFile(name) as whole, zipfile.ZipFile(path, "w") as part:
            for member in (x for x in whole.namelist() if "/train/" in x):
                part.writestr(member, whole.read(member))
        return path

    def read(part: str, kind: str, header: int) -> np.ndarray:
        return np.frombuffer(
            gzip.decompress((FASHION / f"{part}-{kind}-ubyte.gz").read_bytes())[header:], "u1"
        )

    parts = ["train"] if search else ["train", "t10k"]
    images = np.concatenate([read(part, "images-idx3", 16) for part in parts]).reshape(-1, 28, 28)
    label = np.concatenate([read(part, "labels-idx1", 8) for part in parts])
    np.savez(
        path,
        images=images,
        label=label,
        split=np.where(np.arange(len(label)) < 60_000, "train", "test"),
    )
    return path


def main(_: list[str]) -> None:
    (folder := Path(_WORKDIR.value)).mkdir(parents=True, exist_ok=True)
    table = Path(_RESULTS.value, "image_search.csv" if _SEARCH.value else "image_recipes.csv")
    with FileLock(folder / "lock"):
        data = prepared(_DATA.value, _SEARCH.value, folder)
    overrides = {"measure.references": (), "measure.steps": ()} | dict(
        x.split("=") for x in _SET.value
    )
    for seed, setting in itertools.product(map(int, _SEEDS.value), _SETTINGS.value):
        run = {
            "data": Path(_DATA.value).stem,
            "setting": setting,
            "changes": " ".join(_SET.value),
            "seed": seed,
        }
        stored = (
            pd.read_csv(table, na_filter=False)[list(run)].to_dict("records")
            if table.exists()
            else []
        )
        if run in stored:
            continue
        workdir, start = (
            folder / hashlib.sha256(f"{run} {data}".encode()).hexdigest()[:12],
            time.process_time(),
        )
        rows = jepa_readability.run(
            workdir,
            data=data,
            settings=[setting],
            seeds=[seed],
            overrides=overrides,
            stages=["train", "measure"],
        )
        for row in (
            rows[rows.metric == "accuracy"].sort_values("probe", ascending=False).itertuples()
        ):
            run |= {row.probe: row.score, f"{row.probe}_pooling": row.pooling}
        run |= {
            "audit": rows.audit[0],
            "collapsed": rows.collapsed.any(),
            "core_minutes": (time.process_time() - start) / 60,
        }
        with FileLock(folder / "lock"):
            pd.DataFrame([run]).to_csv(
                table, mode="a", header=not table.exists(), index=False, float_format="%.4g"
            )


if __name__ == "__main__":
    app.run(main)
