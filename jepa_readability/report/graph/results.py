"""Gathers what a graph study's folder holds into `graph.json`."""

from collections.abc import Collection
from typing import Any

import numpy as np

from jepa_readability.audit.summaries import mean_interval
from jepa_readability.report.graph.tables import FORMAT
from jepa_readability.runtime.files import read_json
from jepa_readability.training.run_folder import MEASURED
from jepa_readability.training.workdir import Workdir

REFERENCES = "references.json"
_REDO = "Delete it, and `graph` makes it again."

_PROTOCOLS = {"both": "published", "context": "context leak", "target": "target leak"}


def collect(folder: Workdir, known: Collection[str]) -> dict[str, Any]:
    """Every setting measured in the folder, with the references. `docs/graph.md` lists the keys."""
    references = read_json(folder.path / REFERENCES, _REDO, dict)
    controls, configs = references["controls"], folder.configs()
    order = [*(name for name in known if name in configs), *sorted(configs.keys() - set(known))]
    systems = {name: _system(folder, name, configs[name], controls) for name in order}
    failures = [
        f"{name}, seed {seed}, stopped being finite at step {run.failed_at()}."
        for name in order
        for seed, run in folder.runs(name).items()
        if run.failed_at() is not None
    ]
    systems = {name: system for name, system in systems.items() if system["runs"]}
    bits = {name: system["bits"] for name, system in systems.items()}
    bits |= {name: scores["train"]["bits"] for name, scores in controls.items()}
    results = {
        "format": FORMAT,
        "papers": references["corpus"]["papers"],
        "bits_max": controls["cheat"]["train"]["bits_max"],
        "bits": bits,
        "systems": systems,
        "failures": failures,
        "warnings": folder.truncated_logs(),
        **references,
    }
    return _without(results, "by_paper")


def _system(folder: Workdir, name: str, config: dict, controls: dict) -> dict[str, Any]:
    runs = {
        str(seed): read_json(run.path / MEASURED, _REDO, dict)
        | {"curve": [row for row in run.metrics() if row.get("bits") is not None]}
        for seed, run in folder.runs(name).items()
        if (run.path / MEASURED).exists()
    }
    if not runs:
        return {"runs": {}}
    protocol = _PROTOCOLS.get(config.get("model.leaks", ""), "sealed")
    split = "train" if protocol == "published" else "held_out"

    def by_paper(stage: str) -> np.ndarray:
        return np.mean([run[stage]["scores"][split]["by_paper"] for run in runs.values()], axis=0)

    others = {"step_0": by_paper("untrained")}
    others |= {control: scores[split]["by_paper"] for control, scores in controls.items()}
    trained = by_paper("trained")
    leads = {
        k: mean_interval(trained - v, np.arange(len(trained)))._asdict() for k, v in others.items()
    }
    return {
        "protocol": protocol,
        "split": split,
        "bits": float(trained.mean()),
        "lead_over": leads,
        "config": config,
        "runs": runs,
    }


def _without(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return {name: _without(inner, key) for name, inner in value.items() if name != key}
    return value
