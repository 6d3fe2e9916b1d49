"""The amplitude that each layer of three pretrained models needs to show a planted pattern.

    python -m experiments.planted_layers --data=cifar10_part.zip

Each model adds its rows to `results/planted_layers.csv`, and one that has rows is skipped. The
images are 720 training images of CIFAR-10, drawn at random, and enlarged to 112 pixels.
"""

import io
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
from absl import app, flags
from PIL import Image

import jepa_readability

MODELS = ("facebook/dinov2-small", "microsoft/resnet-50", "google/vit-base-patch16-224")
PLANT, IMAGES, SIDE = "pattern:0.01,0.03,0.1,0.3,1", 720, 112
COLUMNS = ["model", "setting", "layer", "amplitude", "target", "noise", "score", "low", "high"]

_DATA = flags.DEFINE_string("data", None, "A zip with train and test folders.", required=True)
_MODELS = flags.DEFINE_list("models", list(MODELS), "Names on the Hugging Face hub.")
_ROWS = flags.DEFINE_string(
    "rows", str(Path(__file__).parent / "results/planted_layers.csv"), "The table to add to."
)


def main(_: list[str]) -> None:
    with zipfile.ZipFile(_DATA.value) as whole:
        names = sorted(x for x in whole.namelist() if "/train/" in x and not x.endswith("/"))
        chosen = np.random.default_rng(0).choice(names, IMAGES, replace=False)
        images = np.stack([Image.open(io.BytesIO(whole.read(name))) for name in chosen])
    table = Path(_ROWS.value)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(data := Path(folder, "images.npz"), images=images)
        for model in _MODELS.value:
            if table.exists() and model in set(pd.read_csv(table).model):
                continue
            rows = jepa_readability.probe(
                f"hf:{model}", data=data, layers="all", plant=PLANT, image_size=SIDE
            )
            rows = rows.assign(model=model)[COLUMNS]
            rows.to_csv(
                table, mode="a", header=not table.exists(), index=False, float_format="%.4g"
            )


if __name__ == "__main__":
    app.run(main)
