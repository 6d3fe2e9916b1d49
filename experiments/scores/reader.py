"""The default probe beside scikit-learn's cross-validated ridge and logistic regression.

command: python -m experiments.scores.reader cifar10_part.zip --out=experiments/results/reader.csv
cost: about 15 minutes of one core

All of them learn from the same rows and are tested on the same others. The peers are tried with
and without standardising, and the best of the four is taken by its test score, which favours them.
A problem with few shots is a mean over draws.
"""

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from absl import app, flags
from sklearn import datasets, linear_model, model_selection, pipeline, preprocessing

from experiments.scores import cifar
from jepa_readability.data.folds import Fold, deal
from jepa_readability.probes.ridge import Ridge

_DRAWS = 8
_ALPHAS = np.logspace(-4, 6, 21)


class Problem(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    shots: int = 0


Maker = Callable[[np.random.Generator], Problem]


def ordered(rng: np.random.Generator, rows: int = 3000, width: int = 384) -> Problem:
    y, u = rng.integers(5, size=rows), rng.normal(size=width)
    return Problem(rng.normal(size=(rows, width)) + 8 * np.outer(y, u / np.linalg.norm(u)), y)


def clusters(rng: np.random.Generator, y: np.ndarray, width: int, apart: float) -> Problem:
    centres = apart * rng.normal(size=(y.max() + 1, width))
    return Problem(centres[y] + rng.normal(size=(len(y), width)), y)


def sparse(rng: np.random.Generator) -> Problem:
    x = np.maximum(rng.normal(size=(1200, 256)) - 2.8, 0) + 1e-5 * rng.normal(size=(1200, 256))
    x[:, 0] = y = rng.normal(size=1200)
    return Problem(x, y + 0.1 * rng.normal(size=1200))


def badly_scaled(rng: np.random.Generator) -> Problem:
    x = rng.normal(size=(1200, 60))
    y = x[:, :20].sum(1) + 2 * rng.normal(size=1200)
    return Problem(x * np.logspace(-4, 4, 60) + 100 * np.logspace(-4, 4, 60), y)


def wide(rng: np.random.Generator) -> Problem:
    causes = rng.normal(size=(600, 20))
    x = causes @ rng.normal(size=(20, 4096)) + 8 * rng.normal(size=(600, 4096))
    return Problem(x, causes[:, 0] + 0.3 * rng.normal(size=600))


def few_columns(rng: np.random.Generator) -> Problem:
    """Standardising shrinks the only columns that matter."""
    y = rng.integers(3, size=1500)
    return Problem(2.5 * np.eye(3, 256)[y] + rng.normal(size=(1500, 256)), y, shots=32)


def sharp(rng: np.random.Generator) -> Problem:
    """Classes with no noise, whose borders least squares places poorly."""
    x = rng.normal(size=(3000, 32))
    return Problem(x, (x @ rng.normal(size=(32, 5))).argmax(1))


def bins(values: np.ndarray, shares: Sequence[float]) -> np.ndarray:
    return np.searchsorted(np.quantile(values, shares), values)


def skewed(rng: np.random.Generator) -> Problem:
    x = rng.lognormal(size=(3000, 16))
    return Problem(x, bins(x[:, 0] + x[:, 1], (0.25, 0.5, 0.75)))


SYNTHETIC: dict[str, Maker] = {
    "five ordered classes": ordered,
    "uneven classes": lambda rng: clusters(rng, rng.geometric(0.4, 3000).clip(1, 8) - 1, 64, 0.25),
    "1,000 classes": lambda rng: clusters(rng, np.arange(10_000) % 1000, 64, 0.9),
    "sparse": sparse,
    "badly scaled": badly_scaled,
    "wide": wide,
    "three columns of 256, 32-shot": few_columns,
    "clusters, 2-shot": lambda rng: clusters(rng, np.arange(1000) % 10, 128, 0.5)._replace(shots=2),
    "sharp borders": sharp,
    "quartiles of a skewed sum": skewed,
    "digits": lambda _: Problem(*datasets.load_digits(return_X_y=True)),
    "breast cancer": lambda _: Problem(*datasets.load_breast_cancer(return_X_y=True)),
}


def real(features: dict[str, np.ndarray]) -> dict[str, Problem]:
    label, images = features["label"], features["images"]
    brightness = images.mean((1, 2, 3))
    small = images.reshape(-1, 8, 4, 8, 4, 3).mean((2, 4)).reshape(len(images), -1)
    quintiles = bins(brightness, (0.2, 0.4, 0.6, 0.8))
    problems = {"pixels, quintiles of brightness": Problem(small, quintiles)}
    for name in cifar.MODELS:
        x = features[name]
        problems[f"{name}, classes"] = Problem(x, label)
        problems[f"{name}, brightness"] = Problem(x, brightness)
        problems |= {f"{name}, {n}-shot": Problem(x, label, n) for n in (1, 5, 16)}
    return problems


def folds(problem: Problem, rng: np.random.Generator) -> Iterator[Fold]:
    rows, y = np.arange(len(problem.y)), problem.y
    if not problem.shots:
        parts = deal(rows, {"y": y}, rows, int(rng.integers(2**31)))
        yield Fold.of_parts(rows[parts % 3 > 0], rows[parts % 3 == 0], parts, rows)
        return
    for _ in range(_DRAWS):
        chosen = [rng.choice(rows[y == k], problem.shots, replace=False) for k in np.unique(y)]
        yield Fold(train := np.concatenate(chosen), np.setdiff1d(rows, train))


def peers(y: np.ndarray) -> dict[str, object]:
    if y.dtype.kind == "f":
        models = {"ridge": linear_model.RidgeCV(_ALPHAS)}
    else:
        logistic = linear_model.LogisticRegression(max_iter=300)
        if (fewest := np.unique(y, return_counts=True)[1].min()) > 1:
            grid = {"C": np.logspace(-4, 3, 8)}
            logistic = model_selection.GridSearchCV(logistic, grid, cv=min(fewest, 3))
        models = {"ridge": linear_model.RidgeClassifierCV(_ALPHAS), "logistic": logistic}
    scaler = preprocessing.StandardScaler
    return models | {
        f"standardised {k}": pipeline.make_pipeline(scaler(), x) for k, x in models.items()
    }


def merit(truth: np.ndarray, prediction: np.ndarray) -> float:
    if truth.dtype.kind == "f":
        return 1 - np.mean((truth - prediction) ** 2) / truth.var()
    return np.mean(truth == prediction)


def ours(problem: Problem, fold: Fold) -> float:
    choice = Ridge().choose({"none": problem.x.astype("f")}, {"y": problem.y}, fold)["y"]
    return merit(problem.y[fold.test], choice.prediction.plain)


def theirs(problem: Problem, fold: Fold) -> dict[str, float]:
    x, y, found = problem.x.astype("f").astype(float), problem.y, {}
    with warnings.catch_warnings(action="ignore"):  # A weak penalty needn't converge.
        for name, model in peers(y[fold.train]).items():
            model.fit(x[fold.train], y[fold.train])
            found[name] = merit(y[fold.test], model.predict(x[fold.test]))
    return found


def compare(problem: Problem, seed: int) -> dict:
    drawn = list(folds(problem, np.random.default_rng(seed)))
    own = np.mean([ours(problem, fold) for fold in drawn])
    others = pd.DataFrame([theirs(problem, fold) for fold in drawn]).mean()
    return {"ours": own, "best": others.max(), "best_peer": others.idxmax()}


def main(arguments: Sequence[str]) -> None:
    options, rows = flags.FLAGS, []
    makers = {
        name: lambda _, problem=problem: problem
        for name, problem in real(cifar.features(arguments[1], Path(options.cache))).items()
    }
    for seed, (name, make) in itertools.product(
        map(int, options.seeds), (SYNTHETIC | makers).items()
    ):
        found = compare(make(np.random.default_rng(seed)), seed)
        rows.append({"problem": name, "seed": seed} | found)
        print(rows[-1], flush=True)
        pd.DataFrame(rows).to_csv(options.out, index=False, float_format="%.4f")


if __name__ == "__main__":
    flags.DEFINE_list("seeds", ["3"], "The probe was developed on seeds 0 to 2.")
    flags.DEFINE_string("cache", "cifar_features.npz", "Where the models' features are kept.")
    flags.DEFINE_string("out", "reader.csv", "Where the rows go.")
    app.run(main)
