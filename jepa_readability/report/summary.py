"""Scores over seeds, as tables and as a finding. Collapsed seeds are counted, and left out."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd

from jepa_readability.report.scores import READER, REFERENCES, probe_order, reader

LEVEL = 0.05
_HEADINGS = {"label": "setting", "probe_spots": "spots"}
Pair = tuple[str, str]


def with_range(middle: float, low: float, high: float, form: str = ".3f") -> str:
    if math.isnan(middle):
        return "-"
    return f"{middle:{form}} [{low:{form}}, {high:{form}}]" if low < high else f"{middle:{form}}"


def over_seeds(rows: pd.DataFrame) -> str:
    scores = rows.score[~rows.collapsed]
    if scores.empty and not rows.empty:
        return "collapsed"
    return with_range(
        scores.median(), scores.min(), scores.max(), ".3f" if rows.main.any() else ".3g"
    )


def seed_count(rows: pd.DataFrame) -> str:
    collapsed = rows.seed[rows.collapsed].nunique()
    return f"{rows.seed.nunique() - collapsed}" + (f" + {collapsed} collapsed" if collapsed else "")


def with_interval(rows: pd.DataFrame) -> str:
    """The median over seeds, with the median of their intervals if they have any."""
    healthy = rows[~rows.collapsed].dropna(subset=["score", "low", "high"])
    if healthy.empty or not healthy.main.any():
        return over_seeds(rows)
    score, low, high = (healthy[key].median() for key in ("score", "low", "high"))
    return f"{score:z.3f} ({low:z.2f} to {high:z.2f})"


def summary(
    scores: pd.DataFrame, down: list[str], across: str | None, cell: Callable = over_seeds
) -> pd.DataFrame:
    """A row for each setting and value of the columns `down`, and a column for each of `across`."""
    down = [key for key in down if key != "probe_spots" or scores.probe_spots.any()] + ["label"]
    lines = []
    for names, rows in scores.groupby(down, sort=False):
        line = {_HEADINGS.get(key, key): name for key, name in zip(down, names, strict=True)}
        line |= {"step": rows.step.max(), "seeds": seed_count(rows)}
        if (scores.audit == "collapsed").any():
            failed = rows.seed[rows.audit == "collapsed"].nunique()
            line["audit"] = f"{failed} collapsed" if failed else ""
        parts = {x: rows[rows[across] == x] for x in scores[across].unique()} if across else {}
        lines.append(line | {name: cell(x) for name, x in (parts or {"score": rows}).items()})
    return pd.DataFrame(lines)


def collapses(table: pd.DataFrame) -> list[str]:
    """A sentence for each collapsed seed."""
    return [
        f"{label}, seed {seed}, has collapsed at step "
        f"{', '.join(map(str, sorted(set(rows.step))))}: "
        "its tokens are the same for every input, so its movement is undefined."
        for (label, seed), rows in table[table.collapsed].groupby(["label", "seed"])
    ]


def mann_whitney(a: np.ndarray, b: np.ndarray) -> tuple[float, bool]:
    """The exact p-value, and whether this many seeds could reach `LEVEL` at all.

    It is two-sided, since the direction is chosen after seeing the scores.
    """
    enough = 2 / math.comb(len(a) + len(b), len(a)) <= LEVEL
    # SciPy's exact test ignores ties, so count the ways to reach each sum of ranks. A tie's mean
    # rank is whole once it is doubled.
    ranks = (2 * pd.Series(np.concatenate([a, b])).rank().to_numpy()).astype(int)
    ways = np.zeros((len(a) + 1, ranks.sum() + 1))
    ways[0, 0] = 1
    for rank in ranks:
        ways[1:, rank:] += ways[:-1, :-rank].copy()
    chances, observed = ways[-1] / ways[-1].sum(), ranks[: len(a)].sum()
    tail = min(chances[: observed + 1].sum(), chances[observed:].sum())
    return min(2 * float(tail), 1.0), enough


def compare(a: np.ndarray, b: np.ndarray) -> dict[str, str]:
    """Whether `a` is above `b`."""
    p, enough = mann_whitney(a, b)
    answer = "yes" if p <= LEVEL and (a[:, None] > b).mean() > 0.5 else "not shown"
    count = f"{(a > b.max()).sum()} of {len(a)} above all {len(b)}"
    return {
        "seeds of A": count,
        "p": f"{p:.3g}",
        "A above B?": answer if enough else "too few seeds",
    }


def comparisons(scores: pd.DataFrame) -> pd.DataFrame:
    """Each pair of settings that have several seeds, with the higher median as A."""
    healthy, pairs = scores[scores.main & ~scores.collapsed].dropna(subset="score"), []
    for (probe, spots, measure), rows in healthy.groupby([*READER, "measure"], sort=False):
        seeds = {label: x.to_numpy() for label, x in rows.groupby("label").score if len(x) > 1}
        for a, b in itertools.combinations(sorted(seeds, key=lambda s: -np.median(seeds[s])), 2):
            pair = {"by": reader(probe, spots), "measure": measure, "A": a, "B": b}
            pairs.append(pair | compare(seeds[a], seeds[b]))
    return pd.DataFrame(pairs)


def _seeds(count: int) -> str:
    return "1 seed" if count == 1 else f"{count} seeds"


def support(a: np.ndarray, b: np.ndarray, tests: int) -> str:
    """What two sets of seeds show, if they were picked from `tests` comparisons (Bonferroni)."""
    (p, enough), counts = mann_whitney(a, b), f"{_seeds(len(a))} against {len(b)}"
    test = f"{counts}, Mann–Whitney p = {p:.2g}"
    if not enough:
        return f"That is {counts}: too few to show a difference."
    if p > LEVEL:
        return f"The seeds don't show a difference ({test})."
    if p * tests > LEVEL:
        return f"That is only suggestive ({test}), since it was picked from {tests} comparisons."
    picked = f", even as the pick of {tests} comparisons" if tests > 1 else ""
    return f"The seeds show this difference ({test}){picked}."


def contrast(scores: pd.DataFrame, pairs: Sequence[Pair]) -> str:
    """The best of `pairs` of labels, on the measure where its gap is widest, by one reader."""
    healthy, by = scores[~scores.collapsed].dropna(subset="score"), reader(*scores[READER].iloc[0])
    if healthy.empty:
        cause = "Every seed has collapsed" if scores.collapsed.all() else "No score is defined"
        return f"{cause}, so there is nothing to compare."
    seeds = {key: x.to_numpy() for key, x in healthy.groupby(["measure", "label"]).score}
    median, steps = {k: np.median(x) for k, x in seeds.items()}, healthy.groupby("label").step.max()
    tests = {
        m: [((m, a), (m, b)) for a, b in pairs if {(m, a), (m, b)} <= seeds.keys()]
        for m in healthy.measure.unique()
    }
    best = [max(own, key=lambda p: (median[p[0]], median[p[1]])) for own in tests.values() if own]

    def named(label: str) -> str:
        said = not steps[label] or label.endswith(f" at {steps[label]}")
        return label if said else f"{label} after {steps[label]:,} steps"

    if not best:
        measure, label = key = max(median, key=lambda key: (steps[key[1]] > 0, median[key]))
        return (
            f"By {by}, {named(label)} has a median {measure} of {median[key]:z.3f} over "
            f"{_seeds(len(seeds[key]))}, with no like setting to compare it to."
        )
    a, b = max(best, key=lambda pair: abs(median[pair[0]] - median[pair[1]]))
    several = len({pair[0] for pair in tests[a[0]]}) > 1 and steps[a[1]] > 0
    rivals = {pair[1] for pair in tests[a[0]] if pair[0] == a}
    best_reference = ", the best reference" if len(rivals) > 1 and not steps[b[1]] else ""
    sentences = [
        f"By {by}, {named(a[1])}{', the best of those trained,' if several else ''} has a median "
        f"{a[0]} of {median[a]:z.3f}, against {median[b]:z.3f} for {named(b[1])}{best_reference}."
    ]
    if len(best) > 1:
        sentences.append(f"Of {len(best)} factors, this has the widest gap.")
    if scores.collapsed.any():
        sentences.append("Collapsed seeds are left out.")
    tested = {frozenset(pair) for own in tests.values() for pair in own if len(seeds[pair[1]]) > 1}
    return " ".join([*sentences, support(seeds[a], seeds[b], max(len(tested), 1))])


def against_references(configs: Mapping[str, dict]) -> list[Pair]:
    """Each trained label with the references of its data, or else with the other trained ones."""
    trained = [name for name in configs if configs[name].get("objective") not in REFERENCES]

    def serves(reference: dict, config: dict) -> bool:
        fixed: tuple[str, ...] = ("world.", "data.digest", "data_source", "plant.", "simulator.")
        fixed += ("encoder",) if reference["objective"] == "untrained" else ()
        return all(config.get(key) == reference[key] for key in reference if key.startswith(fixed))

    pairs = [
        (name, other)
        for name in trained
        for other in configs
        if other not in trained and serves(configs[other], configs[name])
    ]
    return pairs or list(itertools.permutations(trained, 2))


def lead(scores: pd.DataFrame, configs: Mapping[str, dict]) -> tuple[str, tuple]:
    """A study's finding from its final scores, and the `READER` that it is by."""
    if (
        rows := scores[scores.main & (~scores.uneven | (scores.metric == "balanced_accuracy"))]
    ).empty:
        return "", ()
    readers = dict(list(rows.groupby(READER)))
    first = min(readers, key=lambda key: (probe_order(key[0]), abs(key[1] - 1000)))
    own = {row.label: configs[row.setting] for row in readers[first].itertuples()}
    return contrast(readers[first], against_references(own)), first
