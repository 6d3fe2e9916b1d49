"""Summaries over seeds, as text. Collapsed seeds are counted, and kept out of every figure."""

import itertools
import math

import numpy as np
import pandas as pd
from scipy import stats

from jepa_readability.data.showers import TARGETS
from jepa_readability.report.factors.results import READER, final, naming_copies, shape_scores

LEVEL = 0.05


def _spread(middle: float, low: float, high: float) -> str:
    if math.isnan(middle):
        return "-"
    return f"{middle:.3f} [{low:.3f}, {high:.3f}]" if low < high else f"{middle:.3f}"


def over_seeds(rows: pd.DataFrame) -> str:
    scores = rows.score[~rows.collapsed]
    if scores.empty and not rows.empty:
        return "collapsed"
    return _spread(scores.median(), scores.min(), scores.max())


def seed_count(rows: pd.DataFrame) -> str:
    collapsed = rows.seed[rows.collapsed].nunique()
    return f"{rows.seed.nunique() - collapsed}" + (f" + {collapsed} collapsed" if collapsed else "")


def _copy(rows: pd.DataFrame) -> str:
    return rows["copy"].iloc[0].replace("none", "-")


def summary(table: pd.DataFrame) -> pd.DataFrame:
    """Final noise-free scores from `per_seed` rows: the median over seeds, and their range."""
    scores = final(table[table.noise == 0])
    columns = {target: f"d({target})" for target in TARGETS} | {"movement": "movement"}
    columns = {target: name for target, name in columns.items() if target in set(scores.target)}
    return pd.DataFrame(
        {"setting": label, "copy": _copy(rows), "step": rows.step.max()}
        | {"probe": probe, "spots": spots, "seeds": seed_count(rows)}
        | {name: over_seeds(rows[rows.target == target]) for target, name in columns.items()}
        for (probe, spots, label), rows in scores.groupby([*READER, "label"])
    )


def variants(table: pd.DataFrame) -> pd.DataFrame:
    """Final d(z₁) with a column per probe, if there are several."""
    scores = final(shape_scores(table))
    probes = sorted(set(scores.probe))
    return pd.DataFrame(
        {"setting": label, "copy": _copy(rows), "spots": spots}
        | {p: over_seeds(rows[rows.probe == p]) for p in probes}
        for (spots, label), rows in scores.groupby(["probe_spots", "label"])
        if len(probes) > 1
    )


def beside_published(table: pd.DataFrame) -> pd.DataFrame:
    """Every measurement that Kakati made in the same way, at the same step."""
    groups = table.dropna(subset="published").groupby(["label", "step", *READER, "target"])
    return pd.DataFrame(
        dict(zip(("setting", "step", "probe", "spots", "target"), key, strict=True))
        | {"copy": _copy(rows), "seeds": seed_count(rows), "ours": over_seeds(rows)}
        | {"published": _spread(*rows[["published", "published_min", "published_max"]].iloc[0])}
        for key, rows in groups
    )


def collapses(table: pd.DataFrame) -> list[str]:
    """A sentence for each collapsed seed."""
    return [
        f"{label}, seed {seed}, has collapsed at step "
        f"{', '.join(map(str, sorted(set(rows.step))))}: "
        "its tokens are the same for every input, so its movement is undefined."
        for (label, seed), rows in naming_copies(table[table.collapsed]).groupby(["label", "seed"])
    ]


def compare(a: np.ndarray, b: np.ndarray) -> dict[str, str]:
    """Whether `a` is above `b`, by the exact Mann–Whitney test.

    It is two-sided, since the direction is chosen after seeing the scores.
    """
    p = stats.mannwhitneyu(a, b, method="exact").pvalue
    if 2 / math.comb(len(a) + len(b), len(a)) > LEVEL:
        answer = "too few seeds"
    else:
        answer = "yes" if p <= LEVEL and (a[:, None] > b).mean() > 0.5 else "not shown"
    count = f"{(a > b.max()).sum()} of {len(a)} above all {len(b)}"
    return {"seeds of A": count, "p": f"{p:.3g}", "A above B?": answer}


def comparisons(table: pd.DataFrame) -> pd.DataFrame:
    """Each pair of settings by final d(z₁), with the higher median as A."""
    scores = final(shape_scores(table))
    pairs = []
    for (probe, spots), rows in scores[~scores.collapsed].groupby(READER):
        seeds = {label: group.to_numpy() for label, group in rows.groupby("label").score}
        copies = {label: _copy(group) for label, group in rows.groupby("label")}
        for a, b in itertools.combinations(sorted(seeds, key=lambda s: -np.median(seeds[s])), 2):
            pair = {"probe": probe, "spots": spots, "A": a, "copy of A": copies[a]}
            pair |= {"B": b, "copy of B": copies[b]}
            pairs.append(pair | compare(seeds[a], seeds[b]))
    return pd.DataFrame(pairs)
