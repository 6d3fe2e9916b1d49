"""The phase model beside the figures of Rabby and Auer (arXiv:2608.20516).

    python experiments/audit_phase.py > experiments/results/audit_phase.csv

It takes about 2 minutes on 2 cores.
"""

import sys

import pandas as pd

from jepa_readability.audit import phase

DRAWS = 16
KAPPA, EPSILON, MEASURED = 0.942, 1.515, 0.9961
# By κ and ε, the shares ρ and their published bits, where there are any.
POINTS = {
    (0, 0): {0.5: 12.845, 0.9: 12.2, 0.99: 3.83, 0.999: 0.84, MEASURED: None},
    (KAPPA, EPSILON): {MEASURED: 1.80},
    (0, EPSILON): {MEASURED: None},
    (KAPPA, 0): {MEASURED: None},
}

if __name__ == "__main__":
    rows = []
    for (kappa, epsilon), published in POINTS.items():
        bits = phase.predict(published, kappa=kappa, epsilon=epsilon, queries=2000, draws=DRAWS)
        for (share, figure), found in zip(published.items(), bits.T.round(3), strict=True):
            summary = (round(found.mean(), 3), found.min(), found.max())
            rows.append(("bits", share, kappa, epsilon, *summary, figure))
    critical = round(phase.critical_share(), 6)
    rows.append(("critical share", None, 0, 0, critical, None, None, 0.99999))
    columns = ["figure", "share", "kappa", "epsilon", "ours", "least", "most", "published"]
    pd.DataFrame(rows, columns=columns).to_csv(sys.stdout, index=False)
