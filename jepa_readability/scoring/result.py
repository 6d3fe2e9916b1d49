"""What `score` and `evaluate` return."""

import functools
import html
import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from jepa_readability.data.plants import TARGETS
from jepa_readability.report import layers, planted, score_figures, sensitivity
from jepa_readability.report.drawing import set_text
from jepa_readability.report.scores import COLUMNS
from jepa_readability.runtime.errors import require
from jepa_readability.scoring.finding import finding
from jepa_readability.scoring.predicted import Difference, Predicted, paired_difference


class Result:
    """The scores of one or more encoders on the same test rows, beside references.

    Printing it shows the `finding` above the scores. `score` and `evaluate` make it.

    Attributes:
      table: a row for each setting, layer, factor and metric, with the columns of `results.csv`.
      predictions: a row for each of those and each test row, with its `row` in your data, the
        `fit` (a fold or a draw) that tested it, and the `truth` and `prediction` in your labels.
      collapse: of `evaluate`, the audit's figures for each setting and layer.
      finding: what the scores show, in words.

    `compare()` tests the differences, and `plot()` draws the scores.

    Examples:
      >>> z = np.random.default_rng(0).normal(size=(600, 8))
      >>> result = jr.score({"all": z, "rest": z[:, 1:]}, {"sign": z[:, 0] > 0})
      >>> result.compare()[["first", "second", "target"]]
        first second target
      0   all   rest   sign
      >>> len(result.predictions.query("setting == 'all'"))
      600
    """

    def __init__(
        self,
        rows: pd.DataFrame,
        predicted: Sequence[Predicted],
        own: Sequence[str],
        split: str,
        planted_example: np.ndarray | None,
    ) -> None:
        self.rows = rows  # Only the columns that apply, with the figures of collapse.
        self._predicted = predicted
        self.encoders = list(own)
        self.has_predictions = bool(predicted)
        self._split = split
        self._planted_example = planted_example

    @functools.cached_property
    def table(self) -> pd.DataFrame:
        return self.rows.reindex(columns=[*COLUMNS, *self.rows.filter(["frequency"])])

    @functools.cached_property
    def collapse(self) -> pd.DataFrame:
        return layers.figures_by_layer(self._strongest()).reset_index(drop=True)

    @functools.cached_property
    def predictions(self) -> pd.DataFrame:
        self._require_predicted()
        frames = [each.frame() for each in self._predicted]
        if len({frame.truth.dtype for frame in frames}) > 1:  # Else classes would become floats.
            frames = [frame.astype({"truth": object, "prediction": object}) for frame in frames]
        return pd.concat(frames, ignore_index=True)

    @functools.cached_property
    def finding(self) -> str:
        if sensitivity.is_sweep(self.rows):
            return layers.planted_finding(self.rows)
        rows = self._strongest()
        curve = self._is_curve() and layers.planted_finding(self.rows)
        if not curve:
            return finding(rows, self.encoders, self._deepest())
        others = rows[~rows.target.isin(TARGETS)]
        if others.empty:
            return curve
        rest = finding(others, self.encoders, self._deepest())
        return f"{curve}\nAt the greatest amplitude:\n{rest}"

    def compare(self) -> pd.DataFrame:
        """Tests each pair of your encoders on the same rows, or a lone one against its references.

        Returns:
          For each pair and `target`, the `first` one's score less the `second`'s, as `difference`,
          with its 95% interval from `low` to `high` and a two-sided `p_value` that isn't corrected
          for the other rows. It is of the deepest layers and the strongest plant, by R², by
          accuracy or, where classes are uneven, by balanced accuracy.
        """
        self._require_predicted()
        predicted = self._deepest()
        pairs = list(itertools.combinations(self.encoders, 2))
        if not pairs:
            settings = dict.fromkeys(setting for setting, _ in predicted)
            pairs = [(self.encoders[0], other) for other in settings if other not in self.encoders]
        targets = dict.fromkeys(target for _, target in predicted)
        rows = [
            (
                first,
                second,
                target,
                *paired_difference(predicted[first, target], predicted[second, target]),
            )
            for target, (first, second) in itertools.product(targets, pairs)
            if {(first, target), (second, target)} <= predicted.keys()  # A vector has no positions.
        ]
        return pd.DataFrame(rows, columns=["first", "second", "target", *Difference._fields])

    def plot(self) -> Figure:
        """A Matplotlib figure of the scores: by frequency, amplitude or layer, or side by side."""
        if sensitivity.is_sweep(self.rows):
            figure = sensitivity.figure(layers.by_encoder(self.rows))
        elif self._is_curve():
            figure = planted.figure(layers.planted_curves(self.rows), self._planted_example)
        elif self.rows.groupby("setting").layer.nunique().max() > 1:
            figure = score_figures.by_layer(self.rows)
        else:
            figure = score_figures.side_by_side(self._strongest())
        set_text(figure)
        return figure

    def __repr__(self) -> str:
        return f"{self.finding}\n\n{self._tables()}"

    def _repr_html_(self) -> str:
        lines = "".join(f"<p>{html.escape(line)}</p>" for line in self.finding.splitlines())
        return f"{lines}<pre>{html.escape(self._tables())}</pre>"

    def _tables(self) -> str:
        tables = layers.tables_as_text(self.rows if self._is_curve() else self._strongest())
        return f"{tables}\n{self._split}".rstrip()

    def _is_curve(self) -> bool:
        """Whether the scores are the planted factor's R² by amplitude."""
        return "amplitude" in self.rows and bool(self._predicted)

    def _strongest(self) -> pd.DataFrame:
        if "amplitude" not in self.rows:
            return self.rows
        strongest = self.rows[self.rows.amplitude == self.rows.amplitude.max()]
        return strongest.drop(columns="amplitude").reset_index(drop=True)

    def _deepest(self) -> dict[tuple[str, str], Predicted]:
        """By setting and target. Deeper layers and stronger plants are scored later."""
        return {(each.setting, each.target): each for each in self._predicted}

    def _require_predicted(self) -> None:
        require(not sensitivity.is_sweep(self.rows), "A sweep gives only thresholds. Read `table`.")
        require(
            self._predicted,
            f"The {self.rows.probe[0]} probe makes no prediction for each row. Read `table`, or "
            "use a probe such as ridge.",
        )
