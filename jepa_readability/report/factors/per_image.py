"""Tables and figures of the probes that give one score for each factor of a whole image."""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from jepa_readability.report.drawing import Plot, legend_below, panels
from jepa_readability.report.factors.results import READER, final
from jepa_readability.report.factors.scores import line_style, strip
from jepa_readability.report.factors.tables import compare, seed_count

LEGEND = (
    "R² is the share of a number's variance that a probe explains, and accuracy is for a class. "
    "Each score is the median over seeds, with the median of their 95% intervals over test images."
)
_METRICS = {"r2": "R²", "movement": "movement"}
_REFERENCES = ("untrained", "raw", "constant")
_MOST_PANELS = 24


def _scores(table: pd.DataFrame) -> pd.DataFrame:
    """Final rows, with the probes named by graininess if there are several."""
    rows = final(table[table.metric != "movement_pooled"])
    if rows.probe_spots.nunique() > 1:
        return rows.assign(probe=rows.probe + ", " + rows.probe_spots.astype(str) + " spots")
    return rows


def _labels(rows: pd.DataFrame) -> list[str]:
    """Trained encoders, and then the references."""
    kinds = dict(zip(rows.label, rows.setting.str.partition("+")[0], strict=True))
    place = {name: i + 1 for i, name in enumerate(_REFERENCES)}
    return sorted(kinds, key=lambda label: (place.get(kinds[label], 0), label))


def _cell(rows: pd.DataFrame) -> str:
    healthy = rows[~rows.collapsed].dropna(subset="score")
    if healthy.empty:
        return "collapsed" if rows.collapsed.any() else "-"
    score, low, high = (healthy[key].dropna() for key in ("score", "low", "high"))
    bare = low.empty or (healthy.metric == "movement").all()
    return f"{score.median():z.3f}" + (
        "" if bare else f" ({low.median():z.2f} to {high.median():z.2f})"
    )


def summary(table: pd.DataFrame) -> pd.DataFrame:
    """A row for each factor and setting, and a column for each probe."""
    scores, lines = _scores(table), []
    probes = sorted(set(scores.probe), key=lambda p: (p == "movement", p != "ridge", p))
    for factor, rows in scores.groupby("target"):
        metrics = dict.fromkeys(rows.metric[rows.metric != "movement"])
        named = {"factor": factor, "metric": ", ".join(_METRICS.get(m, m) for m in metrics)}
        for label in _labels(rows):
            own = rows[rows.label == label]
            cells = {probe: _cell(own[own.probe == probe]) for probe in probes}
            lines.append(named | {"setting": label, "seeds": seed_count(own)} | cells)
    return pd.DataFrame(lines)


def comparisons(table: pd.DataFrame) -> pd.DataFrame:
    """Each pair of settings that have several seeds, with the higher median as A."""
    scores, pairs = _scores(table).dropna(subset="score"), []
    scores = scores[~scores.collapsed & (scores.metric != "movement")]
    for (probe, factor), rows in scores.groupby(["probe", "target"]):
        seeds = {label: x.to_numpy() for label, x in rows.groupby("label").score if len(x) > 1}
        for a, b in itertools.combinations(sorted(seeds, key=lambda s: -np.median(seeds[s])), 2):
            pairs.append(
                {"probe": probe, "factor": factor, "A": a, "B": b} | compare(seeds[a], seeds[b])
            )
    return pd.DataFrame(pairs)


def plots(table: pd.DataFrame, colours: Mapping) -> Iterator[Plot]:
    for probe, rows in _scores(table).groupby("probe"):
        labels, factors = _labels(rows), sorted(set(rows.target))[:_MOST_PANELS]
        size = (3.6 + 2.4 / len(factors) * (len(factors) < 3), 1 + 0.36 * len(labels))
        figure, axes = panels(len(factors), size=size, sharey=True)
        for ax, factor in zip(axes, factors, strict=True):
            own = rows[rows.target == factor]
            strip(ax, own, labels, colours)
            ax.set_xlabel(_METRICS.get(own.metric.iloc[0], own.metric.iloc[0]))
            ax.set_title(factor)
        caption = (
            "How far a token moves when only this factor is redrawn, as a share of its distance "
            "between images: a point per seed at the median over positions, on their quartiles."
            if probe == "movement"
            else "A point per seed on its 95% interval, and a bar at the median. Crosses, if any, "
            "are collapsed seeds, which the median leaves out."
        )
        caption += f" These are the first {_MOST_PANELS} factors." * (
            rows.target.nunique() > _MOST_PANELS
        )
        name = str(probe).replace(", ", "_").replace(" ", "_")
        yield Plot(f"factors_{name}", f"Final scores: {probe}", caption, figure)


def over_training(table: pd.DataFrame, colours: Mapping) -> Iterator[Plot]:
    trained = table[
        (table["copy"] != "none") & ~table.collapsed & (table.metric != "movement_pooled")
    ]
    for (probe, spots), rows in trained.groupby(READER):
        if not (rows.groupby("label").step.nunique() > 1).any():
            continue
        factors = sorted(set(rows.target))[:_MOST_PANELS]
        figure, axes = panels(len(factors))
        for ax, factor in zip(axes, factors, strict=True):
            for label, own in rows[rows.target == factor].groupby("label"):
                by_step, colour = own.groupby("step").score, colours[own.setting.iloc[0]]
                ax.plot(by_step.median(), label=label, **line_style(own, colours))
                ax.fill_between(
                    list(by_step.groups),
                    by_step.min(),
                    by_step.max(),
                    color=colour,
                    alpha=0.15,
                    lw=0,
                )
                ax.set(xlabel="step", ylabel=_METRICS.get(own.metric.iloc[0], own.metric.iloc[0]))
            ax.set_title(factor)
        legend_below(figure, axes[0])
        name = f"factors_training_{probe}" + f"_{spots}" * bool(spots)
        yield Plot(name, f"Over training: {probe}", "Median and range over seeds.", figure)
