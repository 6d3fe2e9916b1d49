"""CIFAR-10 images (Krizhevsky, 2009), and the features that two pretrained models give them."""

import io
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

MODELS = {"dinov2": "facebook/dinov2-small", "resnet": "microsoft/resnet-50"}
_SIDE = 112


def images(archive: str, per_class: int) -> tuple[np.ndarray, np.ndarray]:
    """The first training images of each class, from a zip of `train/CLASS/NUMBER.jpg`."""
    with zipfile.ZipFile(archive) as file:
        names = [Path(name) for name in sorted(file.namelist()) if "/train/" in name]
        names = [name for name in names if name.suffix and int(name.stem) < per_class]
        pixels = [np.asarray(Image.open(io.BytesIO(file.read(str(name))))) for name in names]
    return np.stack(pixels), np.unique([x.parent.name for x in names], return_inverse=True)[1]


def features(archive: str, cache: Path, per_class: int = 300) -> dict[str, np.ndarray]:
    """The `images`, their `label`, and each model's own embedding. They are kept in `cache`."""
    if not cache.exists():
        pixels, label = images(archive, per_class)
        embedded = {name: embed(model, pixels) for name, model in MODELS.items()}
        np.savez(cache, images=pixels, label=label, **embedded)
    return dict(np.load(cache))


def embed(name: str, pixels: np.ndarray) -> np.ndarray:
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained(name).eval()
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    inputs = ((torch.tensor(pixels) / 255 - mean) / std).permute(0, 3, 1, 2)
    with torch.no_grad():
        batches = (
            torch.nn.functional.interpolate(x, _SIDE, mode="bicubic") for x in inputs.split(50)
        )
        return torch.cat([model(x).pooler_output.flatten(1) for x in batches]).numpy()
