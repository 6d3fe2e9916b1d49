"""The page of a `Monitor`: its verdict, and each figure against the step."""

import os
from pathlib import Path

import pandas as pd

from jepa_readability.audit.findings import printable
from jepa_readability.audit.verdict import OF_SEQUENCES, THRESHOLDS
from jepa_readability.report import drawing
from jepa_readability.report.drawing import PALETTE, Plot, panels

_CURVES = {
    "loss": "Loss",
    "bits": "Retrieval bits",
    "skill": "Skill over copying",
    "action_ratio": "Error under other actions, over its own",
    "within_share": "Share of variance within episodes",
    "spread": "Spread",
    "rank": "Effective rank",
}
_BARS = {
    "bits": THRESHOLDS.bits,
    "skill": OF_SEQUENCES.gain,
    "action_ratio": 1 + OF_SEQUENCES.gain,
    "within_share": THRESHOLDS.within_instances,
}
_FAILED = ("collapsed", "diverged")


def write_history_page(
    history: pd.DataFrame, path: str | os.PathLike, title: str, headline: str, finding: str
) -> Path:
    curves = [key for key in _CURVES if key in history and history[key].notna().any()]
    table = history[["verdict", "collapse"]].join(history[curves].map(_shown)).reset_index()
    report = drawing.render(
        "report/history.html",
        [_plot(history, curves)] if curves else [],
        name=printable(title),
        headline=headline,
        finding=finding,
        tone=_tone(history.verdict.iloc[-1], headline),
        table=table,
    )
    return drawing.write_page(path, report)


def _tone(verdict: str, headline: str) -> str:
    return "bad" if verdict in _FAILED else "good" if headline == "informative" else "note"


def _shown(figure: float) -> str:
    return "" if pd.isna(figure) else f"{figure:z.3g}"


def _plot(history: pd.DataFrame, curves: list[str]) -> Plot:
    figure, axes = panels(len(curves), sharex=True)
    for ax, key in zip(axes, curves, strict=True):
        values = history[key].dropna()
        ax.plot(values, ".-")
        ax.plot(values[history.verdict.isin(_FAILED)], "x", color=PALETTE[3])
        ax.set(title=_CURVES[key], xlabel="step")
        ax.locator_params(axis="x", nbins=4)
        if key in _BARS:
            ax.axhline(_BARS[key], color="black", lw=1, ls="--")
        if key in ("loss", "spread", "action_ratio") and 0 < 10 * values.min() < values.max():
            ax.set_yscale("log")
        if key == "skill" and values.min() < -1:  # An untrained predictor's would hide the rest.
            ax.set_yscale("symlog", linthresh=1)
            ax.yaxis.set_major_formatter("{x:g}")
    caption = "Crosses mark the updates that had collapsed, and a dashed line is the bar to pass."
    return Plot("history", "The run so far", caption, figure)
