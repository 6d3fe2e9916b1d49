"""A graph study's self-contained HTML page."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from jepa_readability.report import drawing
from jepa_readability.report.graph import findings, tables
from jepa_readability.report.graph.tables import FORMAT, SPLIT_NAMES, Results
from jepa_readability.runtime.errors import require, warn
from jepa_readability.runtime.files import local_path, read_json, write_text
from jepa_readability.training.workdir import Workdir

_SHOWN_SPLITS = ("train", "held_out")
_CURVES = {
    "bits_train": "bits, training papers",
    "bits_held_out": "bits, held-out papers",
    "category_share": "queries' variance on aspect",
    "target_share": "targets' variance on aspect",
    "query_rank": "queries' effective rank",
    "candidate_rank": "targets' effective rank",
}


def read(folder: Path) -> Results:
    path, remedy = folder / "graph.json", "run its `graph` command again, which keeps all work."
    require(path.is_file(), f"{folder} is a graph study with no graph.json yet, so {remedy}")
    results = read_json(path, f"If it is a study's, {remedy}", dict)
    require({"format", "systems"} <= results.keys(), f"{path} is not one that `graph` wrote.")
    require(
        results["format"] == FORMAT,
        f"{path} is not of format {FORMAT}, which this release reads. Upgrade it.",
    )
    return results


def write(workdir: str | os.PathLike) -> Path:
    """Rewrites `results.csv`, `report.html`, `figures/` and `tables/` from `graph.json`."""
    folder = local_path(workdir)
    results = read(folder)
    study = Workdir.create(folder, adopted=["graph.json"])
    warnings = list(dict.fromkeys(results.get("warnings", []) + study.truncated_logs()))
    warn(*warnings)
    write_text(folder / "results.csv", tables.long_table(results).to_csv(index=False))
    plots = [_scores(results), *_curves(results)]
    return drawing.write_page(
        study,
        "graph/page.html",
        plots,
        results=results,
        tables=tables,
        findings=findings,
        splits={split: SPLIT_NAMES[split] for split in _SHOWN_SPLITS},
        warnings=warnings,
    )


def _scores(results: Results) -> drawing.Plot:
    systems, controls = results["systems"], results["controls"]
    names, colours = [*systems, *controls], drawing.colours(systems)
    figure, axes = drawing.panels(2, size=(5, 1 + 0.26 * len(names)), sharex=True, sharey=True)
    for ax, split in zip(axes, _SHOWN_SPLITS, strict=True):
        for y, (name, system) in enumerate(systems.items()):
            before, after = tables.bits_of(system, split)
            ax.plot([np.mean(before), np.mean(after)], [y, y], color=colours[name], lw=1)
            ax.plot(np.mean(before), y, "o", color=colours[name], mfc="white")
            ax.plot(after, [y] * len(after), "o", color=colours[name])
        bits = [scores[split]["bits"] for scores in controls.values()]
        ax.plot(bits, range(len(systems), len(names)), "s", color="dimgrey", ms=5)
        ax.axvline(results["bits_max"], color="black", lw=1, ls=":")
        ax.axvline(0, color="lightgrey", lw=1, zorder=0)
        ax.grid(axis="y", color="whitesmoke")
        ax.set(xlabel="bits", title=f"{SPLIT_NAMES[split]} papers", axisbelow=True)
        ax.set_yticks(range(len(names)), names)
    axes[0].invert_yaxis()
    caption = (
        "A hollow point is step 0, and each full one a trained seed. Squares need no training. "
        "Chance is 0, and the dotted line is the ceiling."
    )
    return drawing.Plot("graph_scores", "Before and after training", caption, figure)


def _curves(results: Results) -> Iterator[drawing.Plot]:
    if not results["systems"]:
        return
    figure, axes = drawing.panels(len(_CURVES))
    colours = drawing.colours(results["systems"])
    for name, system in results["systems"].items():
        for run in system["runs"].values():
            curve = pd.DataFrame(run["curve"], columns=["step", *_CURVES])
            line: dict = drawing.style(colours, name) | {
                "label": name,
                "markevery": 1 + len(curve) // 8,
            }
            for ax, key in zip(axes, _CURVES, strict=True):
                ax.plot(curve.step, curve[key], lw=1, **line)
    for ax, label in zip(axes, _CURVES.values(), strict=True):
        ax.set(xlabel="step", ylabel=label)
    drawing.legend_below(figure, axes[0])
    caption = (
        "One line per seed, on a pool of at most 2,000 papers. Ranks are within an aspect, and the "
        "targets' variance is taken before any centring."
    )
    yield drawing.Plot("graph_curves", "Over training", caption, figure)
