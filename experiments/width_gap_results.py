"""The test that the width gap must pass on fresh seeds, and the table of every run.

    python -m experiments.width_gap --trials=confirm --seeds=11,12,13,14,15,16 \\
        --settings=width8,width64_depth3,simclr
    python -m experiments.width_gap_results

This design was committed before any run of those seeds had begun.

- The trial is `confirm`, which trains as the search's best does. The score is the attention
  probe's d(z₁) at the last step.
- The gap counts if the median of `WIDE` leads that of `NARROW` by 0.05 or more, the exact
  two-sided Mann–Whitney test gives p < 0.01, and all twelve runs are healthy.
- A run is healthy if its tokens haven't collapsed and its last audit is `informative`, which a run
  on the position-only plateau is not. No run is replaced or left out.
- Kakati's reversal appears if, by that test, SimCLR is above `NARROW` and below `WIDE`.
"""

from pathlib import Path

import pandas as pd

from jepa_readability.report.summary import mann_whitney

ROWS = Path(__file__).parent / "results/width_gap.csv"
NARROW, WIDE = "width8", "width64_depth3"
LEAD, LEVEL = 0.05, 0.01


def healthy(rows: pd.DataFrame) -> pd.Series:
    return ~rows.collapsed & (rows.verdict == "informative")


def compare(rows: pd.DataFrame, first: str, second: str, score: str = "attention_z1") -> dict:
    rows = rows[rows.setting.isin((first, second))]
    a, b = (rows[score][rows.setting == name] for name in (first, second))
    lead, (p, _) = a.median() - b.median(), mann_whitney(a.to_numpy(), b.to_numpy())
    return {"A": first, "B": second, "lead": lead, "p": p, "healthy": healthy(rows).all()}


def every_run(rows: pd.DataFrame) -> pd.DataFrame:
    """Scores in the order of their seeds. A star marks a run that is not healthy."""
    rows = rows.dropna(subset="attention_z1").sort_values("seed")
    cells = rows.attention_z1.map("{:z.3f}".format) + healthy(rows).map({True: "", False: "★"})
    return cells.groupby([rows.trial, rows.setting]).agg(", ".join).unstack(fill_value="")


if __name__ == "__main__":
    table = pd.read_csv(ROWS)
    print(every_run(table).to_string())
    fresh = table[table.trial == "confirm"]
    gap = compare(fresh, WIDE, NARROW)
    tests = [gap, compare(fresh, "simclr", NARROW), compare(fresh, WIDE, "simclr")]
    print(pd.DataFrame(tests).to_string(index=False))
    print("The gap counts:", gap["lead"] >= LEAD and gap["p"] < LEVEL and gap["healthy"])
