"""A study's self-contained HTML page."""

import os
from pathlib import Path

import numpy as np

from jepa_readability.files import read_json, write_text
from jepa_readability.report import drawing, results
from jepa_readability.report.curves import curves, read_metrics
from jepa_readability.report.pictures import pictures
from jepa_readability.report.scores import final_scores, noise_curves
from jepa_readability.training.workdir import Workdir

PAPER_STEPS = 250_000


def write_report(workdir: str | os.PathLike) -> Path:
    """Rewrites `results.csv`, `report.html` and `figures/` from what the folder holds."""
    folder = Workdir.open(workdir)
    table, configs = results.write_results(folder), folder.configs()
    metrics, colours = read_metrics(folder), drawing.colours(configs)

    plots: list[drawing.Plot] = []
    if not table.empty:
        scores = results.per_seed(table)
        plots += [*final_scores(scores, colours), *noise_curves(scores, colours)]
    plots += curves(metrics, colours)
    if (folder.path / "examples.npz").exists():
        with np.load(folder.path / "examples.npz") as examples:
            plots += pictures(examples)

    steps = [max(run.steps(), default=0) for name in configs for run in folder.runs(name).values()]
    versions = folder.path / "versions.json"
    page = drawing.templates.get_template("study.html").render(
        name=folder.path.resolve().name,
        steps=max(steps, default=0),
        paper_steps=PAPER_STEPS,
        summary=results.summary(table),
        failures=results.failures(folder),
        plots=[(p, drawing.embed(p.figure, folder.path / "figures" / p.name)) for p in plots],
        configs=configs,
        versions=read_json(versions) if versions.exists() else [],
    )
    write_text(folder.path / "report.html", page)
    return folder.path / "report.html"
