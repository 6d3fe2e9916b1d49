"""`train.init`: the trained encoder from which a run starts."""

import dataclasses
import functools
from pathlib import Path
from typing import Self

import numpy as np
from flax.traverse_util import flatten_dict

from jepa_readability.data.dataset import Dataset
from jepa_readability.encoders.saved import SavedEncoder, checksum
from jepa_readability.runtime.config import Keys
from jepa_readability.runtime.errors import require
from jepa_readability.runtime.options import option
from jepa_readability.training.trainer import State

KEY = "train.init"


@dataclasses.dataclass(frozen=True, eq=False)
class Start:
    saved: SavedEncoder

    @classmethod
    def read(cls, path: Path) -> Self:
        require(path.exists(), f"{option(KEY)} names {path}, which doesn't exist.")
        return cls(SavedEncoder.read(path, None, "default"))

    @property
    def encoder_keys(self) -> Keys:
        return {key: x for key, x in self.saved.config.items() if key.startswith("encoder.")}

    @functools.cached_property
    def description(self) -> str:
        """What a folder records. It names no path, so the file may move."""
        saved = self.saved
        digest = checksum(flatten_dict(saved.variables, sep="/"), "")[:16]
        origin = "a checkpoint"
        if saved.step is not None:
            origin = f"{saved.config['objective']} at step {saved.step}"
        return f"{origin} ({saved.copy} copy, weights {digest})"

    def require_fit(self, identity: Keys, state: State) -> None:
        """Refuses a setting with another encoder. `state` needs only its shapes."""
        own = self.encoder_keys
        for key in sorted({*own, "encoder.module"}):
            require(
                np.array_equal(own.get(key, ""), identity.get(key, "")),
                f"The encoder of {option(KEY)} has {key} {own.get(key)}, and this one "
                f"{identity.get(key)}. Make them agree.",
            )
        found, wanted = (
            {name: np.shape(x) for name, x in flatten_dict(tree, sep="/").items()}
            for tree in (self.saved.variables["params"], state.params["encoder"])
        )
        for name in sorted({*found, *wanted}):
            require(
                found.get(name) == wanted.get(name),
                f"The weight {name} of {option(KEY)} is {found.get(name)}, but these images need "
                f"{wanted.get(name)}. Give images with as many channels as it was trained on.",
            )

    def require_unseen(self, data: Dataset) -> None:
        if exposure := self.saved.exposure:
            met = exposure.seen(data)[data.splits.test].sum()
            require(
                not met,
                f"The encoder of {option(KEY)} was trained on {met:,} of the images that would "
                f"test this study. Give {option('data.split')}, with other images to test on.",
            )
