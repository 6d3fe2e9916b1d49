"""The self-contained HTML page of a study of known factors."""

import itertools
import os
from pathlib import Path

from jepa_readability.data.pixels import Augmentation
from jepa_readability.report import drawing
from jepa_readability.report.factors import curves, per_image, results, scores, tables, trends
from jepa_readability.report.factors.finding import finding
from jepa_readability.report.factors.lead import lead
from jepa_readability.report.factors.pictures import pictures, read_examples
from jepa_readability.report.factors.published import PAPER_STEPS
from jepa_readability.runtime.errors import InputError, warn
from jepa_readability.training.workdir import Workdir


def _augmented(configs: dict[str, dict]) -> list[str]:
    effects = []
    for config in configs.values():
        keys = {
            k.removeprefix("augment."): v for k, v in config.items() if k.startswith("augment.")
        }
        effects += Augmentation(**keys).effects() if keys else []
    return list(dict.fromkeys(effects))


def write(workdir: str | os.PathLike) -> Path:
    folder = Workdir.open(workdir)
    table, configs = results.per_seed(results.write_results(folder)), folder.configs()
    metrics, failures = curves.read_metrics(folder), results.failures(folder)
    damage = folder.truncated_logs()
    try:
        examples = read_examples(folder.path / "examples.npz")
    except InputError as error:
        examples, damage = {}, [*damage, str(error)]
    warn(*damage)
    warnings = failures + tables.collapses(table) + damage
    sentence, first = lead(table, configs)
    control = [] if failures else finding(metrics, configs)
    first = ["audit"] if control else first
    table, images = results.split(table)
    named, colours = results.naming_copies(table), drawing.colours(configs)
    plots = itertools.chain(  # Whichever figures the results allow.
        per_image.plots(results.naming_copies(images), colours),
        per_image.over_training(results.naming_copies(images), colours),
        scores.final_scores(named, colours),
        scores.noise_curves(named, colours),
        trends.by_factor(named, configs, colours),
        trends.against_movement(named, colours),
        trends.over_training(named, colours),
        trends.against_graininess(named, colours),
        curves.losses(metrics, colours),
        curves.named_metrics(metrics, colours),
        curves.audits(metrics, colours),
        pictures(examples) if examples else (),
    )
    return drawing.write_page(
        folder,
        "factors/page.html",
        sorted(plots, key=lambda plot: plot.name not in first),
        name=folder.path.resolve().name,
        steps=max((step for *_, run in folder.all_runs() for step in run.steps()), default=0),
        paper_steps=PAPER_STEPS,
        finding=control,
        lead=sentence,
        summary=tables.summary(table),
        variants=tables.variants(table),
        published=tables.beside_published(table),
        comparisons=tables.comparisons(table),
        verdicts=curves.verdicts(metrics),
        warnings=warnings,
        showers=folder.kind() != "images",
        images=per_image.summary(images),
        image_legend=per_image.LEGEND,
        image_comparisons=per_image.comparisons(images),
        augmented=_augmented(configs),
        configs=configs,
    )
