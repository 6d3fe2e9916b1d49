"""Figures of scores, and of what was logged during training."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jepa_readability.audit.verdict import THRESHOLDS
from jepa_readability.objectives.protocol import RESERVED
from jepa_readability.report.drawing import Plot, legend_below, panels, style
from jepa_readability.report.scores import READER, file_name, final, reader

Metrics = Mapping[str, Mapping[int, pd.DataFrame]]  # Each run's rows by step, by setting and seed.

MOST_PANELS = 24
PUBLISHED: dict = {"marker": "D", "ls": "", "mfc": "white", "ms": 5, "zorder": 4}
MARKS = (
    "A point per seed, on its 95% interval over test examples, and a bar at the median. Crosses, "
    "if any, are collapsed seeds, which the median leaves out. A hollow diamond, if any, is the "
    "published median, on its dotted range."
)
CURVE_MARKS = (
    "Median and range over seeds. Crosses, if any, are collapsed seeds, and hollow diamonds are "
    "published medians."
)
_MOVEMENT = (
    "How far a token moves when only this factor is redrawn, as a share of its distance between "
    "images: a point per seed at the median over positions, on their quartiles."
)
_MOST_POINTS = 500
_AUDITED = {
    "loss": "loss",
    "bits": "bits",
    "category_share": "queries' variance on position",
    "standardised_rank": "effective rank, as judged",
}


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


def curve(ax: Axes, scores: pd.DataFrame, x: str, colours: Mapping, y: str = "score") -> None:
    """A line per label, marked as `CURVE_MARKS` says."""
    for label, rows in scores.groupby("label", sort=False):
        colour, healthy = colours[rows.setting.iloc[0]], rows[~rows.collapsed].groupby(x)[y]
        low, high = healthy.min(), healthy.max()
        ax.plot(healthy.median(), label=label, **line_style(rows, colours))
        ax.fill_between(low.index, low, high, color=colour, alpha=0.15, lw=0)
        ax.plot(rows[x][rows.collapsed], rows[y][rows.collapsed], "x", color=colour)
        if "published" in rows and y == "score":
            ax.plot(rows.groupby(x).published.first(), color=colour, **PUBLISHED)


def by_measure(scores: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    return list(scores.groupby("measure", sort=False))[:MOST_PANELS]


def strips(scores: pd.DataFrame, colours: Mapping, name: str, title: str) -> Plot:
    """One reader's final scores, with a panel for each measure."""
    labels, parts = list(scores.label.unique()), by_measure(scores)
    columns = 2 if len(parts) == 4 else min(len(parts), 3)
    size = (10.8 / columns if columns > 1 else 7, 1 + 0.36 * len(labels))
    figure, axes = panels(len(parts), columns, size, sharey=True)
    for ax, (measure, rows) in zip(axes, parts, strict=True):
        strip(ax, rows, labels, colours)
        ax.set_xlabel(measure)
    caption = _MOVEMENT if (scores.probe == "movement").all() else MARKS
    if scores.measure.nunique() > MOST_PANELS:
        caption += f" These are the first {MOST_PANELS} factors."
    return Plot(name, title, caption, figure)


def final_scores(scores: pd.DataFrame, colours: Mapping, stem: str) -> Iterator[Plot]:
    for key, rows in scores.groupby(READER, sort=False):
        yield strips(rows, colours, file_name(stem, *key), f"Final scores, by {reader(*key)}")


def over_training(table: pd.DataFrame, colours: Mapping, stem: str) -> Iterator[Plot]:
    for key, scores in table.groupby(READER, sort=False):
        if not (scores.groupby("label").step.nunique() > 1).any():
            continue
        parts = by_measure(scores)
        figure, axes = panels(len(parts), size=(8, 4) if len(parts) == 1 else (3.6, 2.8))
        for ax, (measure, rows) in zip(axes, parts, strict=True):
            curve(ax, rows[rows.step > 0], "step", colours)
            for name, level in rows[rows["copy"] == "none"].groupby("setting").score:
                ax.axhline(level.median(), lw=1, label=name, **style(colours, str(name)))
            ax.set(xlabel="step", ylabel=measure, xscale="log")
        legend_below(figure, axes[0])
        yield Plot(file_name(stem, *key), f"Over training, by {reader(*key)}", CURVE_MARKS, figure)


def noise_curves(table: pd.DataFrame, colours: Mapping) -> Iterator[Plot]:
    linear = final(table[table.probe == "linear"])
    for spots, scores in linear[~linear.collapsed].groupby("probe_spots"):
        levels = sorted(set(scores.noise))
        if len(levels) < 2:
            continue
        # A point is drawn only if it is of the same seeds as the rest of its curve.
        lacking = (
            scores.normalised_score.isna().groupby([scores.label, scores.noise]).transform("any")
        )
        shares = scores.groupby("label").position_share.transform("median")
        labels = scores.label + shares.map(lambda x: "" if np.isnan(x) else f" (position {x:.1%})")
        parts = by_measure(
            scores.assign(label=labels, level=scores.noise.map(levels.index))[~lacking]
        )
        figure, axes = panels(len(parts), size=(3.6, 3.1))
        for ax, (measure, rows) in zip(axes, parts, strict=True):
            curve(ax, rows, "level", colours, "normalised_score")
            ax.set_xticks(range(len(levels)), [f"{level:g}" for level in levels])
            ax.set(xlim=(-0.2, len(levels) - 0.8), xlabel="noise σ", ylabel=measure)
        legend_below(figure, axes[0])
        caption = (
            "The linear probe on normalised tokens with added noise, so σ = 0 need not match the "
            "table, which reads tokens as they are. Median and range over seeds that haven't "
            "collapsed. A factor that scores without noise and vanishes at small σ is faint; one "
            "that never scores is gone for a linear reader. On showers the legend gives the "
            "position's share of token variance, since a large share alone makes every factor "
            "faint."
        )
        if lacking.any():
            caption += (
                " A curve has no point at σ = 0 if release 0.1.0 measured it, since that did not "
                "normalise there. To add it, delete the linear measurements and run again."
            )
        yield Plot(
            file_name("noise", "", spots),
            f"Noise curves, by {reader('linear', spots)}",
            caption,
            figure,
        )


def logged(
    runs: Sequence[tuple[str, pd.DataFrame]], labels: Mapping[str, str], colours: Mapping
) -> Figure:
    """A panel for each logged key in `labels`, and a line for each run, by its name."""
    figure, axes = panels(len(labels))
    for ax, (key, label) in zip(axes, labels.items(), strict=True):
        for name, table in runs:
            values = table.reindex(columns=[key])[key].astype(float).dropna()
            ax.plot(
                values, lw=1, label=name, markevery=1 + len(values) // 8, **style(colours, name)
            )
            if key == "loss" and (values > 0).any():
                ax.set_yscale("log")
        ax.set(xlabel="step", ylabel=label)
    legend_below(figure, axes[-1])
    return figure


def _by_setting(metrics: Metrics, shown: Sequence[tuple[str, str]], colours: Mapping) -> Figure:
    """A panel for each setting and logged key, smoothed to at most `_MOST_POINTS`."""
    figure, axes = panels(len(shown))
    for ax, (name, key) in zip(axes, shown, strict=True):
        series = [table[key].dropna() for table in metrics[name].values() if key in table]
        for values in series:
            window = 1 + len(values) // _MOST_POINTS
            ax.plot(values.rolling(window, 1).mean().iloc[::window], color=colours[name], lw=1)
        ax.set(xlabel="step", ylabel=key, title=name)
        if key == "loss" and series and all((values > 0).all() for values in series):
            ax.set_yscale("log")
    return figure


def losses(metrics: Metrics, colours: Mapping) -> Iterator[Plot]:
    """The losses, and what objectives logged with `log_metric`."""
    if shown := [(name, "loss") for name in metrics]:
        caption = (
            "One line per seed. A low loss need not mean a good encoder: I-JEPA's is lowest when "
            "its targets hold little but their position."
        )
        yield Plot("losses", "Training loss", caption, _by_setting(metrics, shown, colours))
    keys = ((name, key) for name in metrics for table in metrics[name].values() for key in table)
    if shown := [pair for pair in dict.fromkeys(keys) if not RESERVED.fullmatch(pair[1])]:
        figure = _by_setting(metrics, shown, colours)
        yield Plot("metrics", "The objectives' own metrics", "One line per seed.", figure)


def audited(metrics: Metrics) -> list[tuple]:
    """(setting, seed, the rows that hold an audit) for each run that has any."""
    return [
        (name, seed, table.dropna(subset="verdict"))
        for name, seeds in metrics.items()
        for seed, table in seeds.items()
        if "verdict" in table
    ]


def audits(metrics: Metrics, colours: Mapping) -> Iterator[Plot]:
    if runs := [(name, table) for name, _, table in audited(metrics)]:
        logged_keys = {key for _, table in runs for key in table}
        figure = logged(runs, {k: v for k, v in _AUDITED.items() if k in logged_keys}, colours)
        figure.axes[1].axhline(THRESHOLDS.bits, color="grey", lw=0.8)
        caption = (
            "One line per seed, on one fixed batch. Bits say how well a prediction picks out its "
            "own target among those of other events at the same position: 0 is chance, and under 1 "
            "(grey line) is a failure, whatever the loss. Only positions give a share."
        )
        yield Plot("audit", "The collapse audit during training", caption, figure)


def show_image(ax: Axes, image: np.ndarray) -> None:
    ax.imshow(image, cmap="magma", vmin=0, vmax=1, interpolation="nearest")
    ax.set(xticks=[], yticks=[])


def view_pairs(pairs: np.ndarray) -> Plot:
    """(2 views, examples, height, width, channels), in colour if there are three channels."""
    count, colour = pairs.shape[1], pairs.shape[-1] == 3
    shown = (pairs - pairs.min()) / (np.ptp(pairs) or 1)
    figure, axes = panels(2 * count, count, (1.5, 1.5))
    for i, (ax, image) in enumerate(zip(axes, np.concatenate(shown), strict=True)):
        show_image(ax, image if colour else image[..., 0])
        ax.set_ylabel("" if i % count else f"view {1 + i // count}")
    part = "" if colour or pairs.shape[-1] == 1 else ", in their first channel"
    return Plot(
        "views", "How views are built", f"Training pairs of the first setting{part}.", figure
    )
