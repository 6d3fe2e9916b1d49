"""Probes of one vector per image: ridge regression, and nearest neighbours."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jepa_readability.data.factors import Factors, is_class
from jepa_readability.data.source import Source
from jepa_readability.data.statistics import Score, Splits, bootstrap, majority, nearest_neighbours
from jepa_readability.encoders.model import Model, constant_model
from jepa_readability.encoders.tokens import POOLINGS
from jepa_readability.probes.protocol import Evaluator
from jepa_readability.runtime.errors import require, require_choice, require_range

PENALTIES = tuple(10.0**power for power in range(-6, 4))
_ROUNDING = 1e-6  # Relative differences that float32 arithmetic alone can make.
_MOST_OUTPUTS = 4096
_STRONG_DIRECTIONS = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageProbe(Evaluator):
    """Scores a subclass's `predict`: R² for a number and accuracy for a class, with intervals.

    Attributes:
      events: the most examples to use.
      pooling: `mean` of the tokens, the `class` token, or their `grid` averaged to at most 4 × 4.
    """

    events: int = 12_000
    pooling: str = "mean"

    def __post_init__(self) -> None:
        require_choice("probe.pooling", self.pooling, POOLINGS)

    def predict(self, features: np.ndarray, factors: Factors, splits: Splits) -> Factors:
        """Each factor's predictions for `splits.test`, from features (examples, width)."""
        raise NotImplementedError(f"{type(self).__name__} must define predict.")

    def check(self, factors: Factors, rows: int) -> None:
        """Refuses these factors, or this many training rows, if they can't be probed."""

    def rows(self, model: Model, source: Source) -> list[dict]:
        probe_set = source.probe_set(self.events, self.plan)
        features = model.features(probe_set.inputs, self.pooling)
        return self.score(features, dict(probe_set.factors), probe_set.splits)

    def constant_rows(self, source: Source) -> list[dict]:
        return [row | {"collapsed": False} for row in self.rows(constant_model(), source)]

    def score(self, features: np.ndarray, factors: Factors, splits: Splits) -> list[dict]:
        """A row per factor. Features that are equal, to rounding, get the constant guess."""
        self.check(factors, len(features[splits.train]))
        collapsed = not _varies(features).any()
        predict = constant_guess if collapsed else self.predict
        # A user's probe may change its arguments, which the next probe shares.
        own = copy.deepcopy((features, factors)) if self.fingerprint else (features, factors)
        predictions = predict(*own, splits)
        return [
            {"target": name}
            | score(values[splits.test], predictions[name])._asdict()
            | {"metric": "accuracy" if is_class(values) else "r2", "collapsed": collapsed}
            for name, values in factors.items()
        ]


def score(truth: np.ndarray, prediction: np.ndarray) -> Score:
    """Accuracy, or R² = 1 − Σ (ŷ − y)² / Σ (y − ȳ)², with a 95% bootstrap interval over rows."""
    require(np.shape(prediction) == truth.shape, f"A probe must predict {len(truth)} test rows.")
    if not is_class(truth) and not np.ptp(truth):
        return Score(None)

    def value(rows: np.ndarray | slice) -> float:
        y, predicted = truth[rows], np.asarray(prediction)[rows]
        if is_class(truth):
            return float(np.mean(y == predicted))
        return float(1 - np.square(predicted - y).mean() / y.var()) if np.ptp(y) else np.nan

    return Score(value(slice(None)), *bootstrap(value, len(truth)).tolist())


def constant_guess(features: np.ndarray, factors: Factors, splits: Splits) -> Factors:
    """The train split's mean, or its commonest class."""
    train = {name: values[splits.train] for name, values in factors.items()}
    best = {k: np.bincount(y).argmax() if is_class(y) else y.mean() for k, y in train.items()}
    return {name: np.full(len(features[splits.test]), guess) for name, guess in best.items()}


def _varies(features: np.ndarray) -> np.ndarray:
    low, high = features.min(0), features.max(0)
    return high - low > _ROUNDING * np.maximum(np.abs(low), np.abs(high))


class Ridge(ImageProbe):
    """Minimises mean ‖x w − y‖² + λ ‖w‖², on standardised features and one-hot classes.

    Each factor takes the λ of `PENALTIES` with the least squared error on the validation split.
    """

    name: ClassVar[str] = "ridge"

    def check(self, factors: Factors, rows: int) -> None:
        outputs = sum(y.max() + 1 if is_class(y) else 1 for y in factors.values())
        require_range("The number of classes and numbers to probe", outputs, 1, _MOST_OUTPUTS)

    def predict(self, features: np.ndarray, factors: Factors, splits: Splits) -> Factors:
        x = _standardised(features, splits.train)
        targets = [np.eye(y.max() + 1)[y] if is_class(y) else y[:, None] for y in factors.values()]
        edges, y = np.cumsum([0, *(t.shape[1] for t in targets)]), np.hstack(targets)
        mean, spread = y[splits.train].mean(0), np.ptp(y, axis=0).clip(1e-300)
        queries = np.concatenate([x[splits.validation], x[splits.test]])
        fits = np.asarray(ridge(x[splits.train], (y[splits.train] - mean) / spread, queries))
        predictions = {}
        for name, own in zip(factors, map(slice, edges, edges[1:]), strict=True):
            best = _best_fit(fits[..., own] * spread[own] + mean[own], y[splits.validation, own])
            predictions[name] = best.argmax(1) if is_class(factors[name]) else best[:, 0]
        return predictions


def _standardised(features: np.ndarray, train: slice) -> np.ndarray:
    x = features[:, _varies(features[train])]
    x -= x[train].mean(0, np.float64).astype(x.dtype)
    x /= np.abs(x[train]).max(0)  # So that no square overflows or vanishes.
    x /= np.sqrt(np.einsum("ij,ij->j", x[train], x[train]) / len(x[train]))
    return x


def _best_fit(fits: np.ndarray, validation: np.ndarray) -> np.ndarray:
    """The test rows of the fit that does best on the validation rows, which come first."""
    errors = np.square(fits[:, : len(validation)] - validation).mean((1, 2))
    # A penalty too small for float32 can fail to factorise; it then never wins.
    return fits[np.nanargmin(errors), len(validation) :]


@jax.jit
def ridge(x: jax.Array, y: jax.Array, queries: jax.Array) -> jax.Array:
    """Predictions (penalties, queries, outputs), from centred x (rows, width) and y."""
    rows, width = x.shape
    with jax.default_matmul_precision("highest"):
        if width > rows:  # The dual problem is the smaller.
            axes = strongest_axes(x.T, _STRONG_DIRECTIONS)
            x, y = split_by_axes(x.T, axes).T, split_by_axes(y.T, axes).T
            gram, left, right = x @ x.T / rows, queries @ x.T / rows, y
        else:
            axes = strongest_axes(x, _STRONG_DIRECTIONS)
            x, queries = split_by_axes(x, axes), split_by_axes(queries, axes)
            gram, left, right = x.T @ x / rows, queries, x.T @ y / rows
        return jax.lax.map(lambda weights: left @ weights, solve(gram, right, PENALTIES))


@dataclasses.dataclass(frozen=True, kw_only=True)
class NearestNeighbours(ImageProbe):
    """The mean, or the commonest class, of the train split's nearest rows by cosine."""

    name: ClassVar[str] = "knn"
    neighbours: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("probe.neighbours", self.neighbours, 1, 1000)

    def check(self, factors: Factors, rows: int) -> None:
        require_range("probe.neighbours, on these data,", self.neighbours, 1, rows)

    def predict(self, features: np.ndarray, factors: Factors, splits: Splits) -> Factors:
        near = nearest_neighbours(features, splits.train, splits.test, self.neighbours)
        votes = {name: values[splits.train][near] for name, values in factors.items()}
        return {name: majority(y) if is_class(y) else y.mean(1) for name, y in votes.items()}


def strongest_axes(x: jax.Array, most: int) -> jax.Array:
    """Orthonormal columns (width, at most `most`) that span the strongest directions of x.

    A float32 Gram matrix rounds away the directions under about 1% of the features' size, unless
    the strongest ones are first moved into columns of their own. Trace at the highest precision.
    """
    draws = jax.random.normal(jax.random.key(0), (x.shape[1], min(*x.shape, most)))
    return jnp.linalg.qr(x.T @ (x @ draws))[0]


def split_by_axes(x: jax.Array, axes: jax.Array) -> jax.Array:
    """x's coordinates along `axes`, then its residual. Ridge's predictions don't change."""
    along = x @ axes
    return jnp.hstack([along, x - along @ axes.T])


def solve(gram: jax.Array, right: jax.Array, penalties: Sequence[float]) -> jax.Array:
    """(gram + λ I)⁻¹ right for each λ. One too small for float32 can give NaN."""

    def one(penalty: jax.Array) -> jax.Array:
        factor = jax.scipy.linalg.cho_factor(gram + penalty * jnp.eye(len(gram)), lower=True)
        return jax.scipy.linalg.cho_solve(factor, right)

    return jax.lax.map(one, jnp.array(penalties))
