"""Draws docs/figures/trajectory.png from the committed tables, with ours over the published bands.

command: python -m experiments.trajectory_figure [WORKDIR]

Given the folder of experiments/trajectory.py, it first copies the scores and the audits from there.
"""

import sys
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes

from jepa_readability.report.drawing import colours, legend_below, panels, style
from jepa_readability.showers.report import with_published
from jepa_readability.study.kinds import open_report

ROOT = Path(__file__).parents[1]
SCORES = ROOT / "experiments/results/trajectory.csv"
AUDITS = ROOT / "experiments/results/trajectory_audit.csv"
SETTINGS = ("ijepa_shared_default", "ijepa_shared_wider")
PUBLISHED_STEPS = (2000, 4500, 9500, 14_500)
PALETTE = colours(SETTINGS)
_AUDITED = ["loss", "bits", "bits_max", "category_share", "query_rank", "candidate_rank", "audit"]


def copy_tables(workdir: Path) -> None:
    pd.read_csv(workdir / "results.csv").to_csv(SCORES, index=False, float_format="%.5g")
    audits = {
        (name, seed): table.dropna(subset="verdict")[_AUDITED]
        for name, seeds in open_report(workdir).metrics.items()
        for seed, table in seeds.items()
    }
    pd.concat(audits, names=["setting", "seed"]).to_csv(AUDITS, float_format="%.5g")


def _bands(ax: Axes, name: str) -> None:
    like = {"published_as": name, "probe": "attention", "probe_spots": 1000, "target": "z1"}
    band = with_published(pd.DataFrame({"step": PUBLISHED_STEPS} | like))
    look = {"color": PALETTE[name], "alpha": 0.2, "lw": 0, "label": f"{name}, published range"}
    ax.fill_between(band.step, band.published_min, band.published_max, **look)


def draw() -> None:
    scores, audits = pd.read_csv(SCORES), pd.read_csv(AUDITS)
    figure, (attention, linear, noise, bits) = panels(4, columns=2, size=(4.2, 3))
    for name in SETTINGS:
        own, look = scores.query("setting == @name and target == 'z1'"), style(PALETTE, name)
        fits, lines = own.query("probe == 'attention'"), own.query("probe == 'linear'")
        _bands(attention, name)
        attention.plot(fits.step, fits.score, label=f"{name}, ours", **look | {"ls": ""})
        linear.plot(lines.query("noise == 0").set_index("step").score, **look)
        for step in (0, lines.step.max()):
            curve = lines.query(f"step == {step}").sort_values("noise")
            levels = curve.noise.map("{:g}".format)
            noise.plot(levels, curve.normalised_score, **style(PALETTE, name, hollow=not step))
        bits.plot(audits.query("setting == @name").set_index("step").bits, **look)
    attention.set(xlabel="step", ylabel="attention d(z₁), by probe seed", xlim=(0, None))
    attention.set_xticks([0, *PUBLISHED_STEPS])
    linear.set(xlabel="step", ylabel="linear d(z₁)", ylim=(0, 0.45))
    noise.set(xlabel="noise σ (hollow: step 0; solid: the last)", ylabel="normalised linear d(z₁)")
    bits.axhline(1, color="grey", lw=0.8)
    bits.set(xlabel="step", ylabel="the audit's bits")
    legend_below(figure, attention)
    figure.savefig(ROOT / "docs/figures/trajectory.png", dpi=130)


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        copy_tables(Path(folder))
    draw()
