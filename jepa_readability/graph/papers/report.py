"""The report of a study on papers, from its `graph.json`."""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from jepa_readability.graph.papers import findings
from jepa_readability.graph.papers import results as tables
from jepa_readability.graph.papers.presets import CONTROL
from jepa_readability.graph.papers.results import FORMAT, SPLIT_NAMES, Results, bits_of
from jepa_readability.report import drawing
from jepa_readability.report.page import Report
from jepa_readability.report.plots import logged
from jepa_readability.report.scores import score_table
from jepa_readability.runtime.config import flatten
from jepa_readability.runtime.errors import require, warn
from jepa_readability.runtime.files import read_json, write_text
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


class PaperReport(Report):
    template = "graph/papers/report.html"

    @functools.cached_property
    def results(self) -> Results:
        path = self.folder.path / "graph.json"
        remedy = "run its `graph` command again, which keeps all work."
        require(
            path.is_file(), f"{path.parent} is a graph study with no graph.json yet, so {remedy}"
        )
        results = read_json(path, f"If it is a study's, {remedy}", dict)
        require({"format", "systems"} <= results.keys(), f"{path} is not one that `graph` wrote.")
        require(
            results["format"] == FORMAT, f"{path} is not of format {FORMAT}. Upgrade this release."
        )
        return results

    def scores(self) -> pd.DataFrame:
        rows = []
        for split in ("held_out", "train"):
            target = f"{SPLIT_NAMES[split]} papers"
            same = {"target": target, "metric": "bits", "main": split == "held_out"}
            for name, system in self.results["systems"].items():
                # Bits with a leak and bits without one are different measures.
                row = same | {"setting": name, "probe": f"retrieval ({system['protocol']})"}
                row |= {"copy": "none" if name == CONTROL else "trained"}
                row |= {"step": system["config"]["train.steps"]}
                start = {"target": f"{target}, step 0", "main": False}
                for seed, before, after in zip(
                    system["runs"], *bits_of(system, split), strict=True
                ):
                    rows.append(row | {"seed": int(seed), "score": after})
                    rows.append(rows[-1] | start | {"score": before})
            for name, scores in self.results["controls"].items():
                row = same | {"setting": name, "probe": "retrieval (training-free)", "copy": "none"}
                rows.append(row | {"step": 0, "seed": 0, "score": scores[split]["bits"]})
        return score_table(rows)

    def configs(self) -> dict[str, dict]:
        corpus = flatten(self.read_basis(self.folder.path / "corpus.json"), "corpus.")
        configs = {name: x["config"] | corpus for name, x in self.results["systems"].items()}
        return configs | {name: dict(corpus) for name in self.results["controls"]}

    def text(self) -> str:
        return tables.as_text(self.results)

    def write(self) -> Path:
        results, folder = self.results, Workdir.create(self.folder.path, adopted=["graph.json"])
        warnings = list(dict.fromkeys(results.get("warnings", []) + folder.truncated_logs()))
        warn(*warnings)
        write_text(folder.path / "results.csv", tables.long_table(results).to_csv(index=False))
        return self.write_page(
            [_scores(results), *_curves(results)],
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
            before, after = bits_of(system, split)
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
    runs = [
        (name, pd.DataFrame(run["curve"], columns=["step", *_CURVES]).set_index("step"))
        for name, system in results["systems"].items()
        for run in system["runs"].values()
    ]
    caption = (
        "One line per seed, on a pool of at most 2,000 papers. Ranks are within an aspect, and the "
        "targets' variance is taken before any centring."
    )
    if runs:
        figure = logged(runs, _CURVES, drawing.colours(results["systems"]))
        yield drawing.Plot("graph_curves", "Over training", caption, figure)
