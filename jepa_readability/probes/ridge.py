"""Jit-compiled ridge regression, which keeps faint directions in float32."""

from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jepa_readability.data.factors import Factors, is_class, is_uneven
from jepa_readability.data.statistics import Splits, class_weights
from jepa_readability.probes.metrics import Prediction
from jepa_readability.probes.per_image import ImageProbe, varies
from jepa_readability.runtime.errors import require_range

PENALTIES = tuple(10.0**power for power in range(-6, 4))
_MOST_OUTPUTS = 4096
_STRONG_DIRECTIONS = 256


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
        x = standardised(features, splits.train)
        fits = _fits(x, list(factors.values()), splits)
        predictions = {}
        for (name, y), fit in zip(factors.items(), fits, strict=True):
            if is_class(y):
                balanced = _fits(x, [y], splits, balance=True)[0] if is_uneven(y) else fit
                predictions[name] = Prediction(fit.argmax(1), balanced)
            else:
                predictions[name] = Prediction(fit[:, 0])
        return predictions


def standardised(features: np.ndarray, train: slice) -> np.ndarray:
    """By the training rows, without the columns that are constant there."""
    x = features[:, varies(features[train])]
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
    y = np.hstack(targets)
    train_weights = class_weights(factors[0][train]) if balance else None
    validation_weights = class_weights(factors[0][validation]) if balance else None

    mean = np.average(y[train], 0, train_weights)
    spread = np.ptp(y[train], axis=0).clip(1e-300)
    inputs = x[train]
    outputs = (y[train] - mean) / spread
    queries = np.concatenate([x[validation], x[test]])
    if train_weights is not None:
        centre = np.average(inputs, 0, train_weights).astype(x.dtype)
        root = np.sqrt(train_weights)[:, None]
        inputs = (inputs - centre) * root.astype(x.dtype)
        outputs = outputs * root
        queries = queries - centre
    fits = np.asarray(ridge(inputs, outputs, queries))

    validating = len(y[validation])
    edges = np.cumsum([0, *(target.shape[1] for target in targets)])
    best = []
    for own in map(slice, edges, edges[1:]):
        fit = fits[..., own] * spread[own] + mean[own]
        squares = np.square(fit[:, :validating] - y[validation, own]).mean(2)
        errors = np.average(squares, 1, validation_weights)
        # A penalty too small for float32 can fail to factorise; it then never wins.
        best.append(fit[np.nanargmin(errors), validating:])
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
