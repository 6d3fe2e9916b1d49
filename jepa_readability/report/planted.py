"""A planted factor's score against its amplitude: thresholds, a finding and a figure."""

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from jepa_readability.report.drawing import colours, legend_below, panels, style

TOP_LINES = ("ceiling", "supervised")
_LEAST_TOP = 0.1  # Under this R², half the top line can't be told from chance.
_FAINT = 2  # Times the least threshold.
_FAR_UNDER = 0.2
_NAMED = 6  # The most encoders that a clause names.


def curves(rows: pd.DataFrame) -> pd.DataFrame:
    """From scores of the factor by `encoder` and `amplitude`, their medians over seeds."""
    rows = rows.astype(dict.fromkeys(("score", "low", "high"), float))
    groups = rows.groupby(["encoder", "amplitude"], sort=False)[["score", "low", "high"]]
    return groups.median().reset_index().sort_values("amplitude", kind="stable")


def top_line(scores: pd.DataFrame) -> float:
    """The best score of the top lines or, without one, a perfect score."""
    tops = scores.score[scores.encoder.isin(TOP_LINES)]
    return float(tops.max()) if len(tops) else 1.0


def thresholds(scores: pd.DataFrame) -> dict[str, float]:
    """By encoder, the amplitude from which it stays above half the top line, or NaN.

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
    """A row for each encoder: its R² at each amplitude, and its threshold."""
    least = scores.amplitude[scores.amplitude > 0].min()
    wide = scores.pivot_table("score", "encoder", "amplitude", sort=False).map("{:z.3f}".format)
    reached = {
        name: "not reached" if np.isnan(x) else f"{'≤ ' if x <= least else ''}{x:.2g}"
        for name, x in thresholds(scores).items()
    }
    wide = wide.rename(columns="{:g}".format).rename_axis(columns=None)
    return wide.assign(threshold=wide.index.map(reached)).reset_index()


def finding(scores: pd.DataFrame, judged: list[str]) -> str:
    """Which of the `judged` encoders keep the factor, make it faint, and lose it."""
    found, strongest = thresholds(scores), scores[scores.amplitude == scores.amplitude.max()]
    seen = set(strongest.encoder[strongest.low > 0])
    if top_line(scores) < _LEAST_TOP or (np.isnan([*found.values()]).all() and not seen):
        return "The planted factor is too faint for any reader here. Try larger amplitudes."
    least = min((x for x in found.values() if not np.isnan(x)), default=0)
    verbs: dict[str, list[str]] = {"kept by": [], "made faint by": [], "lost by": []}
    for name in judged:
        verb = "made faint by" if name in seen else "lost by"
        verbs["kept by" if found.get(name, np.nan) <= _FAINT * least else verb].append(name)
    clauses = [f"{verb} {_listed(names)}" for verb, names in verbs.items() if names]
    reach = f"To this probe, at amplitudes up to {scores.amplitude.max():g}"
    sentences = [f"{reach}, the planted factor is {'; '.join(clauses)}."] if clauses else []
    wide = scores.pivot_table("score", "amplitude", "encoder").reindex(columns=["ceiling", "raw"])
    if (gap := (wide.ceiling - wide.raw).max()) > _FAR_UNDER:
        sentences.append(
            f"The pixels score up to {gap:.2f} under their ceiling, so the probe has too few rows, "
            "or is not linear. Give it more images or probe.events, and use ridge."
        )
    return " ".join(sentences)


def _listed(names: list[str]) -> str:
    if len(names) > 1 and all(name.startswith("layer ") for name in names):
        return "layers " + ", ".join(name.removeprefix("layer ") for name in names)
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more


def figure(scores: pd.DataFrame, pair: np.ndarray | None = None) -> Figure:
    """The curves, and beside them a `pair` of a clean image and a planted one."""
    drawn, (ax, *beside) = panels(
        1 if pair is None else 3, 3, (7, 4) if pair is None else (3.4, 3.8)
    )
    colour, found, half = colours(scores.encoder), thresholds(scores), top_line(scores) / 2
    layers = [name for name in scores.encoder.unique() if name.startswith("layer ")]
    colour |= dict(
        zip(layers, mpl.colormaps["viridis"](np.linspace(0.9, 0, len(layers))), strict=True)
    )
    for name, line in scores.groupby("encoder", sort=False):
        ax.plot(line.amplitude, line.score, label=name, **style(colour, str(name)))
        ax.vlines(line.amplitude, line.low, line.high, color=colour[name], alpha=0.4, lw=1)
        ax.plot(found[name], half, "|", color=colour[name], ms=12)
    ax.axhline(half, color="lightgrey", lw=1, zorder=0)
    amplitudes = scores.amplitude.unique()
    least = min(amplitudes[amplitudes > 0], default=1)
    ax.set_xscale("symlog", linthresh=0.8 * least, linscale=0.4)
    ax.set_xlim(0.8 * amplitudes.min(), 1.25 * max(amplitudes.max(), least))
    ax.minorticks_off()
    ax.set_xticks(amplitudes, [f"{x:g}" for x in amplitudes])
    ax.set(xlabel="amplitude", ylabel="R² of the planted factor", ylim=(-0.1, 1.03))
    if pair is not None:
        ax.get_gridspec().set_width_ratios([3, 1, 1])  # type: ignore[union-attr]
        for side, image, title in zip(
            beside, pair, ("clean", f"planted at {amplitudes.max():g}"), strict=True
        ):
            side.imshow(image, interpolation="nearest")
            side.set(xticks=[], yticks=[], title=title)
    legend_below(drawn, ax)
    return drawn
