"""An audit's self-contained HTML page. No user's text is drawn: the page names the categories."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.ticker import PercentFormatter

from jepa_readability.audit import phase, tables
from jepa_readability.audit.findings import printable, sides
from jepa_readability.report import drawing
from jepa_readability.report.drawing import MARKER_SIGNS, MARKERS, PALETTE, Plot, panels

_TONES = {"informative": "good", "collapsed": "bad", "unmatched": "bad", "undecided": "note"}
_WIDE = (6.4, 3.2)
_SHARES = (0, 0.5, 0.9, 0.97, 0.99, 0.997, 0.999, 0.9999, 0.99999)
_Result = dict[str, Any]


def write_audit_page(
    result: dict[str, Any], path: str | os.PathLike, *, title: str = "embeddings"
) -> Path:
    """Draws an audit as one page, with its figures as PDFs and its tables as LaTeX beside it.

    Args:
        result: what `audit` returned, or its JSON holds.
        path: the page, `NAME.html`. The folder `NAME_files` gets the figures and tables.
        title: what the page calls the embeddings.

    Returns:
        The page's path.

    Examples:
      >>> from jepa_readability.report.audit import write_audit_page
      >>> z = np.random.default_rng(0).normal(size=(200, 16))
      >>> print(write_audit_page(jr.audit.audit(z), "audit.html"))
      audit.html
    """
    colours = category_colours(result["scatter_categories"])
    tone = _TONES[result["verdict"]]
    report = drawing.render(
        "report/audit.html",
        plots(result, colours),
        name=printable(title),
        result=result,
        headline=tables.headline(result),
        tone="note" if tone == "good" and result.get("beaten_by_control") else tone,
        notes=tables.NOTES,
        tables=[pd.DataFrame(t.rows, columns=list(t.columns)) for t in tables.tables(result)],
        key=list(zip(map(printable, colours), colours.values(), itertools.cycle(MARKER_SIGNS))),
    )
    return drawing.write_page(path, report)


def category_colours(names: Sequence[str]) -> dict[str, str]:
    """A colour per category, with numbers in their numerical order."""
    ordered = sorted(set(names), key=lambda name: (name.isdecimal() and len(name), name))
    palette: Sequence = PALETTE
    if len(ordered) > len(palette):
        palette = list(mpl.colormaps["viridis"](np.linspace(0, 1, len(ordered))))
    return {name: mpl.colors.to_hex(colour) for name, colour in zip(ordered, palette, strict=False)}


def plots(result: _Result, colours: dict[str, str]) -> Iterator[Plot]:
    if result["distribution"]:
        yield _ranks(result)
    if result["categories"] or result["instances"]:
        yield _allocation(result)
    yield _spectra(result)
    yield _scatter(result, colours)
    if result["phase"]:
        yield _phase(result["phase"])


def _ranks(result: _Result) -> Plot:
    figure, (ax,) = panels(1, size=_WIDE)
    own = result["distribution"]
    ax.plot(own["rank"], own["found"], lw=2.5, label="model")
    if control := (result["control"] or {}).get("distribution"):
        ax.plot(control["rank"], control["found"], "-.", label="control")
    ax.plot(own["rank"], own["chance"], "k--", lw=1, label="chance")
    ax.set(xscale="log", xlabel="rank of the query's own candidate", ylim=(-0.02, 1.02))
    ax.set_ylabel("queries at this rank or better")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(frameon=False)
    caption = "Queries that hold no identity follow the dashed line. Perfect ones start at 100%."
    return Plot("ranks", "Rank distribution against chance", caption, figure)


def _allocation(result: _Result) -> Plot:
    shown = sides(result) | ({"control": result["control"]} if result["control"] else {})
    kinds = [kind for kind in ("category", "instance") if result[f"{kind}_share"] is not None]
    figure, axes = panels(len(kinds), size=(4.4, 1.9), sharey=True)
    for ax, kind in zip(axes, kinds, strict=True):
        shares = [side[f"{kind}_share"] for side in shown.values()]
        bars = ax.barh(list(shown), shares, color=PALETTE[: len(shown)])
        ax.bar_label(bars, fmt="{:.2%}", padding=3)
        ax.set(xlim=(0, 1.25), xticks=[0, 0.5, 1], xlabel=f"share of variance by {kind}")
        ax.xaxis.set_major_formatter(PercentFormatter(1))
    axes[0].invert_yaxis()
    caption = "The variance of unit rows that lies between groups. The shares need not sum to 1."
    return Plot("allocation", "Variance allocation", caption, figure)


def _spectra(result: _Result) -> Plot:
    figure, (ax,) = panels(1, size=_WIDE)
    ax.set(xscale="log", yscale="log", xlim=(0.9, min(result["width"], 256) * 1.1))
    ax.set(xlabel="component", ylabel="share of variance")
    for (name, side), line in zip(sides(result).items(), ("o-", "s--"), strict=False):
        spectrum = side["spectrum"]
        label = f"{name}: effective rank {side['pooled_rank']:.1f}"
        ax.plot(np.arange(len(spectrum)) + 1, spectrum, line, ms=3, label=label)
    ax.legend(frameon=False)
    caption = (
        "Eigenvalues of the covariance of all rows. Noise has a wide spectrum too, so a wide one "
        "doesn't show identity."
    )
    return Plot("spectra", "Spectra", caption, figure)


def _scatter(result: _Result, colours: dict[str, str]) -> Plot:
    shown = sides(result)
    figure, axes = panels(len(shown), size=(4.2, 3.6), sharex=True, sharey=True)
    places = {name: place for place, name in enumerate(colours)}
    for ax, (name, side) in zip(axes, shown.items(), strict=True):
        points = pd.DataFrame(side["scatter"], columns=["x", "y"])
        names = pd.Series(result["scatter_categories"] or None, points.index, object)
        points["colour"] = names.map(colours).fillna(PALETTE[0])
        for shape, x in points.groupby(names.map(places).fillna(0).astype(int) % len(MARKERS)):
            marker = MARKERS[int(shape)]  # type: ignore[arg-type]
            ax.scatter(x.x, x.y, c=list(x.colour), marker=marker, s=16, alpha=0.6, linewidths=0)
        ax.locator_params(nbins=5)
        ax.set(title=name, xlabel="first component")
    axes[0].set_ylabel("second component")
    caption = (
        "A sample of rows on each matrix's own top two components, in units of its total standard "
        "deviation. A collapse shows as one dot per category."
    )
    return Plot("scatter", "Two components, by category", caption, figure)


def _phase(fit: _Result) -> Plot:
    def nines(share: Any) -> np.ndarray:
        return -np.log10(np.maximum(1 - np.asarray(share), 1 - _SHARES[-1]))

    figure, (ax,) = panels(1, size=_WIDE)
    for kappa, epsilon, colour in ((0, 0, "darkgrey"), (fit["kappa"], fit["epsilon"], PALETTE[0])):
        bits = phase.predict(_SHARES, kappa=kappa, epsilon=epsilon, pool=fit["pool"])
        label = f"predicted at κ = {kappa:z.2f}, ε = {epsilon:.2f}"
        ax.plot(nines(_SHARES), bits.mean(0), "-" if epsilon else "--", color=colour, label=label)
        ax.fill_between(nines(_SHARES), bits.min(0), bits.max(0), color=colour, alpha=0.2, lw=0)
    ax.axvline(float(nines(fit["share"])), color=PALETTE[3], lw=1, ls=":")
    if fit["bits_measured"] is not None:
        ax.plot(nines(fit["share"]), fit["bits_measured"], "o", color=PALETTE[3], label="measured")
    ax.set_xticks(range(6), ["0", "0.9", "0.99", "0.999", "0.9999", "0.99999\nor more"])
    ax.set(xlabel="the category's share of the candidates' variance, ρ", ylabel="bits")
    ax.legend(frameon=False)
    caption = (
        "Rabby and Auer's model, with the range over four draws; the dotted line is this share. "
        "κ is the slope of the instance spectrum and ε the queries' noise. The model's queries "
        "don't know their category, so real ones can lie far above it. It decides no verdict."
    )
    return Plot("phase", "Place on the phase curve", caption, figure)
