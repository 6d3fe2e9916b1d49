"""A graph classification study's `classification.json`, and its tables, findings and page."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jepa_readability.audit.verdict import THRESHOLDS
from jepa_readability.graph.patches.tu import GraphSet
from jepa_readability.graph.setting import measured_runs, paired_lead
from jepa_readability.report import drawing
from jepa_readability.report.page import Finding, Report
from jepa_readability.report.plots import logged
from jepa_readability.report.scores import score_table
from jepa_readability.runtime.errors import require, warn
from jepa_readability.runtime.files import read_json, write_text
from jepa_readability.training.workdir import CLASSIFICATION, Workdir

FORMAT = 1
_STAGES = ("trained", "untrained")

_SOURCES = (
    "Skenderi et al.'s own logs, five runs",
    "Skenderi et al., as Rabby and Auer quote them",
    "Rabby and Auer's own run",
)
# By a set's name and its number of graphs.
_PUBLISHED = {("MUTAG", 188): (0.912, 0.874, 0.686), ("PROTEINS", 1113): (0.757, 0.750, 0.739)}
Results = dict[str, Any]


def collect(
    folder: Workdir, setting: str, graphs: GraphSet, controls: Mapping[str, dict]
) -> dict[str, Any]:
    """Every seed measured in the folder, beside the controls."""
    runs, count = folder.runs(setting), len(graphs.classes)
    measured = measured_runs(folder, setting)
    scores = {stage: [m[stage] for m in measured.values()] for stage in _STAGES if measured}
    scores |= {name: [score] for name, score in controls.items()}
    folds = {name: np.array([s["folds"] for s in seeds]) for name, seeds in scores.items()}
    correct = {name: np.mean([s["correct"] for s in seeds], 0) for name, seeds in scores.items()}
    return {
        "format": FORMAT,
        "name": graphs.name,
        "graphs": count,
        "empty_graphs": graphs.empty,
        "nodes": len(graphs.graph_of),
        "edges": len(graphs.edges) // 2,
        "classes": len(np.unique(graphs.classes)),
        "seeds": list(measured),
        "accuracy": dict.fromkeys(_STAGES) | {name: float(x.mean()) for name, x in folds.items()},
        "spread": {name: _spread(x) for name, x in folds.items()},
        "folds": {name: x.tolist() for name, x in folds.items()},
        "lead_over": {
            name: paired_lead(correct["trained"], other)
            for name, other in correct.items()
            if measured and name != "trained"
        },
        "retrieval": {
            stage: [m[stage]["retrieval"] for m in measured.values()] for stage in _STAGES
        },
        "curves": [runs[seed].metrics() for seed in measured],
        "published": dict(zip(_SOURCES, _PUBLISHED.get((graphs.name, count), ()), strict=False)),
        "config": folder.config(setting),
        "failures": folder.failures(),
        "warnings": folder.truncated_logs(),
    }


def _spread(folds: np.ndarray) -> dict[str, float | None]:
    """Standard deviations of accuracies (seeds, folds): within a seed, and of the seeds' means."""
    seeds = float(folds.mean(1).std(ddof=1)) if len(folds) > 1 else None
    return {"folds": float(folds.std(1, ddof=1).mean()), "seeds": seeds}


def long_table(results: Results) -> pd.DataFrame:
    """A row per system, seed and fold. A control that needs no encoder has no seed."""
    rows = [
        (system, results["seeds"][i] if system in _STAGES else None, fold, accuracy)
        for system, seeds in results["folds"].items()
        for i, folds in enumerate(seeds)
        for fold, accuracy in enumerate(folds, 1)
    ]
    table = pd.DataFrame(rows, columns=["system", "seed", "fold", "accuracy"])
    return table.astype({"seed": "Int64"})


def _interval(lead: dict) -> str:
    return "{value:+z.3f} ({low:+z.3f} to {high:+z.3f})".format(**lead)


def accuracies(results: Results) -> pd.DataFrame:
    leads = results["lead_over"]
    return pd.DataFrame(
        {
            "system": name,
            "accuracy": f"{results['accuracy'][name]:.3f}",
            **{f"SD over {over}": "" if x is None else f"{x:.3f}" for over, x in spread.items()},
            "lead of trained (95% interval)": _interval(leads[name]) if name in leads else "",
        }
        for name, spread in results["spread"].items()
    )


def published(results: Results) -> pd.DataFrame:
    rows = [(source, f"{value:.3f}") for source, value in results["published"].items()]
    return pd.DataFrame(rows, columns=["published, not measured here", "accuracy"])


def _compare(results: Results, other: str, headlines: Sequence[str]) -> Finding:
    """`headlines` are for a lead, for no clear difference, and for a loss."""
    lead, accuracy = results["lead_over"][other], results["accuracy"]
    outcome = 0 if lead["low"] > 0 else 2 if lead["high"] < 0 else 1
    detail = (
        f"The accuracy is {accuracy['trained']:.3f}, against {accuracy[other]:.3f} for {other}: "
        f"a difference of {_interval(lead)}."
    )
    return Finding(("good", "note", "bad")[outcome], headlines[outcome], detail)


def findings(results: Results) -> Iterator[Finding]:
    """Whether training helped, and whether the model beats every reference and retrieves."""
    if not results["seeds"]:
        return
    effects = ("raised the accuracy", "added nothing measurable", "lowered the accuracy")
    yield _compare(results, "untrained", tuple(f"Training {x}." for x in effects))
    best = max(results["lead_over"], key=results["accuracy"].get)
    verbs = ("beats", "can't be told from", "trails")
    headlines = tuple(f"The model {verb} the best reference, {best}." for verb in verbs)
    yield _compare(results, best, headlines)

    after, before = (results["retrieval"][stage] for stage in _STAGES)
    verdicts = [audit["verdict"] for audit in after]
    if "undecided" in verdicts:
        yield Finding(
            "note", "Retrieval is undecided.", "There are too few finite targets to rank."
        )
        return
    good, bits = verdicts.count("informative"), [audit["bits"] for audit in after]
    detail = (
        f"They recover {np.mean(bits):z.2f} of {after[0]['bits_max']:.2f} bits, from "
        f"{np.mean([audit['bits'] for audit in before]):z.2f} at step 0. Chance is 0, and {good} "
        f"of {len(bits)} seeds reach the {THRESHOLDS.bits:g} bit that counts as retrieval."
    )
    if not good:
        yield Finding("bad", "The predictions don't retrieve their own targets.", detail)
    elif good < len(bits):
        yield Finding("note", "Only some seeds' predictions retrieve their own targets.", detail)
    else:
        yield Finding("good", "The predictions retrieve their own targets.", detail)


class PatchReport(Report):
    template = "graph/patches/report.html"

    @functools.cached_property
    def results(self) -> Results:
        path = self.folder.path / CLASSIFICATION
        remedy = "Run the study again, which keeps all work."
        require(path.is_file(), f"{self.folder.path} has no {CLASSIFICATION} yet. {remedy}")
        results = read_json(path, remedy, dict)
        require(results.get("format") == FORMAT, f"{path} is not of format {FORMAT}. {remedy}")
        return results

    def scores(self) -> pd.DataFrame:
        same = {"probe": "logistic regression", "target": "accuracy", "metric": "accuracy"}
        trained = {"step": self.results["config"]["train.steps"], "copy": "trained"}
        means = long_table(self.results).fillna(0).groupby(["system", "seed"]).accuracy.mean()
        return score_table(
            same
            | {"setting": system, "seed": seed, "score": score}
            | (trained if system == "trained" else {"step": 0, "copy": "none"})
            for (system, seed), score in means.items()
        )

    def configs(self) -> dict[str, dict]:
        config, systems = self.results["config"], self.results["folds"]
        return {x: dict(config) if x in _STAGES else {"graphs": config["graphs"]} for x in systems}

    def text(self) -> str:
        tables = accuracies(self.results), published(self.results)
        answers = "\n".join(f"{x.headline} {x.detail}" for x in findings(self.results))
        return "\n\n".join([*(x.to_string(index=False) for x in tables if not x.empty), answers])

    def write(self) -> Path:
        results = self.results
        warn(*results["warnings"])
        write_text(self.folder.path / "results.csv", long_table(results).to_csv(index=False))
        return self.write_page(
            [_accuracies(results), *_curves(results)],
            results=results,
            findings=findings(results),
            accuracies=accuracies(results),
            published=published(results),
        )


def _accuracies(results: Results) -> drawing.Plot:
    figure, (ax,) = drawing.panels(1, size=(7, 2.6))
    for y, folds in enumerate(map(np.array, results["folds"].values())):
        ax.plot(folds.mean(0), [y] * folds.shape[1], "|", color="darkgrey", ms=12)
        ax.plot(folds.mean(1), [y] * len(folds), "o", color=drawing.PALETTE[0], alpha=0.7)
    ax.set_yticks(range(len(results["folds"])), list(results["folds"]))
    ax.set(xlabel="accuracy", ylim=(len(results["folds"]) - 0.5, -0.5))
    caption = "A point is a seed's mean over the folds, and a tick a fold's mean over the seeds."
    return drawing.Plot("accuracy", "Seeds and folds", caption, figure)


def _curves(results: Results) -> Iterator[drawing.Plot]:
    curves = zip(results["seeds"], results["curves"], strict=True)
    runs = {
        f"seed {seed}": pd.DataFrame(rows, columns=["step", "loss", "bits"])
        for seed, rows in curves
    }
    caption = "The Huber loss, and the bits with which predictions retrieve targets in one batch."
    if lines := [(name, rows.set_index("step")) for name, rows in runs.items()]:
        figure = logged(lines, {"loss": "loss", "bits": "bits"}, drawing.colours(runs))
        yield drawing.Plot("curves", "Over training", caption, figure)
