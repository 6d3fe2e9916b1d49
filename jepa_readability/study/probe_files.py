"""The files that `probe` may write: a plot, pictures, the embeddings and the predictions."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np

from jepa_readability.data.source import ProbeSet
from jepa_readability.encoders.layers import Layer
from jepa_readability.encoders.model import Model
from jepa_readability.probes.features import Outcome
from jepa_readability.probes.pictures import look_inside
from jepa_readability.report import drawing, score_figures
from jepa_readability.report.pictures import inside
from jepa_readability.report.score_figures import check_plot
from jepa_readability.report.scores import as_csv
from jepa_readability.runtime.errors import require
from jepa_readability.runtime.files import local_path, write_text
from jepa_readability.runtime.options import option
from jepa_readability.scoring.result import Result
from jepa_readability.scoring.score import LONE
from jepa_readability.study.saved_rows import Probed, save


@dataclasses.dataclass
class ProbeFiles:
    plot: Path | None
    pictures: Path | None
    save: Path | None
    predictions: Path | None
    _probed: dict[str, Probed] = dataclasses.field(default_factory=dict)
    _examples: ProbeSet | None = None

    @classmethod
    def of(cls, *paths: str | os.PathLike | None) -> Self:
        return cls(*(None if path is None else local_path(path) for path in paths))  # type: ignore[arg-type]

    def check(self, *, encodes: bool, has_plant: bool, has_curve: bool, predicts: bool) -> None:
        """Refuses, before the work, a file that it won't fill or that can't be written."""
        if self.plot:
            require(
                has_curve,
                f"{option('plot')} draws scores by layer, amplitude or encoder. Add "
                f"{option('layers', 'all')}, {option('plant')} or a second encoder.",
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
        if self.predictions:
            require(predicts, f"{option('predictions')} needs a probe such as ridge or knn.")
            require(
                self.predictions.suffix == ".csv" and not self.predictions.exists(),
                f"{option('predictions')} must name a .csv file that doesn't exist, not "
                f"{self.predictions}.",
            )

    def inspect(
        self,
        setting: str,
        model: Model,
        examples: ProbeSet,
        layer: Layer,
        outcomes: Sequence[Outcome],
    ) -> None:
        """Keeps what is to be saved, and draws the pictures of the first encoder."""
        if self.pictures and self._examples is None:
            some = examples.inputs[:200]
            span = np.min(some).item(), np.max(some).item()
            seen = look_inside(model, examples.inputs, layer.vectors, examples.splits, span)
            drawing.save(inside(seen), self.pictures)
        self._examples = examples
        if self.save:
            self._probed[setting] = Probed(layer, outcomes)

    def write(self, result: Result, by_layer: bool) -> None:
        if self.save and self._examples:
            first, *others = self._probed.values()
            save(self.save, self._probed if others else {LONE: first}, self._examples)
        if self.predictions:
            write_text(self.predictions, as_csv(result.predictions))
        if self.plot:
            figure = score_figures.by_layer(result.rows) if by_layer else result.plot()
            drawing.save(figure, self.plot)
