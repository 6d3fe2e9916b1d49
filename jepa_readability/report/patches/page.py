"""A graph classification study's self-contained HTML page."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from jepa_readability.report import drawing
from jepa_readability.report.patches import summary
from jepa_readability.report.patches.results import FORMAT
from jepa_readability.runtime.errors import require, warn
from jepa_readability.runtime.files import read_json, write_text
from jepa_readability.training.workdir import CLASSIFICATION, Workdir


def read(folder: Workdir) -> summary.Results:
    path = folder.path / CLASSIFICATION
    remedy = "Run its `graph --tu` command again, which keeps all work."
    require(path.is_file(), f"{folder.path} has no {CLASSIFICATION} yet. {remedy}")
    results = read_json(path, remedy, dict)
    require(results.get("format") == FORMAT, f"{path} is not of format {FORMAT}. {remedy}")
    return results


def write(workdir: str | os.PathLike) -> Path:
    """Rewrites `results.csv` and the page, with its files, from `classification.json`."""
    folder = Workdir.open(workdir)
    results = read(folder)
    warn(*results["warnings"])
    write_text(folder.path / "results.csv", summary.long_table(results).to_csv(index=False))
    plots = [_accuracies(results), *_curves(results)]
    return drawing.write_page(folder, "patches/page.html", plots, results=results, summary=summary)


def _accuracies(results: summary.Results) -> drawing.Plot:
    figure, (ax,) = drawing.panels(1, size=(7, 2.6))
    for y, folds in enumerate(map(np.array, results["folds"].values())):
        ax.plot(folds.mean(0), [y] * folds.shape[1], "|", color="darkgrey", ms=12)
        ax.plot(folds.mean(1), [y] * len(folds), "o", color=drawing.PALETTE[0], alpha=0.7)
    ax.set_yticks(range(len(results["folds"])), list(results["folds"]))
    ax.set(xlabel="accuracy", ylim=(len(results["folds"]) - 0.5, -0.5))
    caption = "A point is a seed's mean over the folds, and a tick a fold's mean over the seeds."
    return drawing.Plot("accuracy", "Seeds and folds", caption, figure)


def _curves(results: summary.Results) -> Iterator[drawing.Plot]:
    if not results["seeds"]:
        return
    figure, axes = drawing.panels(2, size=(4.5, 2.8))
    colours = drawing.colours(map(str, results["seeds"]))
    for seed, rows in zip(results["seeds"], results["curves"], strict=True):
        for ax, key in zip(axes, ("loss", "bits"), strict=True):
            curve = pd.DataFrame(rows, columns=["step", key]).dropna()
            line: dict = drawing.style(colours, str(seed)) | {"markevery": 1 + len(curve) // 8}
            ax.plot(curve.step, curve[key], lw=1, label=f"seed {seed}", **line)
            ax.set(xlabel="step", ylabel=key)
    axes[0].set_yscale("log")
    drawing.legend_below(figure, axes[0])
    caption = "The Huber loss, and the bits with which predictions retrieve targets in one batch."
    yield drawing.Plot("curves", "Over training", caption, figure)
