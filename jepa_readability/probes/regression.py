"""Jit-compiled ridge regression, for every penalty from one eigendecomposition.

It works in float64, since a float32 Gram matrix rounds away the directions under about 1% of the
features' size. Rows are padded to a few sizes, so that folds share their compiled programs.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

PENALTIES = 10 ** np.arange(-8, 3.1, 0.5)
_ROUNDING = 1e-6  # Relative differences that float32 arithmetic alone can make.
_BLOCK = 4096  # Rows.
_ALIKE = 1.01  # Columns whose spreads are within this factor are standardised already.


class Fit(NamedTuple):
    """Minimises mean ‖x w − y‖² + λ ‖w‖², on centred and scaled features, for any λ."""

    centre: np.ndarray
    axes: np.ndarray  # (width, directions), from centred features to principal components.
    variances: np.ndarray  # Of those components.
    covariances: np.ndarray  # (directions, outputs), with the targets.
    mean: np.ndarray  # Of the targets.

    def components(self, x: np.ndarray) -> np.ndarray:
        return np.concatenate([(block - self.centre) @ self.axes for block in _blocks(x)])

    def of_outputs(self, outputs: slice) -> "Fit":
        return self._replace(covariances=self.covariances[:, outputs], mean=self.mean[outputs])

    def weights(self, penalty: float) -> np.ndarray:
        """Of the components."""
        return self.covariances / (self.variances + penalty)[:, None]

    def predict(self, x: np.ndarray, penalty: float) -> np.ndarray:
        weights = self.axes @ self.weights(penalty)
        return np.concatenate([(block - self.centre) @ weights for block in _blocks(x)]) + self.mean


class HeldOut(NamedTuple):
    """Rows to judge a fit by. If they are among its `fitted` rows, each is left out in turn."""

    fit: Fit
    components: np.ndarray
    targets: np.ndarray
    fitted: int = 0

    def moments(self) -> np.ndarray:
        """(3, penalties, outputs): the sums of y², y ŷ and ŷ², each about the fitted rows' mean."""
        fit = self.fit
        rows = padded(self.components), padded(self.targets - fit.mean)
        with _in_float64():
            return np.asarray(_moments(*rows, fit.variances, fit.covariances, self._share))

    def predictions(self, outputs: slice, penalty: float) -> np.ndarray:
        fit = self.fit.of_outputs(outputs)
        z, y = self.components, self.targets[:, outputs] - fit.mean
        _, guess = _held_out(z, y, fit.variances, fit.covariances, self._share, penalty)
        return guess + fit.mean

    @property
    def _share(self) -> float:
        return 1 / self.fitted if self.fitted > 1 else 0.0


def _held_out(z: Any, y: Any, variances: Any, covariances: Any, share: Any, penalty: Any) -> Any:
    """The truth and the prediction, about the mean of the other rows. Of NumPy's or JAX's arrays.

    Leaving out a row, which is this `share` of a fit, divides its residual by 1 − its leverage.
    """
    shrunk = 1 / (variances + penalty)
    leverage = share * (1 + z**2 @ shrunk)
    residuals = (y - z @ (covariances * shrunk[:, None])) / (1 - leverage).clip(1e-14)[:, None]
    return y / (1 - share), y / (1 - share) - residuals


@jax.jit
def _moments(
    z: jax.Array, y: jax.Array, variances: jax.Array, covariances: jax.Array, share: float
) -> jax.Array:
    def under(penalty: jax.Array) -> jax.Array:
        truth, guess = _held_out(z, y, variances, covariances, share, penalty)
        return jnp.stack([(truth**2).sum(0), (truth * guess).sum(0), (guess**2).sum(0)])

    return jax.lax.map(under, PENALTIES).swapaxes(0, 1)


def varies(features: np.ndarray) -> np.ndarray:
    """Which columns differ between rows by more than rounding."""
    low, high = features.min(0), features.max(0)
    return high - low > _ROUNDING * np.maximum(np.abs(low), np.abs(high))


def standardising(features: np.ndarray, train: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and one over its spread, from the `train` rows of the `features`.

    A constant column gets 0. One that is nearly silent in training, as after a ReLU, would blow up
    where it fires, so no single row may come out longer than the whole training column.
    """
    centre = train.mean(0, np.float64)
    squares = sum(np.square(block - centre).sum(0) for block in _blocks(train))
    farthest = np.maximum(features.max(0) - centre, centre - features.min(0))
    spread = np.sqrt(np.maximum(squares, farthest**2) / len(train))
    return centre, np.divide(1, spread, np.zeros_like(spread), where=varies(train))


def scalings(features: np.ndarray, train: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """The centre, and factors that standardise the columns or else keep their proportions."""
    centre, standard = standardising(features, train)
    spreads = 1 / standard[standard > 0]
    if not len(spreads) or spreads.max() < _ALIKE * spreads.min():
        return centre, [standard]
    return centre, [standard, (standard > 0) / np.sqrt(np.mean(spreads**2))]


def regress(
    x: np.ndarray, y: sparse.csr_array, centre: np.ndarray, scales: list[np.ndarray]
) -> list[Fit]:
    """A fit to the targets y (rows, outputs) for each of the `scales` of x (rows, width)."""
    rows, width = x.shape
    mean, covariances, gram = y.mean(0), np.zeros((y.shape[1], width)), 0
    with _in_float64():
        for start, block in zip(range(0, rows, _BLOCK), _blocks(x), strict=True):
            block = block - centre
            covariances += y[start : start + _BLOCK].T @ block / rows
            if width <= rows:
                gram += _gram(padded(block))
        if width <= rows:
            spectra = [_by_columns(gram, scale) for scale in scales]
        else:  # The dual problem is the smaller.
            spectra = [_by_rows(padded(x - centre), scale) for scale in scales]
    fits = []
    for squares, axes in jax.device_get(spectra):
        fits.append(Fit(centre, axes, squares / rows, axes.T @ covariances.T, mean))
    return fits


@jax.jit
def _gram(x: jax.Array) -> jax.Array:
    return x.T @ x


@jax.jit
def _by_columns(gram: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    squares, axes = jnp.linalg.eigh(gram * scale * scale[:, None], symmetrize_input=False)
    return squares.clip(0), axes * scale[:, None]


@jax.jit
def _by_rows(x: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    x = x * scale
    squares, vectors = jnp.linalg.eigh(x @ x.T, symmetrize_input=False)
    lengths = jnp.where(squares > 1e-13 * squares[-1], jnp.sqrt(squares), jnp.inf)
    return squares.clip(0), x.T @ (vectors / lengths) * scale[:, None]


def _blocks(x: np.ndarray) -> Iterator[np.ndarray]:
    return (x[start : start + _BLOCK] for start in range(0, len(x), _BLOCK))


def padded(x: np.ndarray) -> np.ndarray:
    """With rows of zeros, which add at most an eighth."""
    step = max(2 ** (len(x).bit_length() - 4), 32)
    return np.pad(x, [(0, -len(x) % step), *[(0, 0)] * (x.ndim - 1)])


@contextlib.contextmanager
def _in_float64() -> Iterator[None]:
    """A TPU has no float64, so its host does the work."""
    is_tpu = jax.default_backend() == "tpu"
    host = jax.default_device(jax.devices("cpu")[0]) if is_tpu else contextlib.nullcontext()
    with jax.enable_x64(True), host:
        yield
