"""How often `score` is fooled by rows that depend on each other, and how often it cries wolf.

command: python -m experiments.scores.dependence cifar10_part.zip --out=dependence.csv
cost: about 10 minutes of one core

In a leak, the target is independent of the features, so the score must be at chance or the input
refused. It `fails` if its 95% interval lies above chance and the score is over 0.1 above it.
A sound data set `fails` if it is refused, or loses over 0.02 against the same call with
`groups="none"`. Columns have random names, and sizes and noise are drawn anew for each seed.
"""

import itertools
import string
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from absl import app, flags
from sklearn import datasets

import jepa_readability as jr
from experiments.scores import cifar

Random = np.random.Generator


class Case(NamedTuple):
    x: np.ndarray
    target: np.ndarray
    others: Sequence[np.ndarray] = ()

    def shuffled(self, rng: Random) -> "Case":
        order = rng.permutation(len(self.x))
        return Case(self.x[order], self.target[order], [y[order] for y in self.others])


def _units(
    rng: Random, noise: float, sizes: Sequence[int] = (6, 12, 25)
) -> tuple[np.ndarray, Case]:
    """Rows about a centre for each unit, which has a coin's flip or a random number."""
    count, width = rng.choice([24, 40, 100]), rng.choice([32, 128, 384])
    size = rng.choice(sizes)
    unit = np.arange(count).repeat(rng.integers(size // 2 + 1, size + 2, count))
    x = rng.normal(size=(count, width))[unit] + noise * rng.normal(size=(len(unit), width))
    values = rng.permutation(count) % 2 if rng.random() < 0.5 else rng.normal(size=count)
    return unit, Case(x, values[unit])


def near_copies(rng: Random) -> Case:
    return _units(rng, rng.choice([1e-4, 1e-2, 0.2]), (2, 6, 12))[1].shuffled(rng)


def whole_ids(rng: Random) -> Case:
    unit, case = _units(rng, rng.choice([0.3, 1, 2]))
    return case._replace(others=[rng.permutation(10_000)[unit]]).shuffled(rng)


def text_ids(rng: Random) -> Case:
    unit, case = _units(rng, rng.choice([0.3, 1, 2]))
    names = np.array([_name(rng) for _ in range(unit.max() + 1)])
    return case._replace(others=[names[unit]]).shuffled(rng)


def episodes(rng: Random) -> Case:
    return _units(rng, rng.choice([0.3, 1, 2]))[1]


def sorted_episodes(rng: Random) -> Case:
    case = episodes(rng)
    order = np.argsort(case.target, kind="stable")
    return Case(case.x[order], case.target[order])


def random_walks(rng: Random) -> Case:
    rows, width = rng.choice([400, 1200, 5000]), rng.choice([8, 64, 300])
    y = rng.normal(size=rows).cumsum()
    return Case(
        rng.normal(size=(rows, width)).cumsum(0), y if rng.random() < 0.5 else y > np.median(y)
    )


def slow_noise(rng: Random) -> Case:
    from scipy.signal import lfilter

    series = lfilter([1], [1, -rng.choice([0.9, 0.98])], rng.normal(size=(1000, 65)), axis=0)
    return Case(series[:, 1:], series[:, 0])


def _classes(rng: Random) -> Case:
    count, width = rng.choice([2, 5, 20, 60]), rng.choice([2, 16, 128])
    y = rng.permutation(rng.choice([360, 900, 2400])) % count
    centres = rng.choice([0.3, 1, 10]) * rng.normal(size=(count, width))
    names = np.array([_name(rng) for _ in range(count)])
    return Case(centres[y] + rng.normal(size=(len(y), width)), names[y])


def _number(rng: Random) -> Case:
    x = rng.normal(size=(rng.choice([200, 600, 2400]), rng.choice([2, 16, 128])))
    y = x[:, 0] + rng.choice([0.01, 0.5, 2]) * rng.normal(size=len(x))
    return Case(x, y.round(rng.choice([1, 6])))


def independent(rng: Random) -> Case:
    """Beside the target are a batch's number, and a whole number that goes with the features."""
    case = rng.choice([_classes, _number])(rng)
    age = (50 + 10 * case.x[:, 0] / case.x[:, 0].std()).round().astype(int)
    return case._replace(others=[rng.integers(100, 130, len(age)), age])


def in_order(rng: Random) -> Case:
    case = rng.choice([_classes, _number])(rng)
    order = np.argsort(case.target, kind="stable")
    return Case(case.x[order], case.target[order])


def factorial(rng: Random) -> Case:
    sizes = rng.permutation([3, rng.choice([4, 6]), rng.choice([5, 12]), rng.choice([4, 14])])
    grid = np.indices(sizes).reshape(len(sizes), -1).T / (sizes - 1)
    mixed = np.tanh(grid * rng.choice([0.3, 1, 3], 4) @ rng.normal(size=(4, 48)))
    x = mixed + rng.choice([0, 0.05, 0.5]) * rng.normal(size=mixed.shape)
    columns = [
        y if rng.random() < 0.5 else (y * (n - 1)).round()
        for y, n in zip(grid.T, sizes, strict=True)
    ]
    first, *others = (columns[i] for i in rng.permutation(4))
    case = Case(x, first, others)
    return case if rng.random() < 0.7 else case.shuffled(rng)


def real(features: dict[str, np.ndarray]) -> Callable[[Random], Case]:
    """CIFAR-10's rows are sorted by class, and the digits' by writer."""

    def draw(rng: Random) -> Case:
        name = rng.choice(["digits", "images", "dinov2"])
        x, y = (
            datasets.load_digits(return_X_y=True)
            if name == "digits"
            else (features[name], features["label"])
        )
        rows = np.sort(rng.permutation(len(x))[: rng.choice([300, 900])])
        return Case(x[rows].reshape(len(rows), -1)[:, :: 8 if name == "images" else 1], y[rows])

    return draw


LEAKS = [near_copies, whole_ids, text_ids, episodes, sorted_episodes, random_walks, slow_noise]
SOUND = [independent, in_order, factorial]


def _name(rng: Random) -> str:
    return "".join(rng.choice(list(string.ascii_lowercase), 7))


def _scored(case: Case, names: Sequence[str], **options: object) -> pd.DataFrame | None:
    """The target's leading score, and the constant guess's; or None if the input is refused."""
    factors = dict(zip(names, [case.target, *case.others], strict=True))
    try:
        with warnings.catch_warnings(action="ignore"):
            table = jr.score(case.x, factors, **options).table
    except jr.InputError:
        return None
    return table[(table.target == names[0]) & table.metric.isin(["r2", "balanced_accuracy"])]


def leak(make: Callable[[Random], Case], seed: int, probe: str = "ridge") -> dict:
    case = make(rng := np.random.default_rng(seed))
    rows = _scored(case, [_name(rng) for _ in range(1 + len(case.others))], probe=probe)
    if rows is None:
        return {"refused": True, "fails": False}
    own = rows.iloc[0]
    chance = 0 if own.metric == "r2" else 0.5
    fails = own.low > chance and own.score > chance + 0.1
    return {"refused": False, "score": own.score, "expected": chance, "fails": fails}


def sound(make: Callable[[Random], Case], seed: int) -> dict:
    case = make(rng := np.random.default_rng(seed))
    names = [_name(rng) for _ in range(1 + len(case.others))]
    rows, plain = _scored(case, names), _scored(case, names, groups="none")
    if rows is None or plain is None or rows.empty:
        return {"refused": True, "fails": True}
    score, expected = rows.score.iloc[0], plain.score.iloc[0]
    return {
        "refused": False,
        "score": score,
        "expected": expected,
        "fails": score < expected - 0.02,
    }


def main(arguments: Sequence[str]) -> None:
    options, rows = flags.FLAGS, []
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    for make, seed in itertools.product(LEAKS, seeds):
        probe = ("ridge", "knn")[seed % 2]
        rows.append(
            {"truth": "leak", "kind": make.__name__, "seed": seed, "probe": probe}
            | leak(make, seed, probe)
        )
    makers = {x.__name__: x for x in SOUND} | {
        "real": real(cifar.features(arguments[1], Path(options.cache)))
    }
    for (kind, make), seed in itertools.product(makers.items(), seeds):
        rows.append(
            {"truth": "sound", "kind": kind, "seed": seed, "probe": "ridge"} | sound(make, seed)
        )
    table = pd.DataFrame(rows)
    table.to_csv(options.out, index=False, float_format="%.4f")
    print(table.groupby(["truth", "kind"], sort=False)[["refused", "fails"]].sum())


if __name__ == "__main__":
    flags.DEFINE_integer("first_seed", 1000, "The rules were developed on seeds under 100.")
    flags.DEFINE_integer("seeds", 40, "For each kind.")
    flags.DEFINE_string("cache", "cifar_features.npz", "Where the models' features are kept.")
    flags.DEFINE_string("out", "dependence.csv", "Where the rows go.")
    app.run(main)
