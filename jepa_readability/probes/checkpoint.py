"""Checkpoint of an unfinished attention probe."""

import dataclasses
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jepa_readability.formats.arrays import read_npz
from jepa_readability.runtime.errors import InputError
from jepa_readability.runtime.files import replacing


@dataclasses.dataclass
class ProbeCheckpoint:
    """One tree of arrays, which falls due `seconds` after it was last saved."""

    path: Path
    seconds: float
    _saved: float = dataclasses.field(default_factory=time.monotonic, init=False)

    @property
    def due(self) -> bool:
        return time.monotonic() - self._saved >= self.seconds

    def save(self, tree: Any) -> None:
        with replacing(self.path) as file:
            np.savez(file, **_named(tree))
        self._saved = time.monotonic()

    def restore_like(self, template: Any) -> Any:
        names = list(_named(template))
        try:
            arrays = read_npz(self.path, names)
        except InputError as error:
            raise InputError(
                f"The unfinished probe {self.path} is damaged. Delete it to fit that probe anew."
            ) from error
        return jax.tree.unflatten(jax.tree.structure(template), [arrays[name] for name in names])


def _named(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
