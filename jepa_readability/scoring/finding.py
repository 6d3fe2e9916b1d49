"""What the scores of a few encoders show, in words."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from jepa_readability.data.statistics import ALPHA, holm
from jepa_readability.report.layers import cleanest_scores, leading_first
from jepa_readability.report.scores import METRICS
from jepa_readability.scoring.predicted import Predicted, paired_difference

_MOST_FACTORS = 6


def finding(rows: pd.DataFrame, own: Sequence[str], predicted: Mapping[tuple, Predicted]) -> str:
    """A line for each factor, about each setting's deepest layer.

    `own` are the settings that are no references, and `predicted` are by setting and target.
    """
    scores = cleanest_scores(leading_first(rows))
    lines = []
    for target, part in scores.groupby("target", sort=False):
        part = part[part.metric == part.metric.iloc[0]]
        deepest = part.drop_duplicates("setting", keep="last").set_index("setting")
        paired = {name: predicted[name, target] for name in own if (name, target) in predicted}
        lines.append(_sentence(str(target), deepest, own, paired))
    if (others := len(lines) - _MOST_FACTORS) > 0:
        lines[_MOST_FACTORS:] = [f"The table has {others} more factors."]
    return "\n".join(lines)


def _sentence(
    target: str, scores: pd.DataFrame, own: Sequence[str], predicted: Mapping[str, Predicted]
) -> str:
    metric = METRICS.get(scores.metric.iloc[0], scores.metric.iloc[0])
    known = scores.score.dropna()
    if not known.index.isin(own).any():
        return f"{target}: its {metric} is undefined here."
    best = str(known[known.index.isin(own)].idxmax())
    score, low, high = scores.loc[best, ["score", "low", "high"]]  # type: ignore[misc]
    sentence = f"{target}: {best} has {metric} {score:z.3f}"
    if not np.isnan(low):
        sentence += f" ({low:z.3f} to {high:z.3f})"
    if others := [f"{value:z.3f} for {name}" for name, value in known.items() if name != best]:
        sentence += f", against {_listed(others)}"
    return f"{sentence}. {_verdict(best, predicted)}".strip()


def _verdict(best: str, predicted: Mapping[str, Predicted]) -> str:
    """The best was chosen by its score, so the tests are corrected for every pair."""
    pairs = list(itertools.combinations(predicted, 2))
    if not pairs:
        return ""
    p_values = np.array([paired_difference(predicted[a], predicted[b]).p_value for a, b in pairs])
    beaten: list[str] = []
    undecided: list[str] = []
    for pair, p in zip(pairs, holm(np.nan_to_num(p_values, nan=1)), strict=True):
        if best in pair:
            other = pair[1] if pair[0] == best else pair[0]
            shown = "p < 0.001" if p < 0.001 else f"p = {p:.2g}"
            (beaten if p < ALPHA else undecided).append(f"{other} ({shown})")
    sentences = [f"It is better than {_listed(beaten)}."] if beaten else []
    if undecided:
        sentences.append(f"These rows can't tell it from {_listed(undecided)}.")
    return " ".join(sentences)


def _listed(parts: list[str]) -> str:
    *first, last = parts
    return f"{', '.join(first)} and {last}" if first else last
