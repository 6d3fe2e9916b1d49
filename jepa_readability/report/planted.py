"""A planted factor's score against its amplitude: thresholds, a table and a figure."""

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jepa_readability.data.plants import BY_POSITION, PLANTED, STRENGTH
from jepa_readability.report.drawing import colours, legend_below, panels, style
from jepa_readability.report.scores import LIMITS

TOP_LINES = ("ceiling", "supervised")
_LEAST_TOP = 0.1  # Under this R², half the top line can't be told from chance.
_TITLES = {
    PLANTED: "the value",
    PLANTED + BY_POSITION: "the value, by position",
    STRENGTH: "its strength",
    STRENGTH + BY_POSITION: "its strength, by position",
}


def curves(rows: pd.DataFrame) -> pd.DataFrame:
    """From scores by `target`, `encoder` and `amplitude`, their medians over seeds."""
    keys, values = ["target", "encoder", "amplitude"], ["score", "low", "high", *LIMITS]
    rows = rows.reindex(columns=keys + values).astype(dict.fromkeys(values, float))
    medians = rows.groupby(keys, sort=False).median().reset_index()
    return medians.sort_values("amplitude", kind="stable")


def top_line(scores: pd.DataFrame) -> float:
    """The best score of the top lines or, without one, a perfect score."""
    tops = scores.score[scores.encoder.isin(TOP_LINES)]
    return float(tops.max()) if len(tops) else 1.0


def thresholds(scores: pd.DataFrame) -> dict[str, float]:
    """Of one target, by encoder: the amplitude from which it stays above half the top line, or NaN.

    Between two amplitudes it is interpolated in their logarithm.
    """
    top, found = top_line(scores), {}
    for name, line in scores.groupby("encoder", sort=False):
        x, y = line.amplitude.to_numpy(), line.score.to_numpy()
        last = max(np.flatnonzero(~(y >= top / 2)), default=-1)
        if last == len(x) - 1 or top < _LEAST_TOP:
            found[str(name)] = np.nan
        elif last < 0 or not x[last]:
            found[str(name)] = float(x[last + 1])
        else:
            pair = slice(last, last + 2)
            found[str(name)] = float(np.exp(np.interp(top / 2, y[pair], np.log(x[pair]))))
    return found


def table(scores: pd.DataFrame) -> pd.DataFrame:
    """A row for each target and encoder: its R² at each amplitude, and its threshold."""
    parts = {name: _table(own) for name in _TITLES if len(own := scores[scores.target == name])}
    return pd.concat(parts, names=["target"]).reset_index(level=0).reset_index(drop=True)


def _table(scores: pd.DataFrame) -> pd.DataFrame:
    least = scores.amplitude[scores.amplitude > 0].min()
    wide = scores.pivot_table("score", "encoder", "amplitude", sort=False).map("{:z.3f}".format)
    reached = {
        name: "not reached" if np.isnan(x) else f"{'≤ ' if x <= least else ''}{x:.2g}"
        for name, x in thresholds(scores).items()
    }
    wide = wide.rename(columns="{:g}".format).rename_axis(columns=None)
    return wide.assign(threshold=wide.index.map(reached)).reset_index()


def line_colours(encoders: pd.Series) -> dict[str, object]:
    """Layers get darker with depth."""
    layers = [name for name in encoders.unique() if name.startswith("layer ")]
    shades = mpl.colormaps["viridis"](np.linspace(0.9, 0, len(layers)))
    return colours(encoders) | dict(zip(layers, shades, strict=True))


def figure(scores: pd.DataFrame, pair: np.ndarray | None = None) -> Figure:
    """Each target's curves, and beside them a `pair` of a clean image and a planted one."""
    targets = [name for name in _TITLES if name in set(scores.target)]
    count = len(targets) + (0 if pair is None else 2)
    drawn, axes = panels(count, 2, (4.4, 3.2) if count > 1 else (7, 4))
    colour = line_colours(scores.encoder)
    for ax, target in zip(axes, targets, strict=False):
        _draw(ax, scores[scores.target == target], colour)
        ax.set_title(_TITLES[target])
    if pair is not None:
        titles = "clean", f"planted at {scores.amplitude.max():g}"
        for ax, image, title in zip(axes[len(targets) :], pair, titles, strict=True):
            ax.imshow(image, interpolation="nearest")
            ax.set(xticks=[], yticks=[], title=title)
    legend_below(drawn, axes[0])
    return drawn


def _draw(ax: Axes, scores: pd.DataFrame, colour: dict) -> None:
    found, half = thresholds(scores), top_line(scores) / 2
    for name, line in scores.groupby("encoder", sort=False):
        ax.plot(line.amplitude, line.score, label=name, **style(colour, str(name)))
        ax.vlines(line.amplitude, line.low, line.high, color=colour[name], alpha=0.4, lw=1)
        ax.plot(found[str(name)], half, "|", color=colour[name], ms=12)
    ax.axhline(half, color="lightgrey", lw=1, zorder=0)
    amplitudes = scores.amplitude.unique()
    least = min(amplitudes[amplitudes > 0], default=1)
    ax.set_xscale("symlog", linthresh=0.8 * least, linscale=0.4)
    ax.set_xlim(0.8 * amplitudes.min(), 1.25 * max(amplitudes.max(), least))
    ax.minorticks_off()
    ax.set_xticks(amplitudes, [f"{x:g}" for x in amplitudes])
    ax.set(xlabel="amplitude", ylabel="R²", ylim=(-0.1, 1.03))
