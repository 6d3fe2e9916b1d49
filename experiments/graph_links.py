"""Do hubs for the fields change the collapse? The table behind the manual.

    python -m experiments.graph_links trial_abstracts.jsonl runs/links

Everything but `links` is as in `graph_abstracts`, whose rows are those without links. A setting
that has rows in `results/graph_links.csv` is skipped. It takes about 12 minutes on one core.
"""

import sys
from pathlib import Path

import pandas as pd

from jepa_readability import run_graph
from jepa_readability.graph.papers.results import long_table

ROWS = Path(__file__).parent / "results/graph_links.csv"
KEPT = ["system", "protocol", "seed", "step", "split", "bits", "bits_low", "bits_high"]
KEPT += ["queries_aspect_share", "targets_aspect_share", "queries_rank", "gate", "verdict"]


def main(corpus: str, workdir: str) -> None:
    for setting in ("baseline", "repaired", "sealed"):
        if not ROWS.exists() or setting not in set(pd.read_csv(ROWS).system):
            results = run_graph(
                workdir, corpus=corpus, settings=[setting], overrides={"links": "field"}
            )
            rows = long_table(results).query("system == @setting")[KEPT]
            rows.to_csv(ROWS, mode="a", header=not ROWS.exists(), index=False, float_format="%.4f")


if __name__ == "__main__":
    main(*sys.argv[1:])
