"""Gathers what a graph classification study's folder holds into `classification.json`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jepa_readability.audit.summaries import mean_interval
from jepa_readability.graph.patches.tu import GraphSet
from jepa_readability.runtime.files import read_json
from jepa_readability.training.run_folder import MEASURED
from jepa_readability.training.workdir import Workdir

FORMAT = 1
STAGES = ("trained", "untrained")

_REDO = "Delete it, and `graph` makes it again."
_SOURCES = (
    "Skenderi et al.'s own logs, five runs",
    "Skenderi et al., as Rabby and Auer quote them",
    "Rabby and Auer's own run",
)
# By a set's name and its number of graphs.
_PUBLISHED = {("MUTAG", 188): (0.912, 0.874, 0.686), ("PROTEINS", 1113): (0.757, 0.750, 0.739)}


def collect(
    folder: Workdir, setting: str, graphs: GraphSet, controls: Mapping[str, dict]
) -> dict[str, Any]:
    """Every seed measured in the folder, beside the controls."""
    runs, count = folder.runs(setting), len(graphs.classes)
    measured = {
        seed: read_json(run.path / MEASURED, _REDO, dict)
        for seed, run in runs.items()
        if (run.path / MEASURED).exists()
    }
    scores = {stage: [m[stage] for m in measured.values()] for stage in STAGES if measured}
    scores |= {name: [score] for name, score in controls.items()}
    folds = {name: np.array([s["folds"] for s in seeds]) for name, seeds in scores.items()}
    correct = {name: np.mean([s["correct"] for s in seeds], 0) for name, seeds in scores.items()}
    return {
        "format": FORMAT,
        "name": graphs.name,
        "graphs": count,
        "nodes": len(graphs.graph_of),
        "edges": len(graphs.edges) // 2,
        "classes": len(np.unique(graphs.classes)),
        "seeds": list(measured),
        "accuracy": dict.fromkeys(STAGES) | {name: float(x.mean()) for name, x in folds.items()},
        "spread": {name: _spread(x) for name, x in folds.items()},
        "folds": {name: x.tolist() for name, x in folds.items()},
        "lead_over": {
            name: mean_interval(correct["trained"] - other, np.arange(count))._asdict()
            for name, other in correct.items()
            if measured and name != "trained"
        },
        "retrieval": {
            stage: [m[stage]["retrieval"] for m in measured.values()] for stage in STAGES
        },
        "curves": [runs[seed].metrics() for seed in measured],
        "published": dict(zip(_SOURCES, _PUBLISHED.get((graphs.name, count), ()), strict=False)),
        "config": folder.config(setting),
        "failures": [
            f"Seed {seed} stopped being finite at step {run.failed_at()}."
            for seed, run in runs.items()
            if run.failed_at() is not None
        ],
        "warnings": folder.truncated_logs(),
    }


def _spread(folds: np.ndarray) -> dict[str, float | None]:
    """Standard deviations of accuracies (seeds, folds): within a seed, and of the seeds' means."""
    seeds = float(folds.mean(1).std(ddof=1)) if len(folds) > 1 else None
    return {"folds": float(folds.std(1, ddof=1).mean()), "seeds": seeds}
