"""Figures of d(z₁) against something else: the training data, movement, time and graininess."""

from collections.abc import Iterator, Mapping

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jepa_readability.report.drawing import Plot, legend_below, panels, style
from jepa_readability.report.factors.results import READER, final, shape_scores
from jepa_readability.report.factors.scores import AXIS_LABELS, MARKS, PUBLISHED, line_style, strip

# The config keys along which Kakati compares settings that are otherwise alike.
_FACTORS = {
    "condition": ("views.condition",),
    "training graininess": ("views.spots", "views.spots_max"),
    "predictor width": ("ijepa.predictor_width",),
    "predictor depth": ("ijepa.predictor_depth",),
}


def by_factor(table: pd.DataFrame, configs: Mapping[str, dict], colours: Mapping) -> Iterator[Plot]:
    for (probe, spots), scores in final(shape_scores(table)).groupby(READER):
        for factor, keys in _FACTORS.items():
            families: dict[str, list[str]] = {}
            for name in sorted(set(scores.setting)):
                rest = sorted((k, v) for k, v in configs[name].items() if k not in keys)
                families.setdefault(repr(rest), []).append(name)
            varied = [names for names in families.values() if len(names) > 1]
            if not varied:
                continue
            size = (5.4, 1 + 0.5 * max(map(len, varied)))
            figure, axes = panels(len(varied), 2, size, sharex=True)
            for ax, names in zip(axes, varied, strict=True):
                rows = scores[scores.setting.isin(names)]
                values = {r.label: [configs[r.setting][k] for k in keys] for r in rows.itertuples()}
                labels = sorted(values, key=values.__getitem__)
                strip(ax, rows, labels, colours)
                spans = (" to ".join(str(v) for v in values[label] if v) for label in labels)
                ax.set_yticklabels(
                    [f"{s}\n{label}" for s, label in zip(spans, labels, strict=True)]
                )
                ax.set_xlabel(AXIS_LABELS["z1"])
            caption = f"The settings in a panel differ only in their {factor}. {MARKS}"
            title = f"By {factor}: {probe} probe, {spots:,} spots"
            yield Plot(f"{factor.replace(' ', '_')}_{probe}_{spots}", title, caption, figure)


def against_movement(table: pd.DataFrame, colours: Mapping) -> Iterator[Plot]:
    moves = table[(table.target == "movement") & ~table.collapsed]
    keys = ["setting", "copy", "seed", "step", "probe_spots"]
    both = final(shape_scores(table)).merge(moves, on=keys, suffixes=("", "_movement"))
    for (probe, spots), scores in both.groupby(READER):
        figure, (ax,) = panels(1, size=(8, 4))
        for label, rows in scores.groupby("label"):
            colour = colours[rows.setting.iloc[0]]
            points: dict = line_style(rows, colours) | {"ls": "", "ms": 6}
            ax.plot(rows.score_movement, rows.score, label=label, **points)
            ax.plot(rows.published_movement[:1], rows.published[:1], color=colour, **PUBLISHED)
        ax.set(xlabel="movement", ylabel=AXIS_LABELS["z1"], xscale="log")
        legend_below(figure, ax)
        caption = (
            "Movement is how far a token moves when only shape is redrawn, as a share of its "
            "distance between events. A point per seed; it is undefined for collapsed ones. Hollow "
            "diamonds, if any, are published medians."
        )
        title = f"Against movement: {probe} probe, {spots:,} spots"
        yield Plot(f"movement_{probe}_{spots}", title, caption, figure)


def _lines(scores: pd.DataFrame, x: str, xlabel: str, colours: Mapping) -> tuple[Figure, Axes]:
    figure, (ax,) = panels(1, size=(8, 4))
    for label, rows in scores.groupby("label"):
        colour, healthy = colours[rows.setting.iloc[0]], rows[~rows.collapsed].groupby(x).score
        ax.plot(healthy.median(), label=label, **line_style(rows, colours))
        ax.fill_between(
            list(healthy.groups), healthy.min(), healthy.max(), color=colour, alpha=0.15
        )
        ax.plot(rows[x][rows.collapsed], rows.score[rows.collapsed], "x", color=colour)
        ax.plot(rows.groupby(x).published.first(), color=colour, **PUBLISHED)
    ax.set(xlabel=xlabel, ylabel=AXIS_LABELS["z1"], xscale="log")
    return figure, ax


_LINE_MARKS = (
    "Median and range over seeds. Crosses, if any, are collapsed seeds, and hollow diamonds are "
    "published medians."
)


def over_training(table: pd.DataFrame, colours: Mapping) -> Iterator[Plot]:
    for (probe, spots), scores in shape_scores(table).groupby(READER):
        trained = scores[scores.step > 0]
        if not (trained.groupby("label").step.nunique() > 1).any():
            continue
        figure, ax = _lines(trained, "step", "step (an epoch of the paper is 500)", colours)
        for name, level in scores[scores["copy"] == "none"].groupby("setting").score:
            ax.axhline(level.median(), lw=1, label=name, **style(colours, str(name)))
        legend_below(figure, ax)
        title = f"Over training: {probe} probe, {spots:,} spots"
        yield Plot(f"training_{probe}_{spots}", title, _LINE_MARKS, figure)


def against_graininess(table: pd.DataFrame, colours: Mapping) -> Iterator[Plot]:
    for probe, scores in final(shape_scores(table)).groupby("probe"):
        if scores.probe_spots.nunique() < 2:
            continue
        xlabel = "spots per particle and layer in the probed images"
        figure, ax = _lines(scores, "probe_spots", xlabel, colours)
        legend_below(figure, ax)
        title = f"Against the probe's graininess: {probe} probe"
        yield Plot(f"graininess_{probe}", title, _LINE_MARKS, figure)
