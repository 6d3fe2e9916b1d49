"""Ridge regression on the four tokens around a particle, with one fit per bin of position."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from tqdm.auto import tqdm

from jepa_readability.models.transformer import normalise
from jepa_readability.probes.events import TARGETS, Truth
from jepa_readability.probes.score import Score, score
from jepa_readability.probes.tokens import blocks, check_shape

NOISE = (0.0, 0.01, 0.03, 0.1, 0.3)
PENALTIES = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0)
_BINS = 4  # Per side. A shower's core is about one cell wide, so one fit can't serve a whole patch.
_ROWS = 512


class LinearReading(NamedTuple):
    scores: dict[float, dict[str, Score]]  # By noise level, then by target.
    position_share: float  # Of the variance of normalised tokens.


class _Rows(NamedTuple):
    """A block of particles; padding has weight 0."""

    tokens: np.ndarray  # (rows, 4, width)
    event: np.ndarray  # (rows,)
    place: np.ndarray  # (rows, 4): token index, or −1 off the grid
    targets: np.ndarray  # (rows, targets)
    weight: np.ndarray  # (rows,)


class _Sums(NamedTuple):
    """Sufficient statistics of [features − shift, targets], for one noise level."""

    n: jax.Array
    shift: jax.Array
    first: jax.Array
    second: jax.Array


def linear_probe(tokens: np.ndarray, truth: Truth, noise: Sequence[float] = NOISE) -> LinearReading:
    """Test scores of `tokens` (events, tokens, width), which may be mapped from a file.

    At noise 0 the tokens are read as they are. At any other level σ they are normalised per token,
    and Gaussian noise of that size is added.
    """
    grid = check_shape(tokens.shape, len(truth.live))
    fit, select, test = truth.splits
    means, position_share = _position_means(tokens, fit.stop)
    levels = np.asarray(noise, np.float32)
    event, slot = np.nonzero(truth.live)
    place, bins = _neighbourhoods(truth.position[event, slot], grid)

    def features(particles: np.ndarray) -> Iterator[tuple[np.ndarray, _Rows, jax.Array]]:
        for start in range(0, len(particles), _ROWS):
            chosen = particles[start : start + _ROWS]
            i = np.resize(chosen, _ROWS)
            near = np.asarray(tokens[event[i, None], place[i]], np.float32)
            weight = np.arange(_ROWS) < len(chosen)
            rows = _Rows(near, event[i], place[i], truth.targets[event[i], slot[i]], weight)
            yield chosen, rows, _features(rows, means, levels)

    held_out = truth.targets[fit.stop :]
    guesses = np.zeros((len(levels), len(PENALTIES), *held_out.shape), np.float32)
    for number in tqdm(np.unique(bins[event < fit.stop]), "linear probe", leave=False, delay=5):
        sums = None
        for _, rows, x in features(np.flatnonzero((bins == number) & (event < fit.stop))):
            sums = _accumulate(sums, x, rows.targets, rows.weight)
        model = _solve(sums)
        for i, _, x in features(np.flatnonzero((bins == number) & (event >= fit.stop))):
            guesses[:, :, event[i] - fit.stop, slot[i]] = np.asarray(_predict(model, x))[
                :, :, : len(i)
            ]

    scores = {}
    selecting = select.stop - select.start
    for level, guess in zip(noise, guesses, strict=True):
        errors = np.abs(guess[:, :selecting] - truth.targets[select])[:, truth.live[select]]
        # A penalty too small for float32 can fail to factorise; it then never wins.
        best = np.nanargmin(np.median(errors, axis=1), axis=0)
        chosen = np.stack([guess[b, selecting:, :, t] for t, b in enumerate(best)], axis=-1)
        found = score(truth.targets[test], chosen, truth.live[test])
        scores[float(level)] = dict(zip(TARGETS, found, strict=True))
    return LinearReading(scores, position_share)


def _neighbourhoods(position: np.ndarray, grid: int) -> tuple[np.ndarray, np.ndarray]:
    """The 2 × 2 tokens whose centres surround each position, and its bin within their square."""
    corner, within = np.divmod((position.astype(np.float64) + 1) / 2 * grid - 0.5, 1)
    cell = corner.astype(np.int32)[:, None] + np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    on_grid = ((cell >= 0) & (cell < grid)).all(-1)
    bins = np.minimum(within * _BINS, _BINS - 1).astype(np.int32)
    return np.where(on_grid, cell @ [grid, 1], -1).astype(np.int32), bins @ [_BINS, 1]


@jax.jit
def _block_sums(block: jax.Array, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    both = jnp.stack([block, normalise(block)]) * weight[:, None, None]
    return both.sum(1), jnp.square(both[1]).sum((0, 2))


def _position_means(tokens: np.ndarray, fitted: int) -> tuple[np.ndarray, float]:
    """Each position's mean token on the fit set, plain and normalised, and the latter's share."""
    total, squares, seen = np.zeros((2, *tokens.shape[1:])), 0.0, 0
    for block in blocks(tokens):  # All events, so that all are checked.
        sums, power = _block_sums(block, np.arange(seen, seen + len(block)) < fitted)
        total += np.asarray(sums)
        squares += np.asarray(power, np.float64).mean()
        seen += len(block)
    means = total / fitted
    variance = squares / fitted - np.square(means[1].mean(0)).sum()
    share = means[1].var(0).sum() / variance if variance > 1e-6 else 0.0
    return means.astype(np.float32), float(min(share, 1))


@jax.jit
def _features(rows: _Rows, means: jax.Array, levels: jax.Array) -> jax.Array:
    """(levels, rows, 4 · width). A token has the same noise in every particle that it serves."""

    def noise(event: ArrayLike, place: ArrayLike) -> jax.Array:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), event), place)
        return jax.random.normal(key, rows.tokens.shape[-1:])

    sigma = levels[:, None, None, None]
    draws = jax.vmap(jax.vmap(noise, (None, 0)))(rows.event, rows.place)
    noisy = normalise(rows.tokens) - means[1, rows.place] + sigma * draws  # type: ignore[arg-type]
    x = jnp.where(sigma > 0, noisy, rows.tokens - means[0, rows.place])
    return (x * (rows.place >= 0)[..., None]).reshape(*x.shape[:2], -1)


@functools.partial(jax.jit, donate_argnums=0)
def _accumulate(sums: _Sums | None, x: jax.Array, targets: jax.Array, weight: jax.Array) -> _Sums:
    def add(sums: _Sums | None, x: jax.Array) -> _Sums:
        rows = jnp.concatenate([x, targets], axis=1)
        # Centring on the first block keeps a large mean from swamping faint directions.
        shift = rows.mean(0) if sums is None else sums.shift
        rows = (rows - shift) * weight[:, None]
        n, first, second = weight.sum(), rows.sum(0), jnp.matmul(rows.T, rows, precision="highest")
        if sums is None:
            return _Sums(n, shift, first, second)
        return _Sums(sums.n + n, shift, sums.first + first, sums.second + second)

    return jax.vmap(add)(sums, x)


@jax.jit
def _solve(sums: _Sums) -> tuple[jax.Array, jax.Array]:
    """Per level, means (features + targets) and coefficients (penalties, features, targets)."""

    def level(sums: _Sums) -> tuple[jax.Array, jax.Array]:
        mean = sums.first / sums.n
        covariance = sums.second / sums.n - jnp.outer(mean, mean)
        d = len(mean) - len(TARGETS)
        variance = jnp.diag(covariance)[:d]
        scale = jnp.where(variance > 1e-30, jax.lax.rsqrt(variance), 0)[:, None]
        gram, cross = covariance[:d, :d] * scale * scale.T, covariance[:d, d:] * scale

        def ridge(penalty: jax.Array) -> jax.Array:
            factor = jax.scipy.linalg.cho_factor(gram + penalty * jnp.eye(d), lower=True)
            return scale * jax.scipy.linalg.cho_solve(factor, cross)

        return sums.shift + mean, jax.lax.map(ridge, jnp.array(PENALTIES))

    with jax.default_matmul_precision("highest"):
        return jax.lax.map(level, sums)


@jax.jit
def _predict(model: tuple[jax.Array, jax.Array], x: jax.Array) -> jax.Array:
    """(levels, penalties, rows, targets)."""
    mean, coefficients = model
    d = x.shape[-1]
    guess = jnp.einsum("lrd,lpdt->lprt", x - mean[:, None, :d], coefficients, precision="highest")
    return guess + mean[:, None, None, d:]
