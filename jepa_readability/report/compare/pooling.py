"""Which scores of several studies may stand together, and where the studies' configs differ."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from jepa_readability.report.compare.studies import Study
from jepa_readability.report.factors.lead import probe_order

_MEASUREMENT = ["label", "seed", "step", "target", "metric"]
_LAST_DIGIT = 5e-4  # Of a score in a table.


class Group(NamedTuple):
    """Scores that are comparable: those of one probe, with one config, on the same data."""

    probe: str
    spots: int
    basis: dict  # The keys of the data and of the probe.
    folders: list[str]
    scores: pd.DataFrame  # A row per label, target and distinct seed, at the label's last step.
    homes: dict[str, list[str]]  # The folders that hold each label.
    configs: dict[str, dict]  # By label.
    notes: list[str]


def _key(value: object) -> str:
    """Equal for equal values, such as 1 and 1.0."""
    return json.dumps(
        json.loads(json.dumps(value), parse_int=_number, parse_float=_number), sort_keys=True
    )


def _number(text: str) -> float | int:
    value = json.loads(text)
    return int(value) if float(value).is_integer() else value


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
        for (setting, probe, spots), rows in study.scores.groupby(
            ["setting", "probe", "probe_spots"]
        ):
            config, versions = study.configs[setting], first[setting]
            entry = setting + f" [{versions[_key(config)]}]" * (len(versions) > 1)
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
            notes.append(
                f"{label} was measured in {listed(absent)} too, but only at earlier steps."
            )
        twice = own[own.duplicated(_MEASUREMENT, keep=False)]
        if not twice.empty:
            repeats = twice.groupby(_MEASUREMENT).score
            gap = (repeats.max() - repeats.min()).max()
            notes.append(
                f"{label} has seed {listed(sorted(twice.seed))} in several folders, counted once."
                + f" The copies differ by up to {gap:.2g}, and the first folder's is used."
                * bool(gap >= _LAST_DIGIT)
            )
    return Group(
        probe,
        spots,
        json.loads(basis),
        list(dict.fromkeys(rows.folder)),
        last.drop_duplicates(_MEASUREMENT),
        {str(label): list(dict.fromkeys(own)) for label, own in last.groupby("label").folder},
        {row.label: configs[row.entry] for row in last.itertuples()},
        notes,
    )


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
            places.append(folder + f": {listed(settings)}" * (len(settings) < len(own)))
    return "; ".join(places)
