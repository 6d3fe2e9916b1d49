"""The table in docs/reproductions/classification.md: the published recipe on a TU set.

    python experiments/graph_classification.py MUTAG.zip runs/mutag
    python experiments/graph_classification.py PROTEINS.zip runs/proteins

It resumes if it is stopped, and adds one seed at a time. The recipe, the classifier and the seeds
were fixed before any encoder was scored.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from jepa_readability import run_tu
from jepa_readability.study.kinds import open_report

RESULTS = Path(__file__).parent / "results"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tu")
    parser.add_argument("workdir")
    parser.add_argument("--seeds", type=int, default=5, help="Seeds 1 to this.")
    arguments = parser.parse_args()
    for seed in range(1, arguments.seeds + 1):
        results = run_tu(arguments.workdir, arguments.tu, seeds=[seed])

    rows = []
    for system, seeds in results["folds"].items():
        for i, folds in enumerate(seeds):
            row = {"system": system, "accuracy": np.mean(folds), "sd": np.std(folds, ddof=1)}
            if system in results["retrieval"]:
                row |= {"seed": results["seeds"][i], **results["retrieval"][system][i]}
            rows.append(row)
    path = RESULTS / f"graph_{results['name'].lower()}.csv"
    pd.DataFrame(rows).astype({"seed": "Int64"}).to_csv(path, index=False, float_format="%.4f")
    print(open_report(arguments.workdir).text())


if __name__ == "__main__":
    main()
