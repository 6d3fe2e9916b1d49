"""Kakati's prediction on CIFAR-10: its design, its test, and the tables of all planted studies.

    python -m experiments.planted_results

The prediction is that a shared factor is less readable under I-JEPA with the default predictor than
under SimCLR, and that a wider predictor narrows that gap. This design was committed before any
self-supervised run with a texture had begun.

- The factor is `texture`, which like a shower's shape lies in the statistics alone. Its amplitude
  is the least of `CANDIDATES` at which the `supervised` reference of seed 1 has an attention R² of
  0.5 or more, so that the factor is faint and yet can be learned.
- `SETTINGS` train under the `images` preset, on one encoder and schedule, with seeds 1 to 5.
- The score is the attention probe's R² at the last step. Ridge and movement are only described.
- Each of the two `PREDICTIONS` holds if the exact one-sided Mann–Whitney test gives p ≤ 0.025.
  The `CONTROL` is tested alike. It shows whether sharing the factor matters at all.
- A run has learned its task if its last audit is `informative`. A comparison with a run that has
  not is void. No run is replaced or left out.
- The effect that could have been found is the shift that the test detects 8 times in 10, between
  normal scores with the two settings' own deviations over seeds.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy import optimize, stats

RESULTS = Path(__file__).parent / "results"
CANDIDATES = (0.1, 0.2, 0.4, 0.8)
SETTINGS = ("ijepa", "ijepa_wider", "simclr", "ijepa_redrawn_default")
PREDICTIONS = (("simclr", "ijepa"), ("ijepa_wider", "ijepa"))  # The first of a pair is to lead.
CONTROL = ("ijepa", "ijepa_redrawn_default")
LEVEL, POWER = 0.025, 0.8


def amplitude(rows: pd.DataFrame) -> float:
    top = rows.query("setting == 'supervised' and seed == 1 and probe == 'attention'")
    return top.query(
        "target == 'planted' and amplitude in @CANDIDATES and score >= 0.5"
    ).amplitude.min()


def p_value(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return stats.mannwhitneyu(a, b, alternative="greater", method="exact", axis=-1).pvalue


def detectable(a: np.ndarray, b: np.ndarray) -> float:
    rng = np.random.default_rng(0)
    x, y = (rng.normal(0, z.std(ddof=1), (4000, len(z))) for z in (a, b))
    return optimize.bisect(lambda d: np.mean(p_value(x + d, y) <= LEVEL) - POWER, 0, 10, xtol=1e-4)


def tests(rows: pd.DataFrame) -> pd.DataFrame:
    rows, found = rows.query("probe == 'attention' and target == 'planted'"), []
    for names in (*PREDICTIONS, CONTROL):
        a, b = (rows.score[rows.setting == name].to_numpy() for name in names)
        learned = rows.audit[rows.setting.isin(names)].eq("informative").all()
        found.append(
            (*names, np.median(a) - np.median(b), p_value(a, b), detectable(a, b), learned)
        )
    return pd.DataFrame(found, columns=["A", "B", "lead", "p", "detectable", "learned"])


def over_seeds(rows: pd.DataFrame) -> pd.DataFrame:
    def cell(x: pd.Series) -> str:
        return f"{x.median():.3f} [{x.min():.3f}, {x.max():.3f}] n={len(x)}"

    rows = rows[rows.metric.isin(["r2", "accuracy", "movement"])]
    return rows.pivot_table("score", ["amplitude", "setting"], ["target", "probe"], cell)


if __name__ == "__main__":
    table = pd.read_csv(RESULTS / "planted.csv")
    for kind, rows in table.groupby("plant"):
        print(kind, over_seeds(rows).to_string(), sep="\n")
    texture = table[table.plant == "texture"]
    print(tests(texture[texture.amplitude == amplitude(texture)]).to_string(index=False))
