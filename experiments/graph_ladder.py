"""The table and figure in docs/reproductions/collapse.md: what cures the baseline's collapse?

    python experiments/graph_ladder.py trial_abstracts.jsonl runs/ladder

It resumes if it is stopped. Step 100 is read from the curve of the run of 600 steps.
"""

import argparse
from pathlib import Path

import pandas as pd

from jepa_readability import run_graph
from jepa_readability.audit.verdict import THRESHOLDS
from jepa_readability.graph.papers.presets import LADDER, SEALED_LADDER
from jepa_readability.report import drawing

HERE = Path(__file__).parent
SETTINGS = ["baseline", *LADDER, *SEALED_LADDER]
STEPS = {100: "tab:orange", 600: "tab:blue"}
FIGURES = {
    "bits_train": "bits, training papers",
    "bits_held_out": "bits, held-out papers",
    "category_share": "queries' variance on aspect",
    "query_rank": "queries' rank within an aspect",
    "pooled_rank": "targets' pooled rank",
}


def tabulate(results: dict) -> pd.DataFrame:
    rows = [
        {"system": name, "seed": seed, **point}
        for name in SETTINGS
        for seed, run in results["systems"][name]["runs"].items()
        for point in run["curve"]
        if point["step"] in (0, *STEPS)
    ]
    kept = ["system", "seed", "step", *FIGURES, "candidate_rank", "target_share", "verdict"]
    return pd.DataFrame(rows)[kept]


def draw(table: pd.DataFrame) -> None:
    figure, axes = drawing.panels(len(FIGURES), len(FIGURES), (2.6, 5.2), sharey=True)
    for ax, (key, label) in zip(axes, FIGURES.items(), strict=True):
        for step, colour in STEPS.items():
            rows = table[table.step == step]
            places = rows.system.map(SETTINGS.index)
            ax.plot(rows[key], places, "o", ms=4, alpha=0.6, color=colour, label=f"step {step}")
        ax.axhline(len(LADDER) + 0.5, color="grey", lw=0.8)
        ax.grid(axis="y", color="whitesmoke")
        ax.set(xlabel=label, axisbelow=True)
        if key.startswith("bits"):
            ax.axvline(THRESHOLDS.bits, color="black", lw=0.8, ls=":")
            ax.set_xlim(-1, 9.5)
    axes[0].set_yticks(range(len(SETTINGS)), SETTINGS)
    axes[0].invert_yaxis()
    drawing.legend_below(figure, axes[0])
    figure.savefig(HERE.parent / "docs" / "graph_ladder.png", dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("workdir")
    parser.add_argument("--seeds", type=int, default=3, help="Seeds 1 to this.")
    arguments = parser.parse_args()
    seeds = range(1, arguments.seeds + 1)
    results = run_graph(arguments.workdir, corpus=arguments.corpus, settings=SETTINGS, seeds=seeds)

    table = tabulate(results)
    table.to_csv(HERE / "results" / "graph_ladder.csv", index=False, float_format="%.4f")
    draw(table)
    means = table.groupby(["system", "step"], sort=False)[list(FIGURES)].mean()
    print(means.unstack().round(2).to_string(), "\n\nBits on the selection split:")
    for name in LADDER:
        runs = results["systems"][name]["runs"].values()
        print(f"  {name:<28}", *(f"{r['trained']['scores']['select']['bits']:.2f}" for r in runs))


if __name__ == "__main__":
    main()
