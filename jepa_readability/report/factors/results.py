"""The results table of a study's folder."""

import json
from pathlib import Path

import pandas as pd

from jepa_readability.report.factors.published import with_published
from jepa_readability.runtime.errors import require
from jepa_readability.runtime.files import read_json, write_text
from jepa_readability.training.workdir import Workdir

# What identifies a measurement, and orders the table.
_KEYS = ["setting", "seed", "step", "copy", "probe", "probe_spots", "probe_seed", "noise", "target"]
_SCORES = ["score", "low", "high"]
_DETAILS = ["collapsed", "event_distance", "position_share", "best_step", "published_as"]
_NORMALISED = [f"normalised_{key}" for key in _SCORES]
COLUMNS = (*_KEYS, *_SCORES, *_DETAILS, *_NORMALISED, "metric", "layer")
# What must agree for two scores to be of the same kind.
READER = ["probe", "probe_spots"]
_VALUES = [*_SCORES, *_NORMALISED, "position_share"]
_REQUIRED = {*_KEYS, "score", "collapsed"} - {"setting", "seed"}


def read_results(folder: Workdir) -> pd.DataFrame:
    """One row per measurement, and a column for each config key that varies between settings."""
    configs = folder.configs()
    varying = _varying_keys(configs)
    rows = [
        {"setting": name, "seed": seed, "layer": _layer(config), **row}
        | {key: _cell(config.get(key)) for key in varying}
        for name, config in configs.items()
        for seed, run in folder.runs(name).items()
        for path in run.measurements()
        for row in _read_rows(path)
    ]
    table = pd.DataFrame(rows, columns=[*COLUMNS, *varying]).astype(dict.fromkeys(_VALUES, float))
    # Before there were other probes, a row named no metric.
    earlier = table.target.where(table.probe == "movement", "d")
    table = table.assign(
        metric=table.metric.where(table.metric.notna(), earlier), layer=table.layer.astype("Int64")
    )
    return table.sort_values([*_KEYS, "metric"], ignore_index=True)


def _layer(config: dict) -> int | None:
    """The last block of the built-in encoder, whose output a study probes; 0 for the pixels."""
    if config.get("objective") == "raw":
        return 0
    other = config.get("objective") == "constant" or "encoder.module" in config
    return None if other else config.get("encoder.depth")


def _read_rows(path: Path) -> list[dict]:
    remedy = "Restore it, or delete it and `run` measures it again."
    rows = read_json(path, remedy, list)
    whole = rows and all(isinstance(row, dict) and row.keys() >= _REQUIRED for row in rows)
    require(whole, f"{path} is damaged (it lacks rows or columns). {remedy}")
    # Release 0.1.0 has no such columns, but it did normalise the tokens that it added noise to.
    return [
        {f"normalised_{key}": row.get(key) for key in _SCORES if row["noise"]} | row for row in rows
    ]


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
    return table.map(_inert).to_csv(index=False)


def _inert(value: object) -> object:
    """Keeps a spreadsheet from reading text as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


def per_seed(results: pd.DataFrame) -> pd.DataFrame:
    """Means over probe seeds, with published values and a `label` for setting and copy."""
    keys = ["setting", "seed", "step", "copy", *READER, "noise", "target", "metric", "published_as"]
    groups = results.assign(
        published_as=results.published_as.astype(object).fillna(""),
        probe_spots=results.probe_spots.astype(float).fillna(0).astype(int),
    ).groupby(keys)
    table = groups.agg(dict.fromkeys(_VALUES, "mean") | {"collapsed": "any"}).reset_index()
    several = table.groupby("setting")["copy"].transform("nunique") > 1
    label = table.setting.where(~several, table.setting + " (" + table["copy"] + ")")
    return with_published(table.assign(label=label))


def split(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows about a shower's particles, and those about the factors of a whole image."""
    particles = (table.metric == "d") | ((table.probe == "movement") & (table.probe_spots > 0))
    return table[particles], table[~particles]


def naming_copies(table: pd.DataFrame) -> pd.DataFrame:
    """`per_seed` rows with the copy in each trained encoder's label, where no column gives it."""
    named = table.setting.astype(str) + " (" + table["copy"].astype(str) + ")"
    return table.assign(label=named.where(table["copy"] != "none", table.setting))


def final(table: pd.DataFrame) -> pd.DataFrame:
    """Each setting's rows at its last measured step, which labels give if the steps differ."""
    last = table[table.step == table.groupby(["setting", *READER]).step.transform("max")]
    if last.step[last.step > 0].nunique() < 2:
        return last
    return last.assign(
        label=last.label.where(last.step == 0, last.label + " at " + last.step.astype(str))
    )


def shape_scores(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of noise-free d(z₁), the study's subject."""
    return table[(table.noise == 0) & (table.target == "z1")]


def failures(folder: Workdir) -> list[str]:
    """A sentence for each run whose loss stopped being finite."""
    return [
        f"{name}, seed {seed}, failed: its loss was not finite at step {run.failed_at()}."
        for name, seed, run in folder.all_runs()
        if run.failed_at() is not None
    ]
