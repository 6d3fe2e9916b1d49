"""The table in docs/reproductions/collapse.md, from a corpus of clinical-trial abstracts.

    python experiments/graph_abstracts.py trial_abstracts.jsonl runs/abstracts

It resumes if it is stopped. Steps (600), batch (128), seeds and the candidates for `sealed` were
fixed before any score on this corpus was seen.
"""

import argparse
from pathlib import Path

from jepa_readability import run_graph
from jepa_readability.graph.papers.presets import LADDER, SEALED_CANDIDATES, SEALED_LADDER, SETTINGS
from jepa_readability.graph.papers.results import as_text, long_table

RESULTS = Path(__file__).parent / "results"
VARIANTS = ("repaired_neither", "repaired_shared", "repaired_both", "repaired_constant_rate")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("workdir")
    arguments = parser.parse_args()

    # `sealed` is another name for one of its candidates.
    elsewhere = ("sealed", *LADDER, *SEALED_LADDER, *VARIANTS)
    names = [name for name in SETTINGS if name not in elsewhere]
    for settings, seeds in ((names, (1, 2, 3)), (VARIANTS, (1,))):
        results = run_graph(
            arguments.workdir, corpus=arguments.corpus, settings=settings, seeds=seeds
        )

    table = long_table(results)
    kept = ["system", "protocol", "seed", "step", "split", "bits", "bits_low", "bits_high"]
    kept += ["queries_aspect_share", "targets_aspect_share", "queries_rank", "gate", "verdict"]
    table[kept].to_csv(RESULTS / "graph_abstracts.csv", index=False, float_format="%.4f")
    print(as_text(results))

    trained = table[table.system.isin(SEALED_CANDIDATES) & (table.step > 0)]
    choice = trained[trained.split == "select"].groupby("system").bits.mean()
    best = choice.idxmax()
    print(f"\nBits on the selection split:\n{choice.to_string()}\n\n{best} leads, held out:")
    for name, lead in results["systems"][best]["lead_over"].items():
        print(f"  {name:<28}{lead['value']:+.3f} ({lead['low']:+.3f} to {lead['high']:+.3f})")


if __name__ == "__main__":
    main()
