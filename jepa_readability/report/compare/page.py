"""The page that compares studies."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from jepa_readability.report import drawing
from jepa_readability.report.compare import pooling
from jepa_readability.report.compare.pooling import Group, listed
from jepa_readability.report.compare.studies import COLUMNS, Study, read_all
from jepa_readability.report.factors import lead, results, tables
from jepa_readability.report.factors.scores import strip
from jepa_readability.report.outputs import write_own
from jepa_readability.runtime.errors import require, warn
from jepa_readability.runtime.files import local_path

_MOST_COLUMNS = 4
_MOST_PANELS = 24
_MARKS = (
    "A point per distinct seed, on its interval if it has one, and a bar at the median. Crosses, "
    "if any, are collapsed seeds, which the median leaves out."
)


class Section(NamedTuple):
    name: str  # Of its files.
    title: str
    scores: pd.DataFrame
    pairs: pd.DataFrame
    notes: list[str]


class Comparison(NamedTuple):
    page: Path
    finding: str
    differences: pd.DataFrame
    sections: list[Section]


def write(
    workdirs: Sequence[str | os.PathLike], out: str | os.PathLike, implied: Mapping
) -> Comparison:
    """Writes `report.html`, `results.csv`, `figures/` and `tables/` to `out`, and nowhere else."""
    require(len(workdirs) > 1, "A comparison needs two folders or more. One needs no --out.")
    studies, out = read_all(workdirs, implied), local_path(out)
    _check_apart(out, studies)
    groups = pooling.groups(studies)
    require(groups, "These folders hold no scores yet. Run their `measure` stage first.")
    # The finding is of the first group that has a trained setting and several folders.
    groups.sort(key=lambda group: not _can_lead(group))
    warnings = list(dict.fromkeys(pooling.refusals(groups)))
    warnings += [f"{study.name} has no scores yet." for study in studies if study.scores.empty]
    warnings += [f"{s.name}: {line}" for s in studies for line in results.failures(s.folder)]
    sections: list[Section] = []
    for group in groups:
        sections.append(_section(group, {section.name for section in sections}))
    colours = drawing.colours(entry for group in groups for entry in group.scores.entry)
    colours |= {
        e: colours[s]
        for g in groups
        for e, s in g.scores[["entry", "setting"]].to_numpy()
        if s in lead.REFERENCES
    }
    finding, differences = _finding(groups[0]), pooling.differences(studies)
    report = drawing.render(
        "compare/page.html",
        (_plot(group, section, colours) for group, section in zip(groups, sections, strict=True)),
        finding=finding,
        warnings=warnings,
        differences=differences,
        sections=sections,
        studies=studies,
    )
    rows = pd.concat(
        group.scores.assign(group=section.name)[["group", "folder", "label", *COLUMNS]]
        for group, section in zip(groups, sections, strict=True)
    )
    files = {"report.html": report.page, "results.csv": results.as_csv(rows)}
    write_own(
        out, {k: x.encode() for k, x in files.items()} | report.files(), "Choose another --out."
    )
    warn(*warnings)
    return Comparison(out / "report.html", finding, differences, sections)


def _check_apart(out: Path, studies: Sequence[Study]) -> None:
    for study, place in itertools.product(studies, (out, out / "figures", out / "tables")):
        require(
            not place.resolve().is_relative_to(study.folder.path.resolve()),
            f"{place} lies in {study.folder.path}, which a comparison only reads. "
            "Choose another --out.",
        )
    require(not (out / "format.json").exists(), f"{out} is a study's folder. Choose another --out.")


def _subject(scores: pd.DataFrame) -> pd.DataFrame:
    """The rows that findings and tests are about: every factor, but one score of other kinds."""
    other = scores.metric.isin(("d", "bits")) & ~scores.target.isin(("z1", "held-out papers"))
    return scores[~other & (scores.probe != "movement")]


def _can_lead(group: Group) -> bool:
    return len(group.folders) > 1 and bool((_subject(group.scores)["copy"] != "none").any())


def _finding(group: Group) -> str:
    if not _can_lead(group):
        return (
            "No trained setting can be compared between these folders: none was measured on the "
            "same data and in the same way as a setting of another folder."
        )
    scores = _subject(group.scores)
    references = dict(scores[scores["copy"] == "none"][["label", "setting"]].to_numpy())
    trained = [label for label in dict.fromkeys(scores.label) if label not in references]
    pairs = [
        p for p in itertools.permutations(trained, 2) if group.homes[p[0]] != group.homes[p[1]]
    ]
    # Where the folders only add seeds to the same settings, the question is a single study's.
    roles = {
        k: {"objective": "untrained" if x == "untrained" else "raw"} for k, x in references.items()
    }
    configs = {label: roles.get(label, {}) | config for label, config in group.configs.items()}
    return lead.contrast(scores, pairs or lead.against_untrained(configs), _reader(group))


def _reader(group: Group) -> str:
    name = (
        group.probe
        if " " in group.probe or group.probe == "movement"
        else f"the {group.probe} probe"
    )
    return name + f" at {group.spots:,} spots" * bool(group.spots)


def _by_target(scores: pd.DataFrame) -> dict[str, pd.DataFrame]:
    groups = sorted(scores.groupby(["target", "metric"]), key=lambda x: (x[0][0] == "energy", x[0]))
    return {lead.measure(metric, target): rows for (target, metric), rows in groups}


def _labels(scores: pd.DataFrame) -> list[str]:
    """Trained settings, and then the references."""
    return [
        label for _, label in sorted(set(zip(scores["copy"] == "none", scores.label, strict=True)))
    ]


def _section(group: Group, taken: set[str]) -> Section:
    stem = "_".join(
        ["scores", *re.findall(r"\w+", group.probe), *[str(group.spots)] * bool(group.spots)]
    )
    names = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
    targets, lines = _by_target(group.scores), []
    for label in _labels(group.scores):
        own = group.scores[group.scores.label == label]
        line = {"setting": label, "folders": listed(group.homes[label]), "step": own.step.max()}
        line |= {"seeds": tables.seed_count(own)}
        cells = {
            name: tables.over_seeds(rows[rows.label == label]) for name, rows in targets.items()
        }
        if len(cells) <= _MOST_COLUMNS:
            lines.append(line | cells)
        else:
            lines += [line | {"measure": name, "score": cell} for name, cell in cells.items()]
    pairs, healthy = [], _subject(group.scores[~group.scores.collapsed].dropna(subset="score"))
    for name, rows in _by_target(healthy).items():
        seeds = {label: x.to_numpy() for label, x in rows.groupby("label").score if len(x) > 1}
        for a, b in itertools.combinations(sorted(seeds, key=lambda s: -np.median(seeds[s])), 2):
            pairs.append({"measure": name, "A": a, "B": b} | tables.compare(seeds[a], seeds[b]))
    title = f"By {_reader(group)}, in {listed(group.folders)}"
    name = next(name for name in names if name not in taken)
    return Section(name, title, pd.DataFrame(lines), pd.DataFrame(pairs), group.notes)


def _plot(group: Group, section: Section, colours: Mapping) -> drawing.Plot:
    labels, targets = _labels(group.scores), _by_target(group.scores)
    count = min(len(targets), _MOST_PANELS)
    columns = 2 if count == 4 else min(count, 3)
    size = (10.8 / columns if count > 1 else 7, 0.9 + 0.36 * len(labels))
    bits = set(group.scores.metric) == {"bits"}
    figure, axes = drawing.panels(count, columns, size, sharex=bits, sharey=True)
    for ax, (name, rows) in zip(axes, targets.items(), strict=False):
        strip(ax, rows.assign(setting=rows.entry), labels, colours)
        ax.set_xlabel(name)
    caption = _MARKS + f" These are the first {count} factors." * (count < len(targets))
    return drawing.Plot(section.name, section.title, caption, figure)
