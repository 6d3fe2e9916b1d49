"""Does a wide predictor bring back the shape that a narrow one lost, sooner than from scratch?

command: python -m experiments.regrowth
cost: about 4 core-hours in all, and under 30 minutes for each run

This design was committed before any of its runs had begun.

- For each of the seeds 31 to 35, which no other study has used, the narrow I-JEPA of
  `experiments.claims` trains to its end. The wider one then trains from that encoder, with
  `train.init`, and also from new weights. The linear probe reads d(z₁) at each of `STEPS`.
- Shape comes back if the continued runs end above the narrow ones.
- It comes sooner if their mean over `STEPS` is above that of the runs from scratch, and later if it
  is below. Both questions take the exact two-sided Mann–Whitney test, at 0.025.

One control was added once three seeds were in, before any of its own runs: the narrow I-JEPA trains
a second time from the same encoder, in case more training alone would do. It takes the same test.

Each run adds its rows to `results/regrowth.csv`, and a run that has rows is skipped.
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd
from absl import app, flags
from scipy import stats

import jepa_readability as jr
from experiments.claims import SETTINGS, add, missing, plan, stored
from experiments.claims_results import NARROW, WIDER
from experiments.speed.machine import hardware

ROWS = Path(__file__).parent / "results/regrowth.csv"
SEEDS = (31, 32, 33, 34, 35)
STEPS = (1000, 2000, 4000, 8000, 16000, 24000)
FIRST, CONTINUED, SCRATCH = "narrow", "wider after narrow", "wider from scratch"
AGAIN = "narrow after narrow"
ARMS = (CONTINUED, SCRATCH, AGAIN)
_READER = {"measure.probes": ["linear"], "probe.noise": [0.0]}


def train(setting: str, seeds: Sequence[int], folder: Path, keys: dict) -> pd.DataFrame:
    rows = jr.run(
        folder,
        preset="gap",
        settings=[setting],
        seeds=seeds,
        overrides=SETTINGS[setting] | plan() | _READER | keys,
        stages=["train", "measure"],
    )
    columns = ["seed", "step", "score", "low", "high", "collapsed", "audit"]
    return rows[rows.target == "z1"][columns].assign(hardware=hardware())


def measure(arm: str, seeds: Sequence[int], workdir: Path) -> Iterator[pd.DataFrame]:
    keys: dict = {"measure.steps": list(STEPS)}
    if arm == SCRATCH:
        yield train(WIDER, seeds, workdir / "scratch", keys).assign(setting=arm)
        return
    narrow = train(NARROW, seeds, workdir / "narrow", {}).assign(setting=FIRST)
    for seed in seeds:
        keys["train.init"] = str(workdir / "narrow/settings" / NARROW / f"seed{seed}")
        if arm == AGAIN:
            yield train(NARROW, [seed], workdir / f"again{seed}", keys).assign(setting=arm)
        else:
            continued = train(WIDER, [seed], workdir / f"continued{seed}", keys).assign(setting=arm)
            yield pd.concat([narrow[narrow.seed == seed], continued])


def outcome(rows: pd.DataFrame) -> pd.DataFrame:
    scores = rows[rows.step.isin(STEPS)].pivot_table("score", ["setting", "seed"], "step")
    last, mean = scores[STEPS[-1]], scores.mean(axis=1)
    questions = {
        "comes back": (last[CONTINUED], last[FIRST]),
        "beats more training": (last[CONTINUED], last[AGAIN]),
        "sooner": (mean[CONTINUED], mean[SCRATCH]),
    }
    return pd.DataFrame(
        {"question": name, "seeds": min(len(a), len(b)), "lead": a.median() - b.median()}
        | {"p": stats.mannwhitneyu(a, b, method="exact").pvalue}
        for name, (a, b) in questions.items()
    )


def main(_: Sequence[str]) -> None:
    options, path = flags.FLAGS, Path(flags.FLAGS.rows)
    groups = [SEEDS] if options.together else [[seed] for seed in SEEDS]
    for group, arm in itertools.product(groups, options.arms):
        if left := missing(path, arm, group):
            for rows in measure(arm, left, Path(options.workdir, f"seed{left[0]}")):
                add(path, rows)
    if not any(missing(path, arm, SEEDS) for arm in ARMS):
        print(outcome(stored(path)).to_string(index=False))


if __name__ == "__main__":
    flags.DEFINE_multi_enum("arms", ARMS, ARMS, "Which to run.")
    flags.DEFINE_bool("together", False, "Trains the seeds side by side, as suits a GPU.")
    flags.DEFINE_string("workdir", "runs/regrowth", "Where the runs' folders go.")
    flags.DEFINE_string("rows", str(ROWS), "The table to add to.")
    app.run(main)
