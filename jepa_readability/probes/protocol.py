"""What a study needs from a probe, or from any other measurement of a model."""

import abc
import dataclasses
import time
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np

from jepa_readability.data.source import Source
from jepa_readability.formats.arrays import read_npz
from jepa_readability.runtime.errors import InputError, require
from jepa_readability.runtime.files import replacing
from jepa_readability.runtime.plan import Plan, default_plan


@dataclasses.dataclass
class ProbeCheckpoint:
    """The arrays of an unfinished probe, which fall due `seconds` after they were last saved."""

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluator(abc.ABC):
    """A subclass's own fields are its config, which a folder stores beside its results.

    Attributes:
      plan: how to execute it.
      checkpoint: where a long fit may save its progress.
      fingerprint: of the source, if it is a user's.

    Examples:
      >>> class Width(jr.probes.Evaluator):
      ...     name = "width"
      ...
      ...     def rows(self, model, source):
      ...         images = source.probe_set(120, self.plan).inputs
      ...         return [{"target": "width", "score": model.features(images).shape[1]}]
      >>> images = np.random.default_rng(0).random((120, 8, 8))
      >>> jr.evaluate(lambda x: x[:, 0, :, 0], images, probe=Width()).table.score.tolist()
      [8.0]
    """

    name: ClassVar[str]
    plan: Plan = dataclasses.field(default_factory=default_plan)
    checkpoint: ProbeCheckpoint | None = None
    fingerprint: str = ""

    @property
    def is_built_in(self) -> bool:
        return type(self).__module__.startswith("jepa_readability.")

    @property
    def title(self) -> str:
        """Its `name`, which only a class that is passed as an object may lack."""
        return getattr(self, "name", type(self).__name__)

    @property
    def config(self) -> dict[str, Any]:
        own = dataclasses.fields(self)[len(dataclasses.fields(Evaluator)) :]
        config = {field.name: getattr(self, field.name) for field in own}
        return config | ({"source": self.fingerprint} if self.fingerprint else {})

    @abc.abstractmethod
    def rows(self, model: Any, source: Source) -> list[dict]:
        """Rows of the results table, with `target` and `score`, or none if the model diverged."""

    def complete(self, rows: list[dict]) -> list[dict]:
        """`rows` as plain values, with the columns that a probe may leave out."""
        whole = all({"target", "score"} <= row.keys() for row in rows)
        require(whole, f"Each row of the {self.title} probe needs a `target` and a `score`.")
        first = {"probe": self.title, "probe_seed": 0, "noise": 0.0}
        last = {"metric": "score", "collapsed": False}
        rows = [first | row | {k: v for k, v in last.items() if k not in row} for row in rows]
        return [{key: np.asarray(value).item() for key, value in row.items()} for row in rows]
