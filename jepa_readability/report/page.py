"""A study's self-contained HTML page."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from jepa_readability.files import read_json, write_text
from jepa_readability.report import curves, drawing, results, scores, tables, trends
from jepa_readability.report.pictures import pictures
from jepa_readability.report.published import PAPER_STEPS
from jepa_readability.training.workdir import Workdir


def write_report(workdir: str | os.PathLike) -> Path:
    """Rewrites `results.csv`, `report.html` and `figures/` from what the folder holds."""
    folder = Workdir.open(workdir)
    table, configs = results.per_seed(results.write_results(folder)), folder.configs()
    metrics = curves.read_metrics(folder)
    plots = _plots(folder, table, metrics)
    steps = [max(run.steps(), default=0) for name in configs for run in folder.runs(name).values()]
    versions = folder.path / "versions.json"
    page = drawing.templates.get_template("study.html").render(
        name=folder.path.resolve().name,
        steps=max(steps, default=0),
        paper_steps=PAPER_STEPS,
        summary=tables.summary(table),
        variants=tables.variants(table),
        published=tables.beside_published(table),
        comparisons=tables.comparisons(table),
        verdicts=curves.verdicts(metrics),
        warnings=results.failures(folder) + tables.collapses(table),
        plots=[(p, drawing.embed(p.figure, folder.path / "figures" / p.name)) for p in plots],
        configs=configs,
        versions=read_json(versions) if versions.exists() else [],
    )
    write_text(folder.path / "report.html", page)
    return folder.path / "report.html"


def _plots(folder: Workdir, table: pd.DataFrame, metrics: Mapping) -> Iterator[drawing.Plot]:
    """Whichever figures the results allow."""
    configs = folder.configs()
    colours = drawing.colours(configs)
    yield from scores.final_scores(table, colours)
    yield from scores.noise_curves(table, colours)
    yield from trends.by_factor(table, configs, colours)
    yield from trends.against_movement(table, colours)
    yield from trends.over_training(table, colours)
    yield from trends.against_graininess(table, colours)
    yield from curves.losses(metrics, colours)
    yield from curves.audits(metrics, colours)
    if (folder.path / "examples.npz").exists():
        with np.load(folder.path / "examples.npz") as examples:
            yield from pictures(examples)
