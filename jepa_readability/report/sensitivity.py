"""The weakest stripes that each layer shows, against their frequency: in words and as a figure."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jepa_readability.probes.by_position import POSITION
from jepa_readability.report.drawing import legend_below, panels, style
from jepa_readability.report.planted import line_colours
from jepa_readability.report.scores import REFERENCES

AMPLITUDES = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0)
POOLED, THRESHOLD = "pooled", "threshold"
_READINGS = {POOLED: "from the pooled embedding", POSITION: "from the tokens by position"}


def is_sweep(rows: pd.DataFrame) -> bool:
    return "frequency" in rows


def table(curves: pd.DataFrame) -> str:
    """`curves` are rows with an `encoder`."""
    cells = curves.assign(cell=curves.score.map(_amplitude)).rename(columns={"pooling": "reading"})
    wide = cells.pivot_table("cell", ["reading", "encoder"], "frequency", "first", sort=False)
    title = (
        "The weakest amplitude that can be read (d′ = 1), in deviations of the pixels, by the "
        "number of stripes:"
    )
    shown = wide.reset_index().sort_values("reading", kind="stable")
    return f"{title}\n{shown.to_string(index=False)}"


def _amplitude(x: float) -> str:
    if np.isnan(x):
        return f"> {AMPLITUDES[-1]:g}"
    return f"{'≤ ' if x <= AMPLITUDES[0] else ''}{x:.2g}"


def finding(curves: pd.DataFrame, judged: list[str]) -> str:
    """A sentence for the last layer of each encoder."""
    best = curves.pivot_table("score", "frequency", "encoder", "min", dropna=False)
    last = curves[curves.encoder.isin(judged or curves.encoder)].drop_duplicates(
        "setting", keep="last"
    )
    exact, sentences = best[best > AMPLITUDES[0]], []
    for name in last.encoder:
        if (own := best[name].dropna()).empty:
            sentences.append(f"No stripes up to amplitude {AMPLITUDES[-1]:g} are read from {name}.")
            continue
        sentence = (
            f"The weakest stripes that {name} shows have amplitude {_amplitude(own.min())}, at "
            f"{own.idxmin()} across the image."
        )
        if name != "raw" and "raw" in best and len(ratios := (exact[name] / exact.raw).dropna()):
            ends = dict.fromkeys(f"{float(f'{x:.2g}'):g}" for x in (ratios.min(), ratios.max()))
            sentence += f" It needs {' to '.join(ends)} times the amplitude that the pixels do."
        if unread := best.index.difference(own.index).tolist():
            sentence += f" It shows none at {' or '.join(map(str, unread))} across."
        sentences.append(sentence)
    return " ".join(sentences)


def figure(curves: pd.DataFrame) -> Figure:
    readings = [key for key in _READINGS if key in set(curves.pooling)]
    drawn, axes = panels(len(readings), size=(4.6, 3.8), sharey=True)
    for ax, reading in zip(axes, readings, strict=True):
        draw(ax, curves, reading)
    scale(axes[0], curves)
    legend_below(drawn, axes[0])
    return drawn


def draw(ax: Axes, curves: pd.DataFrame, reading: str) -> None:
    colour, frequencies = line_colours(curves.encoder), curves.frequency.unique()
    for name, own in curves.groupby("encoder", sort=False):
        # The pixels, and any other vector, have only one reading.
        line = own[own.pooling == (reading if reading in set(own.pooling) else POOLED)]
        look = style(colour, str(name), hollow=name in REFERENCES)
        ax.plot(line.frequency, line.score, label=name, **look)
        ax.vlines(line.frequency, line.low, line.high, color=colour[name], alpha=0.4, lw=1)
    ax.set(xscale="log", title=_READINGS[reading], xlabel="stripes across the image")
    ax.set_xticks(frequencies, map(str, frequencies))
    ax.set_xticks([], minor=True)


def scale(ax: Axes, curves: pd.DataFrame) -> None:
    """Higher is more sensitive, as in a contrast sensitivity curve."""
    least = np.nanmin([*curves.low, *curves.score, 0.1])
    ax.set(yscale="log", ylim=(1.5 * AMPLITUDES[-1], least / 1.3))
    ax.set_ylabel("weakest amplitude that is read")
