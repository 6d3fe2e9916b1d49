"""The table of scores, which every kind of study gives and every summary and figure reads."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from jepa_readability.runtime.errors import require
from jepa_readability.runtime.files import read_json, write_text
from jepa_readability.training import migrate
from jepa_readability.training.workdir import Workdir

REFERENCES = ("untrained", "raw", "constant", "ceiling")
METRICS = {"r2": "R²", "balanced_accuracy": "balanced accuracy", "auc": "AUC"}
FOR_UNEVEN = ("balanced_accuracy", "auc")  # These lead where classes are uneven.
_PROBES = ("attention", "linear", "ridge", "knn")  # By their claim to the lead.
# What identifies a measurement, and orders the table.
_KEYS = ["setting", "seed", "step", "copy", "probe", "probe_spots", "probe_seed", "noise", "target"]
_SCORES = ["score", "low", "high"]
_DETAILS = ["collapsed", "event_distance", "position_share", "best_step", "published_as"]
_NORMALISED = [f"normalised_{key}" for key in _SCORES]
CONSTANT = "constant"  # The reference that sees no image.
CEILING = "ceiling"  # A planted factor's top line.
_CONTEXT = ["pooling", "uneven", "missing", "audit", "outdated", "amplitude"]
LIMITS = ["bound", "rows_needed"]  # Of a planted target.
COLUMNS = (*_KEYS, *_SCORES, *_DETAILS, *_NORMALISED, "metric", "layer", *_CONTEXT, *LIMITS)
# What must agree for two scores to be of the same kind.
READER = ["probe", "probe_spots"]
_VALUES = [*_SCORES, *_NORMALISED, "position_share", *LIMITS]
_REQUIRED = {*_KEYS, "score", "collapsed"} - {"setting", "seed"}


def read_results(folder: Workdir) -> pd.DataFrame:
    """One row per measurement, and a column for each config key that varies between settings."""
    configs = folder.configs()
    varying = _varying_keys(configs)
    rows = []
    for name, seed, run in folder.all_runs():
        about = {"setting": name, "seed": seed, "layer": _layer(configs[name])}
        about["amplitude"] = configs[name].get("plant.amplitude")
        about |= {key: _cell(configs[name].get(key)) for key in varying}
        audits = {x["step"]: x["verdict"] for x in run.metrics() if x["step"] and "verdict" in x}
        for row in (row for path in run.measurements() for row in _read_rows(path)):
            latest = max((step for step in audits if step <= row["step"]), default=None)
            rows.append(about | row | {"audit": audits.get(latest)})
    table = pd.DataFrame(rows, columns=[*COLUMNS, *varying]).astype(dict.fromkeys(_VALUES, float))
    return table.astype({"layer": "Int64"}).sort_values([*_KEYS, "metric"], ignore_index=True)


def _layer(config: dict) -> int | None:
    """The last block of the built-in encoder, whose output a study probes; 0 for the pixels."""
    if config.get("objective") == "raw":
        return 0
    other = config.get("objective") in ("constant", "ceiling") or "encoder.module" in config
    return None if other else config.get("encoder.depth")


def _read_rows(path: Path) -> list[dict]:
    remedy = "Restore it, or delete it and `run` measures it again."
    rows = read_json(path, remedy, list)
    whole = rows and all(isinstance(row, dict) and row.keys() >= _REQUIRED for row in rows)
    require(whole, f"{path} is damaged (it lacks rows or columns). {remedy}")
    return list(map(migrate.measurement, rows))


def _varying_keys(configs: dict[str, dict]) -> list[str]:
    values: dict[str, set[str]] = {}
    for config in configs.values():
        for key, value in config.items():
            values.setdefault(key, set()).add(json.dumps(value))
    return sorted(key for key, seen in values.items() if len(seen) > 1)


def _cell(value: object) -> object:
    return json.dumps(value) if isinstance(value, list) else value


def write_results(folder: Workdir) -> pd.DataFrame:
    """Writes `results.csv`, and returns the table."""
    table = read_results(folder)
    write_text(folder.path / "results.csv", as_csv(table))
    return table


def as_csv(table: pd.DataFrame) -> str:
    return table.map(escape_formula).to_csv(index=False)


def escape_formula(value: object) -> object:
    """Keeps a spreadsheet from reading text as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


def shown(rows: pd.DataFrame) -> pd.DataFrame:
    """Less balanced accuracy and AUC where classes are even, since accuracy then says as much."""
    uneven = rows.reindex(columns=["uneven"]).uneven.eq(True)
    return rows[uneven | ~rows.metric.isin(FOR_UNEVEN)].assign(uneven=uneven)


def metric_order(metric: str) -> int:
    return FOR_UNEVEN.index(metric) if metric in FOR_UNEVEN else len(FOR_UNEVEN)


def per_seed(results: pd.DataFrame) -> pd.DataFrame:
    """`results.csv` as a table of scores: the means over probe seeds, less pooled movement."""
    keys = ["setting", "seed", "step", "copy", *READER, "noise", "target", "metric", "published_as"]
    rows = shown(results[results.metric != "movement_pooled"])
    rows = rows.assign(
        published_as=rows.published_as.astype(object).fillna(""),
        probe_spots=rows.probe_spots.astype(float).fillna(0).astype(int),
    )
    means = (
        dict.fromkeys(_VALUES, "mean")
        | dict.fromkeys(("collapsed", "uneven"), "any")
        | {"audit": "first"}
    )
    return score_table(rows.groupby(keys).agg(means).reset_index().to_dict("records"))


def score_table(rows: Iterable[dict]) -> pd.DataFrame:
    """A row per seed and measurement, in the order of presentation, with three more columns.

    `label` names the encoder, `measure` names the score, and findings are about the `main` rows.
    Each row needs a `setting`, `seed`, `step`, `copy` (`none` for a reference), `probe`, `target`,
    `metric` and `score`.
    """
    usual: dict = dict.fromkeys(_VALUES, np.nan) | {"probe_spots": 0, "noise": 0.0}
    usual |= {"collapsed": False, "uneven": False, "audit": None}
    table: list[dict] = []
    for row in rows:
        setting, copy, metric, target = (row[k] for k in ("setting", "copy", "metric", "target"))
        label = f"{setting} ({copy})" if copy in ("ema", "online") else setting
        measure = metric if metric == target else f"{METRICS.get(metric, metric)} on {target}"
        table.append(
            usual | {"label": label, "measure": measure, "main": metric != "movement"} | row
        )
    table.sort(
        key=lambda r: (
            probe_order(r["probe"]),
            r["probe_spots"],
            label_order(r),
            r["target"],
            metric_order(r["metric"]),
        )
    )
    columns = dict.fromkeys([*_KEYS, *usual, "metric", "label", "measure", "main", "published_as"])
    frame = pd.DataFrame(table, columns=list(columns)).astype(dict.fromkeys(_VALUES, float))
    # Scores that differ by rounding alone must tie.
    return frame.astype(dict.fromkeys(("collapsed", "main", "uneven"), bool)).round(
        dict.fromkeys(_VALUES, 10)
    )


def probe_order(probe: str) -> tuple:
    return probe == "movement", _PROBES.index(probe) if probe in _PROBES else len(_PROBES), probe


def label_order(row: Mapping) -> tuple:
    """Trained encoders come first."""
    name = row["setting"].partition("+")[0]
    return row["copy"] == "none", REFERENCES.index(name) if name in REFERENCES else 0, row["label"]


def reader(probe: str, spots: int) -> str:
    """How scores were read, in a sentence."""
    name = probe if " " in probe or probe == "movement" else f"the {probe} probe"
    return f"{name} at {spots:,} spots" if spots else name


def file_name(stem: str, probe: str, spots: int) -> str:
    return "_".join([stem, *re.findall(r"\w+", probe), *([str(spots)] if spots else [])])


def noise_free(table: pd.DataFrame) -> pd.DataFrame:
    return table[table.noise == 0]


def final(table: pd.DataFrame) -> pd.DataFrame:
    """Each setting's rows at its last measured step, which labels give if the steps differ."""
    last = table[table.step == table.groupby(["setting", *READER]).step.transform("max")]
    if last.step[last.step > 0].nunique() < 2:
        return last
    with_step = last.label + " at " + last.step.astype(str)
    return last.assign(label=last.label.where(last.step == 0, with_step))
