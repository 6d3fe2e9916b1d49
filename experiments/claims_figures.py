"""Draws Kakati's figures 3 to 5 from the rows of `experiments.claims`, as a study's report does.

command: python -m experiments.claims_figures --out=docs/figures

All three show the linear probe, which has read every run.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd
from absl import app, flags

from experiments.claims import ROWS, SETTINGS
from experiments.claims_results import BYOL, DEEPER, MAE, NARROW, SIMCLR, WIDER
from jepa_readability.report import drawing, plots
from jepa_readability.report.scores import COLUMNS, final, noise_free, per_seed
from jepa_readability.showers.report import against_movement, with_published

METHODS = [NARROW, DEEPER, WIDER, SIMCLR, BYOL, MAE, "untrained"]
CONDITIONS = [NARROW, *(name for name in SETTINGS if name not in METHODS)]


def figures(rows: pd.DataFrame) -> Iterator[drawing.Plot]:
    table = noise_free(with_published(per_seed(rows.reindex(columns=COLUMNS))))
    table, colours = table.assign(label=table.setting), drawing.colours(SETTINGS)
    shape = table.query("probe == 'linear' and target == 'z1'").assign(measure="linear d(z₁)")
    for name, settings in {"methods": METHODS, "conditions": CONDITIONS}.items():
        own = pd.concat(final(shape[shape.setting == setting]) for setting in settings)
        yield plots.strips(own, colours, name, f"Shape by {name}")
    (movement,) = against_movement(shape[shape.setting.isin(METHODS)], table, colours)
    yield movement._replace(name="movement")


def main(_: Sequence[str]) -> None:
    for plot in figures(pd.read_csv(ROWS)):
        drawing.save(plot.figure, Path(flags.FLAGS.out, f"claims_{plot.name}.png"))


if __name__ == "__main__":
    flags.DEFINE_string("out", "docs/figures", "The folder of the figures.")
    app.run(main)
