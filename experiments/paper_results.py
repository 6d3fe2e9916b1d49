"""Prints our attention scores at the paper's size, on both test sets, beside the published ones.

command: python -m experiments.paper_results

As in the paper, an encoder's score is the mean of its two probe seeds.
"""

from pathlib import Path

import pandas as pd

from experiments.width_gap_causes import spread
from jepa_readability.showers.report import with_published

RESULTS = Path(__file__).parent / "results/accelerator"
CHECK = ["setting", "step", "probe", "probe_spots"]


if __name__ == "__main__":
    rows = pd.concat(map(pd.read_csv, sorted(RESULTS.glob("*.csv")))).query("probe != 'linear'")
    fits = rows.pivot_table("score", ["target", *CHECK, "seed", "probe_seed"], "test_events")
    encoders = fits.loc["z1"].groupby([*CHECK, "seed"]).mean()
    table = encoders.groupby(CHECK).agg(spread).reset_index()
    table = with_published(table.assign(published_as=table.setting, target="z1"))
    print(table.drop(columns=["published_as", "target"]).to_string(index=False))
    print("\nA fit's score on our test events, less its score on Kakati's:")
    print((fits.ours - fits.kakati).groupby("target").agg(["count", "mean", "min", "max"]))
