"""Several studies on one page: which scores may stand together, and where the configs differ."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from jepa_readability.report import drawing
from jepa_readability.report.files import write_own
from jepa_readability.report.page import Report
from jepa_readability.report.plots import strips
from jepa_readability.report.scores import (
    READER,
    REFERENCES,
    as_csv,
    file_name,
    label_order,
    noise_free,
    probe_order,
    reader,
)
from jepa_readability.report.summary import against_references, comparisons, contrast, summary
from jepa_readability.runtime.config import Keys
from jepa_readability.runtime.errors import require, warn
from jepa_readability.runtime.options import option
from jepa_readability.training import migrate
from jepa_readability.training.workdir import Workdir

_COLUMNS = ["group", "folder", "label", "setting", "seed", "step", "copy", *READER, "target"]
_COLUMNS += ["metric", "score", "low", "high", "collapsed"]
_MOST_COLUMNS = 4
# The config keys that say what is probed. The others say how an encoder was made.
_DATA = (
    *("world.", "corpus.", "graphs", "data_source", "data.digest", "data.shape"),
    *("data.simulator", "data.factors", "data.classes", "data.numbers"),
)
_MEASUREMENT = ["label", "seed", "step", "target", "metric"]
_LAST_DIGIT = 5e-4  # Of a score in a table.


class Study(NamedTuple):
    name: str
    folder: Workdir
    scores: pd.DataFrame
    configs: dict[str, dict]  # By setting.
    probes: dict[tuple[str, str], dict]  # By setting and probe.

    def data(self, setting: str) -> dict:
        return {key: x for key, x in self.configs[setting].items() if key.startswith(_DATA)}


class Group(NamedTuple):
    """Scores that are comparable: those of one probe, with one config, on the same data."""

    probe: str
    spots: int
    basis: dict  # The keys of the data and of the probe.
    folders: list[str]
    scores: pd.DataFrame  # A row per label, target and distinct seed, at the label's last step.
    configs: dict[str, dict]  # By label.
    notes: list[str]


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


def write(reports: Sequence[Report], out: Path, implied: Keys) -> Comparison:
    """Writes the page and its files to `out` alone. `implied` fills in keys newer than a folder."""
    studies = _read(reports, json.loads(json.dumps(implied)))
    _check_outside(out, studies)
    found = groups(studies)
    require(found, "These folders hold no scores yet. Run their `measure` stage first.")
    # The finding is of the first group that has a trained setting and several folders.
    found.sort(key=lambda group: not _can_lead(group))
    warnings = list(dict.fromkeys(refusals(found)))
    warnings += [f"{study.name} has no scores yet." for study in studies if study.scores.empty]
    warnings += [f"{study.name}: {line}" for study in studies for line in study.folder.failures()]
    colours = drawing.colours(entry for group in found for entry in group.scores.entry)
    sections, figures, rows = list[Section](), [], []
    for group in found:
        scores = group.scores.drop(columns="published", errors="ignore")
        sections.append(own := _section(group, {section.name for section in sections}))
        colours |= {
            x.entry: colours[x.setting] for x in scores.itertuples() if x.setting in REFERENCES
        }
        figures.append(strips(scores.assign(setting=scores.entry), colours, own.name, own.title))
        rows.append(scores.assign(group=own.name)[_COLUMNS])
    comparison = Comparison(out / "report.html", _finding(found[0]), differences(studies), sections)
    values = comparison._asdict() | {"warnings": warnings, "studies": studies}
    page = drawing.render("report/compare.html", figures, **values)
    files = {"report.html": page.page.encode(), "results.csv": as_csv(pd.concat(rows)).encode()}
    write_own(out, files | page.files(), f"Choose another {option('out')}.")
    warn(*warnings)
    return comparison


def _read(reports: Sequence[Report], implied: Keys) -> list[Study]:
    paths = [report.folder.path.resolve() for report in reports]
    for i, path in enumerate(paths):
        require(paths.index(path) == i, f"{path} is named twice. Name each folder once.")
    # As few last parts of the paths as tell them all apart.
    parts = next(n for n in itertools.count(1) if len({x.parts[-n:] for x in paths}) == len(paths))
    studies = []
    for path, report in zip(paths, reports, strict=True):
        scores = noise_free(report.scores())
        measured = set(zip(scores.setting, scores.probe, strict=True))
        probes = {key: report.probe_config(*key) for key in measured}
        name = str(Path(*path.parts[-parts:]))
        studies.append(Study(name, report.folder, scores, report.configs(), probes))
    # Keys that only newer folders store are spelt out, so that age alone is no difference.
    records = [("", config) for study in studies for config in study.configs.values()]
    records += [(probe, keys) for study in studies for (_, probe), keys in study.probes.items()]
    for probe, record in records:
        stored = {key for other, keys in records if other == probe for key in keys}
        record |= migrate.completed(record, {key: implied[key] for key in implied.keys() & stored})
    return studies


def _check_outside(out: Path, studies: Sequence[Study]) -> None:
    for study, place in itertools.product(studies, (out, out / "figures", out / "tables")):
        require(
            not place.resolve().is_relative_to(study.folder.path.resolve()),
            f"{place} lies in {study.folder.path}, which a comparison only reads. "
            f"Choose another {option('out')}.",
        )
    require(
        not (out / "format.json").exists(),
        f"{out} is a study's folder. Choose another {option('out')}.",
    )


def _can_lead(group: Group) -> bool:
    return len(group.folders) > 1 and bool(
        (group.scores.main & (group.scores["copy"] != "none")).any()
    )


def _finding(group: Group) -> str:
    if not _can_lead(group):
        return (
            "No trained setting can be compared between these folders: none was measured on the "
            "same data and in the same way as a setting of another folder."
        )
    scores = group.scores[group.scores.main]
    homes = dict(zip(scores.label, scores.folders, strict=True))
    references = dict(scores[scores["copy"] == "none"][["label", "setting"]].to_numpy())
    trained = [label for label in dict.fromkeys(scores.label) if label not in references]
    pairs = [(a, b) for a, b in itertools.permutations(trained, 2) if homes[a] != homes[b]]
    # Where the folders only add seeds to the same settings, the question is a single study's.
    roles = {k: {"objective": x if x == "untrained" else "raw"} for k, x in references.items()}
    configs = {label: roles.get(label, {}) | config for label, config in group.configs.items()}
    return contrast(scores, pairs or against_references(configs))


def _section(group: Group, taken: set[str]) -> Section:
    scores, stem = group.scores, file_name("scores", group.probe, group.spots)
    names = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
    wide = scores.measure.nunique() <= _MOST_COLUMNS
    table = summary(scores, [], "measure") if wide else summary(scores, ["measure"], None)
    table.insert(1, "folders", table.setting.map(scores.groupby("label").folders.first()))
    title = f"By {reader(group.probe, group.spots)}, in {listed(group.folders)}"
    name = next(name for name in names if name not in taken)
    return Section(name, title, table, comparisons(scores), group.notes)


def _key(value: object) -> str:
    """Equal for equal values, such as 1 and 1.0."""
    return json.dumps(json.loads(json.dumps(value), parse_float=_number), sort_keys=True)


def _number(text: str) -> float | int:
    return int(value) if (value := float(text)).is_integer() else value


def listed(names: Iterable[object]) -> str:
    return ", ".join(map(str, dict.fromkeys(names)))


def groups(studies: Sequence[Study]) -> list[Group]:
    """Every score, in the one group whose other scores it can be compared with."""
    first: dict[str, dict[str, str]] = {}  # By setting and config, the first folder to hold it.
    for study in studies:
        for setting, config in study.configs.items():
            first.setdefault(setting, {}).setdefault(_key(config), study.name)
    parts: dict[tuple, list[pd.DataFrame]] = {}
    configs = {}
    for study in studies:
        for (setting, probe, spots), rows in study.scores.groupby(["setting", *READER], sort=False):
            config, versions = study.configs[setting], first[setting]
            entry = f"{setting} [{versions[_key(config)]}]" if len(versions) > 1 else setting
            basis = _key(study.data(setting) | study.probes.get((setting, probe), {}))
            rows = rows.assign(folder=study.name, entry=entry)
            parts.setdefault((probe, spots, basis), []).append(rows)
            configs[entry] = config
    order = sorted(parts, key=lambda key: (probe_order(key[0]), key[1]))
    return [_pool(key, pd.concat(parts[key], ignore_index=True), configs) for key in order]


def _pool(key: tuple, rows: pd.DataFrame, configs: Mapping) -> Group:
    probe, spots, basis = key
    named = rows["copy"].isin(("ema", "online"))
    rows = rows.assign(label=rows.entry.where(~named, rows.entry + " (" + rows["copy"] + ")"))
    last, notes = rows[rows.step == rows.groupby("label").step.transform("max")], []
    for label, own in last.groupby("label"):
        if behind := sorted(set(rows.seed[rows.label == label]) - set(own.seed)):
            notes.append(
                f"{label} is shown at step {own.step.max():,}, which leaves out seed "
                f"{listed(behind)}, measured only earlier."
            )
        elif absent := sorted(set(rows.folder[rows.label == label]) - set(own.folder)):
            notes.append(f"{label} was measured in {listed(absent)} too, but only earlier.")
        twice = own[own.duplicated(_MEASUREMENT, keep=False)]
        if not twice.empty:
            repeats = twice.groupby(_MEASUREMENT).score
            gap = (repeats.max() - repeats.min()).max()
            note = (
                f"{label} has seed {listed(sorted(twice.seed))} in several folders, counted once."
            )
            if gap >= _LAST_DIGIT:
                note += f" The copies differ by up to {gap:.2g}, and the first folder's is used."
            notes.append(note)
    last = last.assign(folders=last.groupby("label").folder.transform(listed))
    last = last.drop_duplicates(_MEASUREMENT)
    last = last.loc[sorted(last.index, key=lambda row: label_order(last.loc[row]))]
    by_label = {row.label: configs[row.entry] for row in last.itertuples()}
    return Group(probe, spots, json.loads(basis), list(rows.folder.unique()), last, by_label, notes)


def refusals(found: Sequence[Group]) -> Iterator[str]:
    """A sentence for each probe whose scores fall into several groups."""
    for probe, spots in dict.fromkeys((group.probe, group.spots) for group in found):
        own = [group for group in found if (group.probe, group.spots) == (probe, spots)]
        if len(own) > 1:
            keys = sorted({key for group in own for key in group.basis})
            keys = [key for key in keys if len({_key(group.basis.get(key)) for group in own}) > 1]
            yield (
                f"The {probe} scores are not comparable, since they differ in {listed(keys)}. "
                "They are shown apart, and neither pooled nor tested against each other."
            )


def differences(studies: Sequence[Study]) -> pd.DataFrame:
    """Each key that differs between folders, with a row for each of its values."""
    held: dict[str, dict[str, dict[str, str]]] = {}  # By key, folder and setting.
    for study in studies:
        probes = [
            (setting, {f"{key} ({probe})": x for key, x in keys.items()})
            for (setting, probe), keys in sorted(study.probes.items())
        ]
        for setting, keys in (*study.configs.items(), *probes):
            for key, value in keys.items():
                held.setdefault(key, {}).setdefault(study.name, {})[setting] = _key(value)
    rows = []
    for key, folders in sorted(held.items()):
        # A setting may lack a key that its namesake has, as a built-in encoder lacks `module`.
        settings = {setting for own in folders.values() for setting in own}
        for study in studies if not key.endswith(")") else ():
            for setting in sorted(settings & study.configs.keys()):
                folders.setdefault(study.name, {}).setdefault(setting, "not set")
        namesakes = any(len({own[s] for own in folders.values() if s in own}) > 1 for s in settings)
        if namesakes or len({frozenset(own.values()) for own in folders.values()}) > 1:
            values = dict.fromkeys(value for own in folders.values() for value in own.values())
            rows += [(key, _shown(value), _where(folders, value)) for value in values]
    return pd.DataFrame(rows, columns=["key", "value", "where"])


def _shown(value: str) -> str:
    return json.loads(value) or value if value.startswith('"') else value


def _where(folders: Mapping[str, Mapping[str, str]], value: str) -> str:
    """The folders with this value, and which of their settings if not all that have the key."""
    places = []
    for folder, own in folders.items():
        if settings := [setting for setting in own if own[setting] == value]:
            places.append(f"{folder}: {listed(settings)}" if len(settings) < len(own) else folder)
    return "; ".join(places)
