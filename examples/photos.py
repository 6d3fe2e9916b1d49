"""Writes a small folder to try the recipes on: tiles of the two photographs in scikit-learn.

python examples/photos.py photos
"""

import itertools
import sys
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_sample_image

SIDE = 32

for name in ("china", "flower"):
    photo, folder = load_sample_image(f"{name}.jpg"), Path(sys.argv[1], name)
    folder.mkdir(parents=True, exist_ok=True)
    for y, x in itertools.product(*(range(0, n - SIDE + 1, SIDE) for n in photo.shape[:2])):
        Image.fromarray(photo[y : y + SIDE, x : x + SIDE]).save(folder / f"{y}-{x}.png")
