"""Reads any kind of study, without writing to it, as scores and what they depend on."""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from jepa_readability.report.factors import results
from jepa_readability.report.graph.page import read as read_graph
from jepa_readability.report.graph.tables import SPLIT_NAMES, bits_of
from jepa_readability.report.patches.page import read as read_patches
from jepa_readability.report.patches.results import STAGES
from jepa_readability.runtime.errors import require
from jepa_readability.runtime.files import local_path, read_json
from jepa_readability.training.workdir import KINDS, Workdir

COLUMNS = ["setting", "seed", "step", "copy", "probe", "probe_spots", "target", "metric"]
COLUMNS += ["score", "low", "high", "collapsed"]
# The config keys that say what is probed. The others say how an encoder was made.
_DATA = (
    *("world.", "corpus.", "graphs", "data_source", "data.digest", "data.shape"),
    *("data.simulator", "data.factors", "data.classes", "data.numbers"),
)
_RESTORE = "Restore it, since nothing else says whether its scores are comparable."


@dataclasses.dataclass
class Study:
    name: str
    folder: Workdir
    scores: pd.DataFrame  # A row per seed and measurement. A reference's copy is "none".
    configs: dict[str, dict]  # By setting.
    probes: dict[tuple[str, str], dict] = dataclasses.field(default_factory=dict)

    def data(self, setting: str) -> dict:
        return {key: x for key, x in self.configs[setting].items() if key.startswith(_DATA)}


def read_all(workdirs: Sequence[str | os.PathLike], implied: Mapping) -> list[Study]:
    """Studies of one kind. `implied` gives, by kind, the value of keys newer than a folder."""
    folders = [Workdir.open(local_path(workdir)) for workdir in workdirs]
    paths, kinds = [f.path.resolve() for f in folders], [f.kind() for f in folders]
    for i, (folder, kind) in enumerate(zip(folders, kinds, strict=True)):
        require(paths.index(paths[i]) == i, f"{folder.path} is named twice. Name each folder once.")
        require(kind, f"{folder.path} holds no study yet. Run it, or leave it out.")
        require(
            kind == kinds[0],
            f"{folders[0].path} holds {KINDS[str(kinds[0])]} and {folder.path} {KINDS[str(kind)]}, "
            "whose scores aren't comparable. Compare folders of one kind.",
        )
    read = {"graph": _graph, "patches": _patches}.get(str(kinds[0]), _factors)
    studies = [read(name, folder) for name, folder in zip(_names(paths), folders, strict=True)]
    _complete(studies, json.loads(json.dumps(implied.get(kinds[0], {}))))
    return studies


def _names(paths: Sequence[Path]) -> list[str]:
    """As few last parts of the paths as tell them all apart."""
    parts = 1
    while len({path.parts[-parts:] for path in paths}) < len(paths):
        parts += 1
    return [str(Path(*path.parts[-parts:])) for path in paths]


def _complete(studies: Sequence[Study], implied: Mapping) -> None:
    """Spells out the keys that only newer folders store, so that age alone is no difference."""
    configs = [config for study in studies for config in study.configs.values()]
    stored = {key for config in configs for key in config}
    for config in configs:
        sections = {key.partition(".")[0] for key in config}
        gained = (key for key in implied if key in stored and key.partition(".")[0] in sections)
        config |= {key: implied[key] for key in gained if key not in config}
    probes = [(probe, keys) for study in studies for (_, probe), keys in study.probes.items()]
    for name in {probe for probe, _ in probes}:
        own = [keys for probe, keys in probes if probe == name]
        for key in implied.keys() & set().union(*own):
            for keys in own:
                keys.setdefault(key, implied[key])


def _factors(name: str, folder: Workdir) -> Study:
    table = results.per_seed(results.read_results(folder))
    table = table[(table.noise == 0) & (table.metric != "movement_pooled")]
    study = Study(name, folder, table[COLUMNS], folder.configs())
    for setting, probe in set(zip(table.setting, table.probe, strict=True)):
        path = folder.setting(setting) / f"{probe}.json"
        require(path.is_file(), f"{path} is missing. {_RESTORE}")
        study.probes[setting, probe] = read_json(path, _RESTORE, dict)
    return study


def _table(rows: Iterator[dict], **same: object) -> pd.DataFrame:
    fixed = {"probe_spots": 0, "low": np.nan, "high": np.nan, "collapsed": False} | same
    return pd.DataFrame([fixed | row for row in rows], columns=COLUMNS)


def _graph(name: str, folder: Workdir) -> Study:
    found, path = read_graph(folder.path), folder.path / "corpus.json"
    require(path.is_file(), f"{path} is missing. {_RESTORE}")
    corpus = {f"corpus.{key}": x for key, x in read_json(path, _RESTORE, dict).items()}

    def rows() -> Iterator[dict]:
        for split in ("held_out", "train"):
            target = f"{SPLIT_NAMES[split]} papers"
            for setting, system in found["systems"].items():
                # Bits with a leak and bits without one are different measures.
                row = {"setting": setting, "probe": f"retrieval ({system['protocol']})"}
                row |= {"copy": "none" if setting == "positive_control" else "trained"}
                row |= {"step": system["config"]["train.steps"]}
                for seed, before, after in zip(
                    system["runs"], *bits_of(system, split), strict=True
                ):
                    yield row | {"seed": int(seed), "target": target, "score": after}
                    yield row | {"seed": int(seed), "target": f"{target}, step 0", "score": before}
            for setting, scores in found["controls"].items():
                row = {"setting": setting, "probe": "retrieval (training-free)", "copy": "none"}
                yield row | {"step": 0, "seed": 0, "target": target, "score": scores[split]["bits"]}

    configs = {setting: system["config"] | corpus for setting, system in found["systems"].items()}
    configs |= {setting: dict(corpus) for setting in found["controls"]}
    return Study(name, folder, _table(rows(), metric="bits"), configs)


def _patches(name: str, folder: Workdir) -> Study:
    found = read_patches(folder)
    config = found["config"]
    rows = (
        {"setting": system, "seed": seed, "score": float(np.mean(folds))}
        | {"step": config["train.steps"] * (system == "trained")}
        | {"copy": "trained" if system == "trained" else "none"}
        for system, seeds in found["folds"].items()
        for seed, folds in zip(found["seeds"] if system in STAGES else [0], seeds, strict=True)
    )
    table = _table(rows, probe="logistic regression", target="accuracy", metric="accuracy")
    configs = {
        s: dict(config) if s in STAGES else {"graphs": config["graphs"]} for s in found["folds"]
    }
    return Study(name, folder, table, configs)
