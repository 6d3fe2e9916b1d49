"""Why the width gap happens: rank or capacity, weight decay, and whether shape is gone or faint.

    python -m experiments.width_gap --seeds=11,12,13,14 --trials=causes \\
        --settings=width8,width64_rank8,width8_large,untrained --noattention
    python -m experiments.width_gap --seeds=11,12,13,14 --trials=no_decay \\
        --settings=width8,width64_depth3 --noattention
    python -m experiments.width_gap_causes

This design was committed before any of those runs had a score. `causes` has the config of
`confirm`, whose six wide runs it shares. The narrow predictor trains again, since the preset's
narrow runs scored higher on the processor that this study uses, and its wide ones did not.

- The score is the linear probe's d(z₁). In `confirm` it parts the two more clearly than attention
  does, and it costs seconds. Attention is added as compute allows, and decides nothing.
- A difference is p < 0.05 in the exact two-sided Mann–Whitney test. No run is left out.
- `width64_rank8` and `width8_large` have the narrow rank and the wide number of parameters. Rank
  matters if both are below the wide predictor, and capacity if either is above the narrow one.
- The gap needs no decay if, without any, the wide predictor is still above the narrow one.
- Shape is only faint if the narrow predictor is below the wide one under noise alone. If it is
  below without noise too, some shape is removed, as far as a linear probe can tell.
"""

import pandas as pd

from experiments.width_gap_results import NARROW, ROWS, WIDE, compare, healthy
from jepa_readability.report.summary import with_range

SCORES = ["linear_z1", "normalised_z1_0.0", "normalised_z1_0.01", "normalised_z1_0.1"]
PAIRS = [
    ("causes", WIDE, NARROW),
    *(("causes", WIDE, low) for low in ("width64_rank8", "width8_large")),
    *(("causes", low, NARROW) for low in ("width64_rank8", "width8_large")),
    ("no_decay", WIDE, NARROW),
]


def spread(x: pd.Series) -> str:
    return with_range(x.median(), x.min(), x.max()) if x.notna().all() else ""


if __name__ == "__main__":
    rows = pd.read_csv(ROWS)
    rows.loc[(rows.trial == "confirm") & (rows.setting == WIDE), "trial"] = "causes"
    rows = rows[rows.trial.isin(("causes", "no_decay"))]
    groups = rows.assign(healthy=healthy(rows)).groupby(["trial", "setting"])
    table = groups[[*SCORES, "attention_z1", "candidate_rank", "bits"]].agg(spread)
    print(table.assign(runs=groups.size(), healthy=groups.healthy.sum()).to_string())
    tests = (
        {"score": score, "trial": trial} | compare(rows[rows.trial == trial], a, b, score)
        for score in (SCORES[0], SCORES[-1])
        for trial, a, b in PAIRS
    )
    print(pd.DataFrame(tests).to_string(index=False))
