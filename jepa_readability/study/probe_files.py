"""The files that `probe` may write: a plot, pictures, and the embeddings."""

import os
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import safetensors.numpy

from jepa_readability.data.source import ProbeSet
from jepa_readability.encoders.model import Model
from jepa_readability.probes.pictures import look_inside
from jepa_readability.report import drawing
from jepa_readability.report.pictures import inside
from jepa_readability.report.score_figures import check_plot
from jepa_readability.runtime.errors import require
from jepa_readability.runtime.files import local_path, write_bytes
from jepa_readability.runtime.options import option


class ProbeFiles(NamedTuple):
    plot: Path | None
    pictures: Path | None
    save: Path | None

    @classmethod
    def of(cls, *paths: str | os.PathLike | None) -> Self:
        return cls._make(None if path is None else local_path(path) for path in paths)

    def check(self, *, encodes: bool, has_plant: bool, has_curve: bool) -> None:
        """Refuses, before the work, a file that it won't fill or that can't be written."""
        if self.plot:
            require(
                has_curve,
                f"{option('plot')} draws scores by layer or by amplitude. Add "
                f"{option('layers', 'all')}, or {option('plant')}.",
            )
            check_plot("plot", self.plot)
        if self.pictures:
            require(
                encodes,
                f"{option('pictures')} needs an encoder, and ridge, knn or {option('layers')}. "
                "Leave it out.",
            )
            check_plot("pictures", self.pictures)
        if self.save:
            require(
                encodes and not has_plant,
                f"{option('save')} needs an encoder, ridge or knn, and no {option('plant')}.",
            )
            require(
                self.save.suffix == ".safetensors" and not self.save.exists(),
                f"{option('save')} must name a .safetensors file that doesn't exist, not "
                f"{self.save}.",
            )

    def write_of_encoder(self, model: Model, examples: ProbeSet, vectors: np.ndarray) -> None:
        if self.save:
            arrays = {**examples.factors, "subject": examples.groups, "embeddings": vectors}
            saved = {key: np.array(x, order="C") for key, x in arrays.items() if x is not None}
            write_bytes(self.save, safetensors.numpy.save(saved))
        if self.pictures:
            some = examples.inputs[:200]
            span = np.min(some).item(), np.max(some).item()
            seen = look_inside(model, examples.inputs, vectors, examples.splits, span)
            drawing.save(inside(seen), self.pictures)
