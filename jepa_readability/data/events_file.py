"""The file of events that `simulate` writes and `probe` reads."""

import os
from typing import IO

import numpy as np

from jepa_readability.formats.arrays import read_npz
from jepa_readability.runtime.errors import require
from jepa_readability.simulator import Events, World

_PER_PARTICLE = {"mask": (), "xy": (2,), "z": (2,), "energy": ()}
_SCALARS = {"face": "world.face", "spots": "measure.spots"}


def write_events(file: IO[bytes], events: Events, world: World, spots: int) -> None:
    np.savez(file, **events._asdict(), face=world.face, spots=spots)


def read_events(path: str | os.PathLike, *, images: bool) -> tuple[dict[str, np.ndarray], dict]:
    """The arrays, and the config values that they show. Images are large, and so optional."""
    arrays = read_npz(path, [*_PER_PARTICLE, *["image"] * images], list(_SCALARS))

    def check(key: str, fits: bool) -> None:
        values = arrays[key]
        require(
            fits and np.can_cast(values.dtype, np.float64) and np.isfinite(values).all(),
            f"`{key}` {values.shape} in {path} is not as `simulate` writes it. Simulate again.",
        )

    layout = arrays["mask"].shape
    for key, tail in _PER_PARTICLE.items():
        check(key, len(layout) == 2 and arrays[key].shape == (*layout, *tail))
    config: dict = {"probe.events": layout[0]}
    for key in arrays.keys() & _SCALARS:
        check(key, arrays[key].size == 1)
        value = arrays[key].item()
        check(key, value > 0)
        config[_SCALARS[key]] = (value,) if key == "spots" else value
    if images:
        shape = arrays["image"].shape
        check("image", len(shape) == 4 and shape[0] == layout[0] and shape[1] == shape[2])
        config |= {"world.cells": shape[1], "world.layers": shape[3]}
    return arrays, config
