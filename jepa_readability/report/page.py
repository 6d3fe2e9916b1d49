"""A study's self-contained HTML page, whichever its kind."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import pandas as pd

from jepa_readability.errors import InputError, warn
from jepa_readability.files import local_path, write_text
from jepa_readability.report import curves, drawing, results, scores, tables, trends
from jepa_readability.report.finding import finding
from jepa_readability.report.graph_page import write_graph_report
from jepa_readability.report.pictures import pictures, read_examples
from jepa_readability.report.published import PAPER_STEPS
from jepa_readability.training.workdir import Workdir


def is_graph_study(workdir: str | os.PathLike) -> bool:
    """A copy of `graph.json` counts too, since it is all that the page needs."""
    path = local_path(workdir)
    if (path / "graph.json").exists() and not (path / "format.json").exists():
        return Workdir(path).kind() == "graph"
    return Workdir.open(path).kind() == "graph"


def write_report(workdir: str | os.PathLike) -> Path:
    """Rewrites `results.csv`, `report.html` and `figures/` from what the folder holds."""
    if is_graph_study(workdir):
        return write_graph_report(workdir)
    folder = Workdir.open(workdir)
    table, configs = results.per_seed(results.write_results(folder)), folder.configs()
    metrics = curves.read_metrics(folder)
    damage = folder.lost_rows()
    try:
        examples = read_examples(folder.path / "examples.npz")
    except InputError as error:
        examples, damage = {}, [*damage, str(error)]
    for line in damage:
        warn(line)
    plots = _plots(configs, results.naming_copies(table), metrics, examples)
    steps = [max(run.steps(), default=0) for name in configs for run in folder.runs(name).values()]
    page = drawing.templates.get_template("study.html").render(
        name=folder.path.resolve().name,
        steps=max(steps, default=0),
        paper_steps=PAPER_STEPS,
        finding=[] if results.failures(folder) else finding(metrics, configs),
        summary=tables.summary(table),
        variants=tables.variants(table),
        published=tables.beside_published(table),
        comparisons=tables.comparisons(table),
        verdicts=curves.verdicts(metrics),
        warnings=results.failures(folder) + tables.collapses(table) + damage,
        plots=[(p, drawing.embed(p.figure, folder.path / "figures" / p.name)) for p in plots],
        configs=configs,
        versions=folder.versions(),
    )
    write_text(folder.path / "report.html", page)
    return folder.path / "report.html"


def _plots(
    configs: Mapping, table: pd.DataFrame, metrics: Mapping, examples: Mapping
) -> Iterator[drawing.Plot]:
    """Whichever figures the results allow."""
    colours = drawing.colours(configs)
    yield from scores.final_scores(table, colours)
    yield from scores.noise_curves(table, colours)
    yield from trends.by_factor(table, configs, colours)
    yield from trends.against_movement(table, colours)
    yield from trends.over_training(table, colours)
    yield from trends.against_graininess(table, colours)
    yield from curves.losses(metrics, colours)
    yield from curves.audits(metrics, colours)
    if examples:
        yield from pictures(examples)
