"""The design of the test of Kakati's nine claims in a small world, and its outcome.

command: python -m experiments.claims_results

This design was committed before any of its runs had begun.

- Every setting of `experiments.claims` trains under the `gap` preset, with seeds 21 to 25, which no
  other study has used. All but MAE get two views. No run is replaced or left out.
- Claims 1 and 3 are read by the attention probe. The others are read by the linear probe without
  noise, and by movement.
- A claim is one or more `Lead`s, each tested by the exact one-sided Mann–Whitney test. Its p-value
  is the largest of theirs, since it needs them all. Holm's method corrects for the nine claims, and
  a claim holds if its corrected p-value is at most 0.05.
- That something "doesn't raise" a score is a claim too. It must be shown to add less than a margin:
  0.04 of d, which is half the linear gap that one view shows, or 0.05 of movement, which is a
  quarter of the published rise.
- A claim fails if one of its leads is reversed with p at most 0.05 / 9, which five seeds a side
  reach only without overlap. That is not corrected for the number of a claim's leads.
- Otherwise it is undecided. So is a claim with a run that is missing, or that has collapsed.
- If claim 1 doesn't hold, that is the result for two views. Claims 2, 6, 8 and 9 are then tested
  alike with one view, on seeds 26 to 30, and reported apart.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from experiments.claims import ROWS, SEEDS, SETTINGS, stored
from jepa_readability.data.statistics import holm

LEVEL = 0.05
NARROW, WIDER, DEEPER = (f"ijepa_shared_{name}" for name in ("default", "wider", "deeper"))
SIMCLR, BYOL, MAE = "simclr_shared", "byol_shared", "mae_singleview"
_TRAINED = [name for name in SETTINGS if name != "untrained"]
_D_MARGIN, _MOVEMENT_MARGIN = 0.04, 0.05


class Lead(NamedTuple):
    """The score of `first`, with `margin` added, is above that of `second`."""

    first: str
    second: str
    score: str = "linear z1"
    margin: float = 0.0


CLAIMS = {
    "1. Width alone raises shape": [Lead(WIDER, NARROW, "attention z1")],
    "2. So does depth alone": [Lead(DEEPER, NARROW)],
    "3. SimCLR and BYOL lie between the predictors": [
        *(Lead(name, NARROW, "attention z1") for name in (SIMCLR, BYOL)),
        *(Lead(WIDER, name, "attention z1") for name in (SIMCLR, BYOL)),
    ],
    "4. Redrawing shape raises it": [Lead("ijepa_redrawn_default", NARROW)],
    "5. Holding it constant doesn't": [Lead(NARROW, "ijepa_constant_default", margin=_D_MARGIN)],
    "6. Grainy training raises it, and smooth doesn't": [
        Lead("ijepa_shared_grainy", NARROW),
        Lead(NARROW, "ijepa_shared_smooth", margin=_D_MARGIN),
    ],
    "7. MAE beats the trained, and the untrained beats all": [
        *(Lead(MAE, name) for name in _TRAINED if name != MAE),
        *(Lead("untrained", name) for name in _TRAINED),
    ],
    "8. Energy follows shape, with a smaller gap": [
        Lead(WIDER, NARROW, "linear energy"),
        Lead(WIDER, NARROW, "linear z1 less energy"),
    ],
    "9. Movement rises with the predictor, but doesn't rank objectives": [
        Lead(WIDER, NARROW, "movement movement"),
        Lead(SIMCLR, NARROW),
        Lead(NARROW, SIMCLR, "movement movement", _MOVEMENT_MARGIN),
    ],
}


def scores_by_run(rows: pd.DataFrame) -> pd.DataFrame:
    """A row for each run that hasn't collapsed, and a column for each `PROBE TARGET`."""
    collapsed = rows.groupby(["setting", "seed"]).collapsed.transform("any")
    rows = rows[~collapsed & (rows.noise == 0)]
    rows = rows.assign(measure=rows.probe + " " + rows.target)
    scores = rows.pivot_table("score", ["setting", "seed"], "measure")
    scores["linear z1 less energy"] = scores["linear z1"] - scores["linear energy"]
    return scores


def p_values(scores: pd.DataFrame, lead: Lead) -> tuple[float, float]:
    """For the lead, and for its reverse. Both are NaN unless all of its runs have a score."""
    a, b = (
        scores.reindex(index=[(name, seed) for seed in SEEDS], columns=[lead.score]).to_numpy()
        for name in (lead.first, lead.second)
    )
    above, below = (
        stats.mannwhitneyu(a + lead.margin, b, alternative=side, method="exact").pvalue.item()
        for side in ("greater", "less")
    )
    return above, below


def outcomes(scores: pd.DataFrame) -> pd.DataFrame:
    tests = [np.array([p_values(scores, lead) for lead in leads]) for leads in CLAIMS.values()]
    p = np.array([test[:, 0].max() for test in tests])
    reverse = np.array([test[:, 1].min() for test in tests])
    corrected = holm(np.nan_to_num(p, nan=1))
    decided = [corrected <= LEVEL, reverse <= LEVEL / len(CLAIMS)]
    outcome = np.select(decided, ["holds", "fails"], "undecided")
    columns = {"p": p, "corrected": corrected, "reverse p": reverse, "outcome": outcome}
    return pd.DataFrame(columns, index=list(CLAIMS))


if __name__ == "__main__":
    if not len(table := stored(ROWS)):
        raise SystemExit("There are no rows yet. Run python -m experiments.claims.")
    by_run = scores_by_run(table)
    print(by_run.groupby("setting").median().to_string(), outcomes(by_run).to_string(), sep="\n")
