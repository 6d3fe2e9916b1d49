"""Every run of the zoo, and its checkpoints, which a folder keeps so that rules can be retried."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from experiments.zoo import images, worlds
from experiments.zoo.design import WORLDS, Checkpoint, Run
from jepa_readability.runtime.files import replacing


def runs(families: Sequence[str]) -> Iterator[Run]:
    for family in families:
        yield from (worlds if family in WORLDS else images).runs(family)


def checkpoints(run: Run, cifar: str, folder: Path) -> list[Checkpoint]:
    path = folder / f"{'-'.join(map(str, run))}.npz"
    if not path.exists():
        trained = list(worlds.train(run) if run.family in WORLDS else images.train(run, cifar))
        arrays = {name: np.stack([x.arrays[name] for x in trained]) for name in trained[0].arrays}
        with replacing(path) as file:
            np.savez(file, figures=[x[:3] for x in trained], **arrays)
    arrays = dict(np.load(path))
    return [
        Checkpoint(int(step), loss, score, {name: x[i] for name, x in arrays.items()})
        for i, (step, loss, score) in enumerate(arrays.pop("figures"))
    ]
