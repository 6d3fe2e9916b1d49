"""The self-contained HTML page of a study of known factors."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import pandas as pd

from jepa_readability.report import drawing
from jepa_readability.report.factors import curves, results, scores, tables, trends
from jepa_readability.report.factors.finding import finding
from jepa_readability.report.factors.pictures import pictures, read_examples
from jepa_readability.report.factors.published import PAPER_STEPS
from jepa_readability.runtime.errors import InputError, warn
from jepa_readability.training.workdir import Workdir


def write(workdir: str | os.PathLike) -> Path:
    folder = Workdir.open(workdir)
    table, configs = results.per_seed(results.write_results(folder)), folder.configs()
    metrics, failures = curves.read_metrics(folder), results.failures(folder)
    damage = folder.lost_rows()
    try:
        examples = read_examples(folder.path / "examples.npz")
    except InputError as error:
        examples, damage = {}, [*damage, str(error)]
    warn(*damage)
    plots = _plots(configs, results.naming_copies(table), metrics, examples)
    return drawing.write_page(
        folder,
        "factors/page.html",
        plots,
        name=folder.path.resolve().name,
        steps=max((step for *_, run in folder.all_runs() for step in run.steps()), default=0),
        paper_steps=PAPER_STEPS,
        finding=[] if failures else finding(metrics, configs),
        summary=tables.summary(table),
        variants=tables.variants(table),
        published=tables.beside_published(table),
        comparisons=tables.comparisons(table),
        verdicts=curves.verdicts(metrics),
        warnings=failures + tables.collapses(table) + damage,
        configs=configs,
    )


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
