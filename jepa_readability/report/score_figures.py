"""Figures of the scores of a few encoders: side by side, or layer by layer."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jepa_readability.report.drawing import PDF_WIDTH, colours, legend_below, panels, style
from jepa_readability.report.layers import cleanest_scores, figures_by_layer, leading_first
from jepa_readability.report.scores import METRICS
from jepa_readability.runtime.errors import require, warn
from jepa_readability.runtime.files import naming, require_room
from jepa_readability.runtime.options import option

_FORMATS = (".png", ".pdf", ".svg")
_LEVELS = {"raw": ("pixels", "-."), "constant": ("constant guess", ":")}
_MOST_PANELS = 23


def check_plot(argument: str, path: Path) -> None:
    """Refuses, before the work, a file that can't be written after it."""
    require(
        path.suffix.lower() in _FORMATS and not path.is_dir(),
        f"{option(argument)} must name a file that ends in {', '.join(_FORMATS)}, not {path}.",
    )
    with naming(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    require_room(path.parent, 1)


def _by_factor(rows: pd.DataFrame) -> list[tuple[str, str, pd.DataFrame]]:
    """Each factor's name, the name of its leading metric, and its scores by that."""
    scores = cleanest_scores(leading_first(rows))
    leading = scores[scores.metric == scores.groupby("target").metric.transform("first")]
    factors = []
    for name, part in leading.groupby("target", sort=False):
        metric = part.metric.iloc[0]
        factors.append((str(name), METRICS.get(metric, metric), part))
    if len(factors) > _MOST_PANELS:
        warn(f"The plot shows the first {_MOST_PANELS} of {len(factors)} factors.")
    return factors[:_MOST_PANELS]


def side_by_side(rows: pd.DataFrame) -> Figure:
    """A panel for each factor, with each setting's score and its 95% interval."""
    factors = _by_factor(rows)
    figure, axes = panels(len(factors), 3, (PDF_WIDTH, 2.4))
    colour = colours(rows.setting)
    for ax, (title, metric, part) in zip(axes, factors, strict=True):
        for place, row in enumerate(part.itertuples()):
            ax.plot([row.low, row.high], [place, place], color=colour[str(row.setting)])
            ax.plot(row.score, place, **style(colour, str(row.setting)))
            ax.annotate(
                f"{row.score:z.3f}",
                (row.score, place),
                (0, 4),
                textcoords="offset points",
                ha="center",
                size=8,
            )
        ax.margins(x=0.1)
        ax.set_yticks(range(len(part)), part.setting)
        ax.set(title=title, xlabel=metric, ylim=(len(part) - 0.5, -0.5))
    return figure


def by_layer(rows: pd.DataFrame) -> Figure:
    """A panel for each factor, and one for the rank. Bands are 95% intervals."""
    parts = _by_factor(rows)
    ranks = figures_by_layer(rows).rename(columns={"standardised_rank": "score"})
    if len(ranks):
        parts.append(("collapse", "standardised rank", ranks))
    figure, axes = panels(len(parts), 4 if len(parts) > 6 else 3, (3.0, 2.4))
    colour: dict = colours(rows.setting) | {"raw": "tab:orange", "constant": "grey"}
    for ax, (title, metric, part) in zip(axes, parts, strict=True):
        for setting, line in part.groupby("setting", sort=False):
            if setting in _LEVELS:
                label, dashes = _LEVELS[setting]
                ax.axhline(line.score.iloc[0], color=colour[setting], ls=dashes, label=label)
                continue
            x = line.layer.to_numpy(float)
            ax.plot(x, line.score, label=setting, **style(colour, str(setting)))
            if "low" in line:
                ax.fill_between(x, line.low, line.high, color=colour[setting], alpha=0.15, lw=0)
        ax.set(title=title, xlabel="layer", ylabel=metric)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    legend_below(figure, axes[0])
    return figure
