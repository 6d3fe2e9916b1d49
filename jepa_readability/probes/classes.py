"""From a ridge regression on one-hot targets to classes. Both ways keep the probe linear.

Taking the greatest output would mask a class that lies between others.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jepa_readability.probes.regression import Fit, padded

_MOST_STEPS = 100
_PATIENCE = 8


def discriminant(fit: Fit, penalty: float, outputs: np.ndarray) -> np.ndarray:
    """Each class's log likelihood (rows, classes), given the regression's `outputs`.

    This is linear discriminant analysis, with the penalty added to the covariance within classes
    (Hastie, Buja and Tibshirani, 1995). A class that the fit never saw gets −∞.
    """
    seen = fit.mean > 0
    shares = fit.mean[seen]
    between = (fit.covariances.T @ fit.weights(penalty))[np.ix_(seen, seen)]
    inverse = np.linalg.inv(np.diag(shares) - between)
    likelihoods = np.full(outputs.shape, -np.inf)
    offsets = (inverse * between).sum(1) / shares / 2
    likelihoods[:, seen] = (outputs[:, seen] - shares) @ inverse - offsets
    return likelihoods


def sharpness(likelihoods: np.ndarray, truth: np.ndarray, prior: np.ndarray) -> float:
    """The factor under which held-out `likelihoods`, with the log `prior`, best predict the truth.

    The penalty distorts their scale, and so their weight against the prior.
    """
    from scipy import optimize  # It is slow to import.

    seen = np.isfinite(prior)
    rows = seen[truth]
    if not rows.any():
        return 1
    scores, own = likelihoods[np.ix_(rows, seen)], (np.cumsum(seen) - 1)[truth[rows]]
    unit = scores.std(1).mean() or 1

    def loss(power: float) -> float:
        logits = np.exp(power) / unit * scores + prior[seen]
        return float(np.mean(special.logsumexp(logits, 1) - logits[np.arange(len(own)), own]))

    best = optimize.minimize_scalar(loss, bounds=(-5, 7), options={"xatol": 0.05})
    return float(np.exp(best.x) / unit)


class Refit(NamedTuple):
    weights: np.ndarray  # (directions, classes)
    held_out: np.ndarray  # (rows, classes), each from the fit that validates on that row.


def refit_to_residuals(
    z: np.ndarray, y: np.ndarray, classes: int, fitted: Sequence, validating: Sequence
) -> Refit:
    """Regresses what a softmax leaves unexplained, again and again, while validation gains.

    On whitened features `z`, each step is a ridge regression, and the steps lead towards logistic
    regression (Agarwal et al., 2014). `fitted` has a mask of rows for each fit. The first fit is
    the result, and the others choose its number of steps, each on its mask in `validating`.
    """
    masks = (padded(np.transpose(x).astype("f")).T for x in (fitted, validating))
    weights, held_out = _descend(padded(z), padded(np.eye(classes, dtype="f")[y]), *masks)
    return Refit(np.asarray(weights), np.asarray(held_out)[: len(y)])


class _Descent(NamedTuple):
    """Arrays have the fits first, and the classes second."""

    step: jax.Array
    weights: jax.Array
    logits: jax.Array
    gradient: jax.Array
    direction: jax.Array
    best_step: jax.Array
    best_loss: jax.Array
    best: tuple[jax.Array, jax.Array]


@jax.jit
def _descend(
    z: jax.Array, y: jax.Array, fitted: jax.Array, validating: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Conjugate gradients (Polak and Ribière), with a Newton step along each direction."""
    y, row_weights = y.T, (fitted / fitted.sum(1, keepdims=True))[:, None]

    def dot(a: jax.Array, b: jax.Array) -> jax.Array:
        return (a * b).sum((1, 2), keepdims=True)

    def advance(old: _Descent) -> _Descent:
        chances = jax.nn.softmax(old.logits, 1)
        gradient = (row_weights * (y - chances)) @ z
        turn = dot(gradient, gradient - old.gradient) / (dot(old.gradient, old.gradient) + 1e-30)
        direction = gradient + turn.clip(0, 2) * old.direction
        change = direction @ z.T
        centred = change - (chances * change).sum(1, keepdims=True)
        length = dot(gradient, direction) / (dot(row_weights * chances, centred**2) + 1e-30)
        weights, logits = old.weights + length * direction, old.logits + length * change

        held_out = (validating[:, None] * logits[1:]).sum(0)
        loss = (validating.sum(0) * jnp.square(jax.nn.softmax(held_out, 0) - y)).sum()
        now = old.step + 1, loss, (weights[0].T, held_out.T)
        before = old.best_step, old.best_loss, old.best
        best = jax.tree.map(lambda a, b: jnp.where(loss < old.best_loss, a, b), now, before)
        return _Descent(old.step + 1, weights, logits, gradient, direction, *best)

    def goes_on(descent: _Descent) -> jax.Array:
        return (descent.step < _MOST_STEPS) & (descent.step < descent.best_step + _PATIENCE)

    weights, logits = (jnp.zeros((len(fitted), len(y), size)) for size in z.shape[::-1])
    zero, best = jnp.array(0), (weights[0].T, logits[0].T)
    first = _Descent(zero, weights, logits, weights, weights, zero, jnp.array(jnp.inf), best)
    with jax.default_matmul_precision("highest"):
        return jax.lax.while_loop(goes_on, advance, first).best
