"""How often intervals cover the truth under folds, and how often the paired test rejects a null.

command: python -m experiments.scores.intervals --out=experiments/results/intervals.csv
cost: about 15 minutes of one core

Each trial draws new rows from one population, with two encoders that are equally good by symmetry.
The truth is the mean score over a population's trials, which is what the probe is expected to
score on that many rows. So an interval must allow for the training rows as well as the test rows.
"""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from absl import app, flags

import jepa_readability as jr


class Population(NamedTuple):
    rows: int
    width: int
    signal: float
    classes: int = 0  # 0 for a number.
    group: int = 1  # The rows that share a target and some of their noise.
    probe: str = "ridge"
    shots: int | None = None
    shared: float = 0.5  # Of the noise's variance, between the two encoders.


POPULATIONS = {
    "two classes, no signal": Population(300, 32, 0, 2),
    "two classes, weak": Population(300, 32, 0.8, 2),
    "ten classes": Population(600, 64, 2.2, 10),
    "ten classes, few features": Population(600, 12, 2.2, 10, shared=0.9),
    "wide": Population(120, 256, 2.5, 3),
    "a number": Population(300, 32, 1),
    "a number, wide": Population(150, 128, 1.5),
    "groups": Population(400, 16, 1.5, 2, group=8),
    "kNN": Population(300, 16, 1.5, 4, probe="knn"),
    "five shots": Population(300, 32, 2.2, 5, shots=5),
}


def trial(population: Population, rng: np.random.Generator) -> dict:
    rows, width, signal, classes, group, probe, shots, shared = population
    unit = np.arange(rows) // group
    y = (rng.integers(classes, size=rows) if classes else rng.normal(size=rows))[unit]
    mean = signal * (np.eye(classes, width)[y] if classes else np.outer(y, np.eye(width)[0]))

    def noise() -> np.ndarray:
        own, units = rng.normal(size=(2, rows, width))
        return (own + units[unit]) / np.sqrt(2)

    common = mean + np.sqrt(shared) * noise()
    encoders = {name: common + np.sqrt(1 - shared) * noise() for name in "ab"}
    with warnings.catch_warnings(action="ignore"):
        result = jr.score(encoders, {"y": y}, groups=unit, probe=probe, shots=shots)
    score, test = result.table.iloc[0], result.compare().iloc[0]
    return {
        "score": score.score,
        "low": score.low,
        "high": score.high,
        **test[["difference", "p_value"]],
        "margin": test.high - test.difference,
    }


def measure(population: Population, trials: int, seed: int) -> dict:
    rng = np.random.default_rng(seed)
    table = pd.DataFrame([trial(population, rng) for _ in range(trials)])
    truth = table.score.mean()
    return {
        "trials": trials,
        "truth": truth,
        "covered": np.mean((table.low <= truth) & (truth <= table.high)),
        "rejected": np.mean(table.p_value < 0.05),
        # The true variances, over those that the intervals stand for.
        "score_ratio": table.score.var() / np.mean(((table.high - table.low) / 3.92) ** 2),
        "difference_ratio": np.mean(table.difference**2) / np.mean((table.margin / 1.96) ** 2),
    }


def main(_: Sequence[str]) -> None:
    options, rows = flags.FLAGS, []
    for name, population in POPULATIONS.items():
        rows.append({"population": name} | measure(population, options.trials, options.seed))
        print(rows[-1], flush=True)
        pd.DataFrame(rows).to_csv(options.out, index=False, float_format="%.3f")


if __name__ == "__main__":
    flags.DEFINE_integer("seed", 1, "The intervals were widened by what seed 0 showed.")
    flags.DEFINE_integer("trials", 200, "For each population.")
    flags.DEFINE_string("out", "intervals.csv", "Where the rows go.")
    app.run(main)
