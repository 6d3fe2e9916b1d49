"""`probe` on a pretrained model, beside features taken by hand and scikit-learn's classifiers.

    python -m experiments.features_by_hand cifar10_part.zip

It takes 20 training and 15 test images of each class, and about 10 minutes on one core.
"""

import sys
import tempfile
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler
from transformers import AutoImageProcessor, AutoModel

import jepa_readability

MODEL = "facebook/dinov2-small"
SIZES = {"train": 20, "val": 5, "test": 15}


def unpack(archive: str, folder: Path) -> None:
    """The validation images are the training images that come next."""
    seen = Counter()
    with zipfile.ZipFile(archive) as file:
        for member in sorted(name for name in file.namelist() if name.endswith(".jpg")):
            *_, split, label, name = member.split("/")
            for part in ("train", "val") if split == "train" else ("test",):
                if seen[part, label] < SIZES[part]:
                    seen[part, label] += 1
                    (folder / part / label).mkdir(parents=True, exist_ok=True)
                    (folder / part / label / name).write_bytes(file.read(member))
                    break


@torch.no_grad()
def by_hand(folder: Path) -> dict[str, float]:
    """Of the class token."""
    processor, model = AutoImageProcessor.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    x, y = {}, {}
    for part in SIZES:
        files = sorted(folder.glob(f"{part}/*/*"))
        pixels = processor([Image.open(file) for file in files], return_tensors="pt").pixel_values
        x[part] = torch.cat([model(batch).pooler_output for batch in pixels.split(16)]).numpy()
        y[part] = [file.parent.name for file in files]
    scale = StandardScaler().fit(x["train"]).transform
    ridges = [
        RidgeClassifier(10.0**p * len(y["train"])).fit(scale(x["train"]), y["train"])
        for p in range(-6, 4)
    ]
    ridge = max(ridges[::-1], key=lambda fit: fit.score(scale(x["val"]), y["val"]))
    knn = KNeighborsClassifier(20, metric="cosine", weights=lambda d: np.exp(-d / 0.07))
    return {
        "ridge": ridge.score(scale(x["test"]), y["test"]),
        "knn": knn.fit(x["train"], y["train"]).score(x["test"], y["test"]),
    }


def main(archive: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        unpack(archive, Path(folder))
        for probe, score in by_hand(Path(folder)).items():
            rows = jepa_readability.probe(
                f"hf:{MODEL}", data=folder, probe=probe, overrides={"probe.pooling": "class"}
            )
            print(
                f"{probe}: by hand {score:.3f}, probe {rows.score[0]:.3f} by {rows.pooling[0]}",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
