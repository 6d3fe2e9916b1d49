"""The sentence that a page begins with, from its final scores."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy import stats

from jepa_readability.report.factors.results import READER, final
from jepa_readability.report.factors.tables import LEVEL

REFERENCES = ("untrained", "raw", "constant")
METRICS = {"r2": "R²", "d": "d"}
_PROBES = ("attention", "linear", "ridge", "knn")  # By their claim to the lead.
Pair = tuple[str, str]


def probe_order(probe: str) -> tuple:
    return probe == "movement", _PROBES.index(probe) if probe in _PROBES else len(_PROBES), probe


def measure(metric: str, target: str) -> str:
    """A score's name in a sentence."""
    if metric == "d":
        return f"d({target.replace('z1', 'z₁').replace('z2', 'z₂')})"
    return metric if metric == target else f"{METRICS.get(metric, metric)} on {target}"


def _seeds(count: int) -> str:
    return f"{count} seed{'s' * (count != 1)}"


def support(a: np.ndarray, b: np.ndarray, tests: int) -> str:
    """What two sets of seeds show, if they were picked from `tests` comparisons (Bonferroni)."""
    counts = f"{_seeds(len(a))} against {len(b)}"
    if 2 / math.comb(len(a) + len(b), len(a)) > LEVEL:
        return f"That is {counts}: too few to show a difference."
    p = stats.mannwhitneyu(a, b, method="exact").pvalue
    test = f"{counts}, Mann–Whitney p = {p:.2g}"
    if p > LEVEL:
        return f"The seeds don't show a difference ({test})."
    if p * tests > LEVEL:
        return f"That is only suggestive ({test}), since it was picked from {tests} comparisons."
    picked = f", even as the pick of {tests} comparisons" * (tests > 1)
    return f"The seeds show this difference ({test}){picked}."


def contrast(scores: pd.DataFrame, pairs: Sequence[Pair], reader: str) -> str:
    """The best of `pairs` of labels, on the target where its gap is widest.

    `scores` has a row per label, target and seed, all from the one `reader`.
    """
    healthy = scores[~scores.collapsed].dropna(subset="score")
    if healthy.empty:
        cause = "Every seed has collapsed" if scores.collapsed.all() else "No score is defined"
        return f"{cause}, so there is nothing to compare."
    seeds = {key: x.to_numpy() for key, x in healthy.groupby(["target", "label"]).score}
    median = {key: np.median(x) for key, x in seeds.items()}
    names = {row.target: measure(row.metric, row.target) for row in healthy.itertuples()}
    steps = healthy.groupby("label").step.max()
    tests = {
        t: [((t, a), (t, b)) for a, b in pairs if {(t, a), (t, b)} <= seeds.keys()] for t in names
    }
    best = [max(own, key=lambda p: (median[p[0]], median[p[1]])) for own in tests.values() if own]

    def named(label: str) -> str:
        said = not steps[label] or label.endswith(f" at {steps[label]}")
        return label if said else f"{label} after {steps[label]:,} steps"

    if not best:
        target, label = key = max(median, key=lambda key: (steps[key[1]] > 0, median[key]))
        return (
            f"By {reader}, {named(label)} has a median {names[target]} of {median[key]:z.3f} over "
            f"{_seeds(len(seeds[key]))}, with no like setting to compare it to."
        )
    a, b = max(best, key=lambda pair: abs(median[pair[0]] - median[pair[1]]))
    count = len({frozenset(pair) for own in tests.values() for pair in own})
    among = ", the best of those trained," * bool(
        len({p[0] for p in tests[a[0]]}) > 1 and steps[a[1]] > 0
    )
    widest = f" Of {len(best)} factors, this has the widest gap." * (len(best) > 1)
    widest += " Collapsed seeds are left out." * bool(scores.collapsed.any())
    return (
        f"By {reader}, {named(a[1])}{among} has a median {names[a[0]]} of {median[a]:z.3f}, "
        f"against {median[b]:z.3f} for {named(b[1])}.{widest} {support(seeds[a], seeds[b], count)}"
    )


def against_untrained(configs: Mapping[str, dict]) -> list[Pair]:
    """Each trained label with the same encoder untrained, or else with the other trained ones."""
    trained = [name for name in configs if configs[name].get("objective") not in REFERENCES]
    pairs = [
        (name, other)
        for name in trained
        for other, config in configs.items()
        if config.get("objective") == "untrained"
        and all(configs[name].get(key) == config[key] for key in config if _fixes_encoder(key))
    ]
    return pairs or list(itertools.permutations(trained, 2))


def _fixes_encoder(key: str) -> bool:
    return key.startswith(("encoder", "world.")) or key in ("data.digest", "data_source")


def lead(table: pd.DataFrame, configs: Mapping[str, dict]) -> tuple[str, list[str]]:
    """A study's finding from `per_seed` rows, and the names that its figure may have."""
    rows = table[(table.noise == 0) & (table.probe != "movement")]
    rows = final(rows[(rows.metric != "d") | (rows.target == "z1")])
    if rows.empty:
        return "", []
    readers = set(rows[READER].itertuples(index=False, name=None))
    probe, spots = min(readers, key=lambda r: (probe_order(r[0]), abs(r[1] - 1000)))
    rows = rows[(rows.probe == probe) & (rows.probe_spots == spots)]
    pairs = against_untrained({row.label: configs[row.setting] for row in rows.itertuples()})
    reader = f"the {probe} probe" + f" at {spots:,} spots" * (len({r[1] for r in readers}) > 1)
    figures = [f"scores_{probe}_{spots}", f"factors_{probe}", f"factors_{probe}_{spots}_spots"]
    return contrast(rows, pairs, reader), figures
