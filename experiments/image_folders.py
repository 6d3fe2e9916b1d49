"""The time and peak memory of opening a folder of small JPEGs.

    python -m experiments.image_folders cifar10_part.zip 1
    python -m experiments.image_folders cifar10_part.zip 10

The zip's images are unpacked into a temporary folder, and linked that many times over.
"""

import resource
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from jepa_readability.data.files import read_dataset


def main(archive: str, copies: str) -> None:
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(archive) as file:
        file.extractall(folder)
        for image in list(Path(folder).rglob("*.jpg")):
            for copy in range(1, int(copies)):
                image.with_name(f"{copy}-{image.name}").hardlink_to(image)
        wall, cpu = time.monotonic(), time.process_time()
        count = read_dataset(Path(folder)).images.shape[0]
        wall, cpu = time.monotonic() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{count:,} images: {wall:.1f} s, {cpu:.1f} s of CPU time, a peak of {peak:.2f} GB")


if __name__ == "__main__":
    main(*sys.argv[1:])
