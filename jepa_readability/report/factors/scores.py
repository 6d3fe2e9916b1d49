"""Figures of the final scores."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from jepa_readability.report.drawing import Plot, legend_below, panels, style
from jepa_readability.report.factors.results import READER, final

AXIS_LABELS = {"z1": "d(z₁), shape", "z2": "d(z₂), shape", "energy": "d(ln E), energy"}
PUBLISHED: dict = {"marker": "D", "ls": "", "mfc": "white", "ms": 5, "zorder": 4}
MARKS = (
    "A point per seed, with its 95% bootstrap interval over test events, and a bar at the median. "
    "Crosses, if any, are collapsed seeds, which the median leaves out. A hollow diamond, if any, "
    "is the published median, on its dotted range."
)


def line_style(rows: pd.DataFrame, colours: Mapping) -> dict:
    """Of one label's rows. A setting's two copies differ in their markers' fill."""
    return style(colours, rows.setting.iloc[0], hollow=rows["copy"].iloc[0] == "online")


def strip(ax: Axes, scores: pd.DataFrame, labels: list[str], colours: Mapping) -> None:
    """A row per label, marked as `MARKS` says."""
    for label, seeds in scores.groupby("label"):
        row, colour = labels.index(str(label)), colours[seeds.setting.iloc[0]]
        y, bad = row + np.linspace(-0.3, 0.3, len(seeds) + 2)[1:-1], seeds.collapsed.to_numpy()
        ax.hlines(y, seeds.low, seeds.high, color=colour, lw=1, alpha=0.5)
        ax.plot(seeds.score[~bad], y[~bad], "o", seeds.score[bad], y[bad], "x", color=colour, ms=4)
        ax.plot([seeds.score[~bad].median()] * 2, [row - 0.3, row + 0.3], color=colour, lw=2)
        if "published" in (first := seeds.iloc[0]):
            span = [first.published_min, first.published_max]
            ax.plot(span, [row + 0.4] * 2, ":", color="dimgrey")
            ax.plot(first.published, row + 0.4, color="dimgrey", **PUBLISHED)
    ax.locator_params(axis="x", nbins=5)
    ax.axvline(0, color="lightgrey", lw=1, zorder=0)
    ax.set_yticks(range(len(labels)), labels)
    ax.set_ylim(len(labels) - 0.4, -0.5)


def final_scores(table: pd.DataFrame, colours: Mapping) -> Iterator[Plot]:
    clean = table[(table.noise == 0) & table.target.isin(AXIS_LABELS)]
    for (probe, spots), scores in final(clean).groupby(READER):
        labels = sorted(set(scores.label))
        targets = [target for target in AXIS_LABELS if target in set(scores.target)]
        size = (10.8 / len(targets), 1 + 0.36 * len(labels))
        figure, axes = panels(len(targets), size=size, sharey=True)
        for ax, target in zip(axes, targets, strict=True):
            strip(ax, scores[scores.target == target], labels, colours)
            ax.set_xlabel(AXIS_LABELS[target])
        title = f"Final scores: {probe} probe, {spots:,} spots"
        yield Plot(f"scores_{probe}_{spots}", title, MARKS, figure)


def noise_curves(table: pd.DataFrame, colours: Mapping) -> Iterator[Plot]:
    linear = final(table[table.probe == "linear"])
    for spots, scores in linear[~linear.collapsed].groupby("probe_spots"):
        levels = sorted(set(scores.noise))
        if len(levels) < 2:
            continue
        figure, axes = panels(len(AXIS_LABELS), size=(3.6, 3.1))
        for ax, (target, axis_label) in zip(axes, AXIS_LABELS.items(), strict=True):
            for label, seeds in scores[scores.target == target].groupby("label"):
                # A point is drawn only if it is of the same seeds as the rest of its curve.
                lacking = seeds.noise[seeds.normalised_score.isna()]
                by_level = seeds[~seeds.noise.isin(lacking)].groupby("noise").normalised_score
                x = [levels.index(level) for level in by_level.groups]
                colour = colours[seeds.setting.iloc[0]]
                legend = f"{label} (position {seeds.position_share.median():.1%})"
                ax.plot(x, by_level.median(), label=legend, **line_style(seeds, colours))
                ax.fill_between(x, by_level.min(), by_level.max(), color=colour, alpha=0.15, lw=0)
            ax.set_xticks(range(len(levels)), [f"{level:g}" for level in levels])
            ax.set(xlim=(-0.2, len(levels) - 0.8), xlabel="noise σ", ylabel=axis_label)
        legend_below(figure, axes[0])
        caption = (
            "The linear probe on normalised tokens with added noise, so σ = 0 need not match the "
            "table, which reads tokens as they are. Median and range over seeds that haven't "
            "collapsed. A factor that scores without noise and vanishes at "
            "small σ is faint; one that never scores is gone for a linear reader. The legend gives "
            "the position's share of token variance, since a large share alone makes every factor "
            "faint."
        )
        if scores.normalised_score.isna().any():
            caption += (
                " A curve has no point at σ = 0 if release 0.1.0 measured it, since that did not "
                "normalise there. To add it, delete the linear measurements and run again."
            )
        yield Plot(f"noise_{spots}", f"Noise curves: {spots:,} spots", caption, figure)
