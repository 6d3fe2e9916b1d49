"""Figures of the final scores."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from jepa_readability.report.drawing import Plot, panels
from jepa_readability.report.results import READER, final

AXIS_LABELS = {"z1": "d(z₁), shape", "z2": "d(z₂), shape", "energy": "d(ln E), energy"}


def strip(ax: Axes, scores: pd.DataFrame, labels: list[str], colours: Mapping) -> None:
    """A row per label: a point and an interval per seed, and a bar at their median."""
    for label, seeds in scores.groupby("label"):
        row, colour = labels.index(str(label)), colours[seeds.setting.iloc[0]]
        y = row + np.linspace(-0.3, 0.3, len(seeds) + 2)[1:-1]
        ax.hlines(y, seeds.low, seeds.high, color=colour, lw=1, alpha=0.5)
        ax.scatter(seeds.score, y, color=colour, s=16, zorder=3)
        ax.vlines(seeds.score.median(), row - 0.35, row + 0.35, color=colour, lw=2)
    ax.axvline(0, color="lightgrey", lw=1, zorder=0)
    ax.set_yticks(range(len(labels)), labels)
    ax.set_ylim(len(labels) - 0.5, -0.5)


def final_scores(table: pd.DataFrame, colours: Mapping) -> Iterator[Plot]:
    for (probe, spots), scores in final(table[table.noise == 0]).groupby(READER):
        labels = sorted(set(scores.label))
        targets = [target for target in AXIS_LABELS if target in set(scores.target)]
        size = (10.8 / len(targets), 1 + 0.36 * len(labels))
        figure, axes = panels(len(targets), size=size, sharey=True)
        for ax, target in zip(axes, targets, strict=True):
            strip(ax, scores[scores.target == target], labels, colours)
            ax.set_xlabel(AXIS_LABELS[target])
        caption = (
            "A point per seed, with its 95% bootstrap interval over test events. The bar is the "
            "median over seeds."
        )
        title = f"Final scores: {probe} probe, {spots:,} spots"
        yield Plot(f"scores_{probe}_{spots}", title, caption, figure)


def noise_curves(table: pd.DataFrame, colours: Mapping) -> Iterator[Plot]:
    for spots, scores in final(table[table.probe == "linear"]).groupby("probe_spots"):
        levels = sorted(set(scores.noise))
        if len(levels) < 2:
            continue
        figure, axes = panels(len(AXIS_LABELS), size=(3.6, 3.6))
        for ax, (target, axis_label) in zip(axes, AXIS_LABELS.items(), strict=True):
            for label, seeds in scores[scores.target == target].groupby("label"):
                by_level = seeds.groupby("noise").score
                x = [levels.index(level) for level in by_level.groups]
                colour = colours[seeds.setting.iloc[0]]
                legend = f"{label} (position {seeds.position_share.median():.1%})"
                ax.plot(x, by_level.median(), "o-", color=colour, ms=4, label=legend)
                ax.fill_between(x, by_level.min(), by_level.max(), color=colour, alpha=0.15, lw=0)
            ax.set_xticks(range(len(levels)), [f"{level:g}" for level in levels])
            ax.set(xlabel="noise σ", ylabel=axis_label)
        handles, texts = axes[0].get_legend_handles_labels()
        figure.set_figheight(3.1 + 0.25 * -(-len(texts) // 3))
        figure.legend(handles, texts, loc="outside lower center", ncols=3, frameon=False)
        caption = (
            "The linear probe again, with noise added to normalised tokens: median and range over "
            "seeds. A factor that scores without noise and vanishes at small σ is faint; one that "
            "never scores is gone for a linear reader. The legend gives the position's share of "
            "token variance, since a large share alone makes every factor faint."
        )
        yield Plot(f"noise_{spots}", f"Noise curves: {spots:,} spots", caption, figure)
