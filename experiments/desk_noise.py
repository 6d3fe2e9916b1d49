"""Draws docs/figures/desk_noise.png from the desk study's scores of normalised tokens.

command: python -m experiments.desk_noise
"""

from pathlib import Path

import pandas as pd

from jepa_readability.report.drawing import colours, legend_below, panels

ROOT = Path(__file__).parents[1]
LEVELS = ("0", "0.01", "0.03", "0.1", "0.3")


def main() -> None:
    table = pd.read_csv(ROOT / "experiments/results/desk_study.csv")
    figure, (ax,) = panels(1, size=(6.4, 3.6))
    palette = colours(table.setting)
    for name, seeds in table.groupby("setting"):
        scores, x = seeds[[f"linear_z1_noise_{level}" for level in LEVELS]], range(len(LEVELS))
        ax.plot(x, scores.median(), "o-", color=palette[name], ms=4, label=name)
        ax.fill_between(x, scores.min(), scores.max(), color=palette[name], alpha=0.15, lw=0)
    ax.set_xticks(x, LEVELS)
    ax.set(xlabel="noise σ, added to normalised tokens", ylabel="linear d(z₁)")
    legend_below(figure, ax)
    figure.savefig(ROOT / "docs/figures/desk_noise.png", dpi=130)


if __name__ == "__main__":
    main()
