"""Probes of one vector per image: ridge regression, and nearest neighbours."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jepa_readability.data.factors import Factors, is_class, is_known, is_uneven
from jepa_readability.data.source import Source
from jepa_readability.data.statistics import (
    Splits,
    class_weights,
    nearest_neighbours,
    vote,
)
from jepa_readability.encoders.model import Model, constant_model
from jepa_readability.encoders.tokens import POOLINGS, UNPOOLED
from jepa_readability.probes.metrics import Prediction, merit, scores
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
      events: the most examples to use, apart from a test split of your own.
      pooling: how tokens become one vector, of `POOLINGS`. With `auto` the validation split
        chooses, for each factor.
    """

    events: int = 12_000
    pooling: str = "auto"

    def __post_init__(self) -> None:
        require_choice("probe.pooling", self.pooling, POOLINGS)

    def predict(self, features: np.ndarray, factors: Factors, splits: Splits) -> Mapping[str, Any]:
        """Each factor's predictions for `splits.test`, from features (examples, width)."""
        raise NotImplementedError(f"{type(self).__name__} must define predict.")

    def check(self, factors: Factors, rows: int) -> None:
        """Refuses these factors, or this many training rows, if they can't be probed."""

    def rows(self, model: Model, source: Source) -> list[dict]:
        inputs, factors, splits, _, groups = source.probe_set(self.events, self.plan)
        return self.score(model.pooled(inputs, self.pooling), dict(factors), splits, groups)

    def constant_rows(self, source: Source) -> list[dict]:
        return [row | {"collapsed": False} for row in self.rows(constant_model(), source)]

    def score(
        self,
        features: np.ndarray | Mapping[str, np.ndarray],
        factors: Factors,
        splits: Splits,
        groups: np.ndarray | None = None,
    ) -> list[dict]:
        """A row per factor and metric, from one matrix or the best of several poolings."""
        pooled = features if isinstance(features, Mapping) else {UNPOOLED: features}
        collapsed, rows = not any(_varies(x).any() for x in pooled.values()), {}
        for some, own in _by_known_rows(factors, splits):
            for name, (pooling, prediction) in self._best(pooled, some, own).items():
                y, known = factors[name], is_known(factors[name])
                found = scores(
                    y[own.test], prediction, None if groups is None else groups[own.test]
                )
                about = {"pooling": pooling, "uneven": is_uneven(y), "missing": int(np.sum(~known))}
                rows[name] = [
                    {"target": name, **score._asdict(), "metric": metric, "collapsed": collapsed}
                    | about
                    for metric, score in found.items()
                ]
        return [row for name in factors for row in rows[name]]

    def _best(
        self, pooled: Mapping[str, np.ndarray], factors: Factors, splits: Splits
    ) -> dict[str, tuple[str, Prediction]]:
        """By factor, the pooling that does best in validation, and its test predictions."""
        numbers = np.arange(len(next(iter(factors.values()))))
        self.check(factors, len(numbers[splits.train]))
        if len(pooled) == 1:
            ((pooling, x),) = pooled.items()
            return {k: (pooling, p) for k, p in self._predictions(x, factors, splits).items()}
        validation = numbers[splits.validation]
        both = splits._replace(test=np.concatenate([validation, numbers[splits.test]]))
        tried = {pooling: self._predictions(x, factors, both) for pooling, x in pooled.items()}
        best = {}
        for name, y in factors.items():
            seen = (found[name].take(slice(len(validation))) for found in tried.values())
            pooling = list(tried)[np.argmax([merit(y[validation], p, is_uneven(y)) for p in seen])]
            best[name] = pooling, tried[pooling][name].take(slice(len(validation), None))
        return best

    def _predictions(
        self, x: np.ndarray, factors: Factors, splits: Splits
    ) -> dict[str, Prediction]:
        """Features that are equal, to rounding, get the constant guess."""
        predict = self.predict if _varies(x[splits.train]).any() else constant_guess
        # A user's probe may change its arguments, which the next probe shares.
        found = predict(
            *(copy.deepcopy((x, factors)) if self.fingerprint else (x, factors)), splits
        )
        predictions = {}
        for name, y in factors.items():
            own, count = found[name], len(y[splits.test])
            predictions[name] = own if isinstance(own, Prediction) else Prediction(np.asarray(own))
            whole = predictions[name].plain.shape == (count,)
            require(whole, f"A probe must predict {count} test rows.")
        return predictions


def _by_known_rows(factors: Factors, splits: Splits) -> Iterator[tuple[Factors, Splits]]:
    """The factors that have values in the same rows, each time with the splits of those rows."""
    alike: dict[bytes, Factors] = {}
    for name, y in factors.items():
        alike.setdefault(is_known(y).tobytes(), {})[name] = y
    for some in alike.values():
        name, known = next((name, is_known(y)) for name, y in some.items())
        own = Splits(*(np.arange(len(known))[split][known[split]] for split in splits))
        require(
            all(map(len, own)),
            f"The factor {name} has too few values for each split to get some. Leave it out of "
            "--config.data.factors.",
        )
        yield some, splits if known.all() else own


def constant_guess(features: np.ndarray, factors: Factors, splits: Splits) -> dict[str, Prediction]:
    """The train split's mean, or its commonest class."""
    count, guesses = len(features[splits.test]), {}
    for name, y in factors.items():
        best = np.bincount(y[splits.train]).argmax() if is_class(y) else y[splits.train].mean()
        ties = np.zeros((count, y.max() + 1)) if is_class(y) else None
        guesses[name] = Prediction(np.full(count, best), ties)
    return guesses


def _varies(features: np.ndarray) -> np.ndarray:
    low, high = features.min(0), features.max(0)
    return high - low > _ROUNDING * np.maximum(np.abs(low), np.abs(high))


class Ridge(ImageProbe):
    """Minimises mean ‖x w − y‖² + λ ‖w‖², on standardised features and one-hot classes.

    Each factor takes the λ of `PENALTIES` with the least squared error on the validation split.
    For balanced accuracy and AUC, uneven classes are fitted again with equal weight for each.
    """

    name: ClassVar[str] = "ridge"

    def check(self, factors: Factors, rows: int) -> None:
        outputs = sum(y.max() + 1 if is_class(y) else 1 for y in factors.values())
        require_range("The number of classes and numbers to probe", outputs, 1, _MOST_OUTPUTS)

    def predict(
        self, features: np.ndarray, factors: Factors, splits: Splits
    ) -> dict[str, Prediction]:
        x, predictions = _standardised(features, splits.train), {}
        for (name, y), fit in zip(
            factors.items(), _fits(x, list(factors.values()), splits), strict=True
        ):
            if not is_class(y):
                predictions[name] = Prediction(fit[:, 0])
            else:
                balanced = _fits(x, [y], splits, balance=True)[0] if is_uneven(y) else fit
                predictions[name] = Prediction(fit.argmax(1), balanced)
        return predictions


def _standardised(features: np.ndarray, train: slice) -> np.ndarray:
    x = features[:, _varies(features[train])]
    x -= x[train].mean(0, np.float64).astype(x.dtype)
    x /= np.abs(x[train]).max(0)  # So that no square overflows or vanishes.
    x /= np.sqrt(np.einsum("ij,ij->j", x[train], x[train]) / len(x[train]))
    return x


def _fits(
    x: np.ndarray, factors: list[np.ndarray], splits: Splits, balance: bool = False
) -> list[np.ndarray]:
    """Each factor's outputs on the test rows, under the penalty that does best in validation."""
    train, validation, test = splits
    targets = [np.eye(y.max() + 1)[y] if is_class(y) else y[:, None] for y in factors]
    edges, y = np.cumsum([0, *(t.shape[1] for t in targets)]), np.hstack(targets)
    weights, judged = (
        class_weights(factors[0][s]) if balance else None for s in (train, validation)
    )
    mean, spread = np.average(y[train], 0, weights), np.ptp(y[train], axis=0).clip(1e-300)
    inputs, outputs, queries = (
        x[train],
        (y[train] - mean) / spread,
        np.concatenate([x[validation], x[test]]),
    )
    if weights is not None:
        centre, root = np.average(inputs, 0, weights).astype(x.dtype), np.sqrt(weights)[:, None]
        inputs, outputs, queries = (
            (inputs - centre) * root.astype(x.dtype),
            outputs * root,
            queries - centre,
        )
    fits, count, best = np.asarray(ridge(inputs, outputs, queries)), len(y[validation]), []
    for own in map(slice, edges, edges[1:]):
        fit = fits[..., own] * spread[own] + mean[own]
        errors = np.average(np.square(fit[:, :count] - y[validation, own]).mean(2), 1, judged)
        # A penalty too small for float32 can fail to factorise; it then never wins.
        best.append(fit[np.nanargmin(errors), count:])
    return best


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
    """The mean or the vote of the nearest training rows, weighted by exp(cosine / 0.07)."""

    name: ClassVar[str] = "knn"
    neighbours: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("probe.neighbours", self.neighbours, 1, 1000)

    def check(self, factors: Factors, rows: int) -> None:
        require_range("probe.neighbours, on these data,", self.neighbours, 1, rows)

    def predict(
        self, features: np.ndarray, factors: Factors, splits: Splits
    ) -> dict[str, Prediction]:
        near, weights = nearest_neighbours(features, splits.train, splits.test, self.neighbours)
        predictions = {}
        for name, y in factors.items():
            known = y[splits.train]
            if is_class(y):
                shares = vote(near, weights, known, y.max() + 1)
                predictions[name] = Prediction.of_shares(shares, known)
            else:
                predictions[name] = Prediction(
                    (weights * known[near]).sum(1) / weights.sum(1, float)
                )
        return predictions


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
