"""Scores one layer after another on the same examples, and keeps what a `Result` needs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jepa_readability.audit import collapse_figures
from jepa_readability.data.folds import DRAWS
from jepa_readability.data.source import ProbeSet
from jepa_readability.data.statistics import Score
from jepa_readability.encoders.candidates import RAW
from jepa_readability.encoders.layers import Layer
from jepa_readability.probes.features import FeatureProbe, Scores
from jepa_readability.probes.protocol import Evaluator
from jepa_readability.report.layers import FIGURES
from jepa_readability.report.scores import CONSTANT
from jepa_readability.runtime.errors import note, require, warn
from jepa_readability.runtime.options import option
from jepa_readability.scoring.predicted import Predicted
from jepa_readability.scoring.result import Result

_WIDEST_AUDITED = 4096  # A wider covariance would cost more than the probes.


@dataclasses.dataclass
class Scorecard:
    """In each method, `where` has the `setting` and other columns that say whose scores they are.

    Attributes:
      audits: whether each layer also gets the figures of collapse.
    """

    probe: Evaluator
    audits: bool
    _rows: list[dict] = dataclasses.field(default_factory=list)
    _predicted: list[Predicted] = dataclasses.field(default_factory=list)
    _split: str = ""

    def score(self, where: Mapping[str, Any], layer: Layer, examples: ProbeSet) -> None:
        assert isinstance(self.probe, FeatureProbe)
        self.add(where, layer, self.probe.score(layer.features, examples), examples)

    def add(
        self, where: Mapping[str, Any], layer: Layer, scores: Scores, examples: ProbeSet
    ) -> None:
        if not self._split:
            self._split = _protocol(examples, getattr(self.probe, "shots", 0))
            note(self._split)
        details = _figures(layer.vectors, where["setting"]) if self.audits else {}
        if layer.name:
            details["layer_name"] = layer.name
        self._add_scores(where, scores, examples, details)

    def score_constant(self, where: Mapping[str, Any], examples: ProbeSet) -> None:
        """The guess that sees no image, for the targets that the probe has read."""
        assert isinstance(self.probe, FeatureProbe)
        rows, outcomes = self.probe.constant(examples)
        targets = {row["target"] for row in self._rows}
        scores = Scores([row for row in rows if row["target"] in targets], outcomes)
        self._add_scores({"setting": CONSTANT, **where}, scores, examples, {})

    def add_rows(self, where: Mapping[str, Any], rows: list[dict]) -> None:
        """Rows that an evaluator has completed."""
        first = {"setting": where["setting"], "layer": where.get("layer")}
        self._rows += [first | row | {"copy": "none", "step": 0, **where} for row in rows]

    def _add_scores(
        self, where: Mapping[str, Any], scores: Scores, examples: ProbeSet, details: dict
    ) -> None:
        self.add_rows(where, [row | details for row in self.probe.complete(scores.rows)])
        self._predicted += [Predicted.of(where, outcome, examples) for outcome in scores.outcomes]

    def result(self, own: list[str], seed: int, planted: np.ndarray | None = None) -> Result:
        """`own` are the settings that are no references, and `planted` is a pair of examples."""
        require(self._rows, f"The {self.probe.title} probe gave no rows.")
        rows = pd.DataFrame(self._rows).assign(seed=seed)
        types = {"layer": "Int64", "step": "Int64"} | {k: float for k in Score._fields if k in rows}
        return Result(rows.astype(types), self._predicted, own, self._split, planted)


def warn_of_sample(used: int, count: int, what: str) -> None:
    if used < count:
        warn(
            f"Probing {used:,} of {count:,} {what}, chosen at random. "
            f"{option('events')} changes that."
        )


def _protocol(examples: ProbeSet, shots: int) -> str:
    if len(examples.folds) > 1:
        rows = f"Rows: each of {examples.size:,} is tested in one of {len(examples.folds)} folds."
    elif examples.folds:
        (fold,) = examples.folds
        rows = f"Rows: {len(fold.train):,} train and {len(fold.test):,} test."
    else:
        sizes = (split.stop - split.start for split in examples.splits)
        rows = "Rows: {:,} train, {:,} validate and {:,} test.".format(*sizes)
    return f"{rows} Each of {DRAWS} fits learns from {shots:,} of each class." if shots else rows


def _figures(vectors: np.ndarray, setting: str) -> dict[str, Any]:
    width = vectors.shape[1]
    if 2 <= width <= _WIDEST_AUDITED:
        figures = collapse_figures(vectors)
        kinds = ",".join(figures["collapse"]) or "none"
        return {key: figures[key] for key in FIGURES} | {"collapse": kinds}
    if setting != RAW:
        warn(f"Collapse figures need a width of 2 to {_WIDEST_AUDITED:,}, not {width}.")
    return dict.fromkeys(FIGURES)
