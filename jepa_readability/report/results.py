"""The results table of a study's folder, and its summary over seeds."""

import json

import pandas as pd

from jepa_readability.files import read_json, write_text
from jepa_readability.probes.events import TARGETS
from jepa_readability.training.workdir import Workdir

COLUMNS = (
    "setting",
    "seed",
    "step",
    "copy",
    "probe",
    "probe_spots",
    "probe_seed",
    "noise",
    "target",
    "score",
    "low",
    "high",
)
# What must agree for two scores to be of the same kind.
READER = ["probe", "probe_spots"]


def read_results(folder: Workdir) -> pd.DataFrame:
    """One row per measurement, and a column for each config key that varies between settings."""
    configs = folder.configs()
    varying = _varying_keys(configs)
    rows = [
        {"setting": name, "seed": seed, **row} | {key: _cell(config.get(key)) for key in varying}
        for name, config in configs.items()
        for seed, run in folder.runs(name).items()
        for path in run.path.glob("measurements/*.json")
        for row in read_json(path)
    ]
    if not rows:
        return pd.DataFrame(columns=COLUMNS)
    table = pd.DataFrame(rows)
    extra = [column for column in table if column not in COLUMNS and column not in varying]
    return table[[*COLUMNS, *sorted(extra), *varying]].sort_values(
        list(COLUMNS[:9]), ignore_index=True
    )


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
    write_text(folder.path / "results.csv", table.map(_inert).to_csv(index=False))
    return table


def _inert(value: object) -> object:
    """Keeps a spreadsheet from reading text as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


def per_seed(results: pd.DataFrame) -> pd.DataFrame:
    """The probes' scores, averaged over probe seeds, with a `label` for setting and copy."""
    scores = results[results.target.isin(TARGETS)]
    keys = ["setting", "seed", "step", "copy", *READER, "noise", "target"]
    values = [c for c in ("score", "low", "high", "position_share") if c in scores]
    table = scores.groupby(keys, as_index=False)[values].mean()
    several = table.groupby("setting")["copy"].transform("nunique") > 1
    return table.assign(
        label=table.setting.where(~several, table.setting + " (" + table["copy"] + ")")
    )


def final(table: pd.DataFrame) -> pd.DataFrame:
    """Each setting's rows at the last step that each probe has measured."""
    return table[table.step == table.groupby(["setting", *READER]).step.transform("max")]


def summary(results: pd.DataFrame) -> pd.DataFrame:
    """Final noise-free scores as text: the median over seeds, and their range."""
    if results.empty:
        return pd.DataFrame()
    scores = final(per_seed(results))
    rows = []
    for (probe, spots, label), group in scores[scores.noise == 0].groupby([*READER, "label"]):
        row = {"setting": label, "step": group.step.max(), "probe": probe, "spots": spots}
        cells = {f"d({t})": spread(group.score[group.target == t]) for t in TARGETS}
        rows.append(row | {"seeds": group.seed.nunique()} | cells)
    return pd.DataFrame(rows)


def spread(values: pd.Series) -> str:
    if len(values) < 2:
        return "".join(f"{value:.3f}" for value in values)
    return f"{values.median():.3f} [{values.min():.3f}, {values.max():.3f}]"


def failures(folder: Workdir) -> list[str]:
    """A sentence for each run whose loss stopped being finite."""
    return [
        f"{name}, seed {seed}, failed: its loss was not finite at step {run.failed_at()}."
        for name in folder.configs()
        for seed, run in folder.runs(name).items()
        if run.failed_at() is not None
    ]
