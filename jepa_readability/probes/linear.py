"""Ridge regression on the four tokens around a particle, with one fit per bin of position."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg  # noqa: F401  # Loads the LAPACK that JAX calls, so that it can be limited.
from jax.typing import ArrayLike
from threadpoolctl import threadpool_limits
from tqdm.auto import tqdm

from jepa_readability.data.showers import TARGETS
from jepa_readability.data.source import Labels
from jepa_readability.encoders.tokens import LARGEST_VALUE, check_shape, checked, spans
from jepa_readability.models.transformer import normalise
from jepa_readability.probes.score import Score, median_error, scores_by_target
from jepa_readability.runtime.devices import on_threads

NOISE = (0.0, 0.01, 0.03, 0.1, 0.3)
PENALTIES = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0)
_BINS = 4  # Per side. A shower's core is about one cell wide, so one fit can't serve a whole patch.
_EPSILON = 1e-5
_ROWS = 1024

Levels = tuple[float | None, ...]  # Noise on normalised tokens, or None for tokens as they are.


class LinearResult(NamedTuple):
    scores: dict[float, dict[str, Score]]  # By noise level, then by target.
    position_share: float  # Of the variance of normalised tokens.
    curve: dict[float, dict[str, Score]]  # The same, but normalised at noise 0 too.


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


def linear_probe(
    tokens: np.ndarray, labels: Labels, noise: Sequence[float] = NOISE
) -> LinearResult:
    """Test scores of `tokens` (events, tokens, width), which may be mapped from a file.

    At noise 0 the tokens are read as they are. At any other level σ they are normalised per token,
    and Gaussian noise of that size is added. Normalising changes a score by itself, so the effect
    of noise is to be read from `curve`, which is empty if no level is above 0.
    """
    grid = check_shape(tokens.shape, len(labels.mask))
    train, validation, test = labels.splits
    means, position_share = _position_means(tokens, train.stop)
    levels = _levels(noise)
    event, slot = np.nonzero(labels.mask)
    place, bins = _neighbourhoods(labels.position[event, slot], grid)

    def batches(particles: np.ndarray) -> Iterator[tuple[np.ndarray, _Rows]]:
        for start in range(0, len(particles), _ROWS):
            chosen = particles[start : start + _ROWS]
            i = np.resize(chosen, _ROWS)
            near = np.asarray(tokens[event[i, None], place[i]], np.float32)
            weight = np.arange(_ROWS) < len(chosen)
            rows = _Rows(near, event[i], place[i], labels.targets[event[i], slot[i]], weight)
            yield chosen, rows

    held_out = labels.targets[train.stop :]
    predictions = np.zeros((len(levels), len(PENALTIES), *held_out.shape), np.float32)

    def fit_bin(number: int) -> None:
        sums, placed = _no_sums(len(levels), tokens.shape[-1]), jnp.asarray(means)
        for _, rows in batches(np.flatnonzero((bins == number) & (event < train.stop))):
            # Waiting keeps blocks from piling up in memory.
            sums = _accumulate(levels, jax.block_until_ready(sums), rows, placed)
        model = _solve(sums)
        for i, rows in batches(np.flatnonzero((bins == number) & (event >= train.stop))):
            predicted = np.asarray(_predict(levels, model, rows, placed))
            predictions[:, :, event[i] - train.stop, slot[i]] = predicted[:, :, : len(i)]

    used = np.unique(bins[event < train.stop]).tolist()
    # The bins already share out the cores, and LAPACK's own threads would spin beside them.
    with threadpool_limits(1, "blas"):
        list(tqdm(on_threads(fit_bin, used), "linear probe", len(used), leave=False, delay=5))

    scores = {}
    validating = validation.stop - validation.start
    for level, predicted in zip(levels, predictions, strict=True):
        # A penalty too small for float32 can fail to factorise; it then never wins.
        best = np.nanargmin(median_error(predicted[:, :validating], labels, validation), axis=0)
        chosen = np.stack([predicted[b, validating:, :, t] for t, b in enumerate(best)], axis=-1)
        scores[level] = scores_by_target(chosen, labels, test)
    curve = {level: by_target for level, by_target in scores.items() if level is not None}
    return LinearResult({float(n): scores[n or None] for n in noise}, position_share, curve)


def _levels(noise: Sequence[float]) -> Levels:
    plain = (None,) if 0 in noise else ()
    return (*plain, *map(float, noise)) if any(noise) else plain


def _neighbourhoods(position: np.ndarray, grid: int) -> tuple[np.ndarray, np.ndarray]:
    """The 2 × 2 tokens whose centres surround each position, and its bin within their square."""
    corner, within = np.divmod((position.astype(np.float64) + 1) / 2 * grid - 0.5, 1)
    cell = corner.astype(np.int32)[:, None] + np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    on_grid = ((cell >= 0) & (cell < grid)).all(-1)
    bins = np.minimum(within * _BINS, _BINS - 1).astype(np.int32)
    return np.where(on_grid, cell @ [grid, 1], -1).astype(np.int32), bins @ [_BINS, 1]


@jax.jit
def _block_sums(block: jax.Array, weight: jax.Array) -> tuple[jax.Array, ...]:
    """The first event and sums about it, plain and normalised; power; and if all is in range."""
    # Sums about zero would lose a faint direction beside a large mean.
    first = block[0], normalise(block[0], _EPSILON)

    # An event at a time, which stays in a CPU's cache.
    def add(sums: list, event: tuple) -> tuple:
        x, weight = event
        mean = x.mean(-1, keepdims=True)
        variance = jnp.square(x - mean).mean(-1, keepdims=True)
        both = x, (x - mean) * jax.lax.rsqrt(variance + _EPSILON)
        return [sums[i] + (both[i] - first[i]) * weight for i in (0, 1)], (mean, variance)

    moments: tuple[jax.Array, jax.Array]
    sums, moments = jax.lax.scan(add, [jnp.zeros(block.shape[1:])] * 2, (block, weight))
    mean, variance = moments
    power = (variance / (variance + _EPSILON)).mean((1, 2)) * weight * block.shape[-1]
    bound = jnp.abs(mean) + jnp.sqrt(variance * block.shape[-1])
    return jnp.stack(first), jnp.stack(sums), power.sum(), (bound < LARGEST_VALUE).all()


def _position_means(tokens: np.ndarray, train_size: int) -> tuple[np.ndarray, float]:
    """Each position's mean token in training, plain and normalised, and the latter's share."""

    def sums(span: slice) -> tuple:
        with np.errstate(over="ignore"):
            block = np.asarray(tokens[span], np.float32)
        weight = span.start + np.arange(len(block)) < train_size
        first, part, power, usable = jax.device_get(_block_sums(block, weight))
        if not usable:
            checked(tokens, span)
        return first.astype(np.float64) * weight.sum() + part, power

    total, squares = np.zeros((2, *tokens.shape[1:])), 0.0
    for part, power in on_threads(sums, spans(tokens)):  # All events, so that all are checked.
        total += part
        squares += float(power)
    means = total / train_size
    variance = squares / train_size - np.square(means[1].mean(0)).sum()
    share = means[1].var(0).sum() / variance if variance > 1e-6 else 0.0
    return means.astype(np.float32), float(min(share, 1))


def _features(levels: Levels, rows: _Rows, means: jax.Array) -> jax.Array:
    """(levels, rows, 4 · width). A token has the same noise in every particle that it serves."""

    def noise(event: ArrayLike, place: ArrayLike) -> jax.Array:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), event), place)
        return jax.random.normal(key, rows.tokens.shape[-1:])

    draws = jax.vmap(jax.vmap(noise, (None, 0)))(rows.event, rows.place)
    plain = rows.tokens - means[0, rows.place]
    normalised = normalise(rows.tokens, _EPSILON) - means[1, rows.place]  # type: ignore[arg-type]
    x = jnp.stack([plain if level is None else normalised + level * draws for level in levels])
    return (x * (rows.place >= 0)[..., None]).reshape(*x.shape[:2], -1)


def _no_sums(levels: int, width: int) -> _Sums:
    size = 4 * width + len(TARGETS)
    shapes = (), (size,), (size,), (size, size)
    return _Sums(*(np.zeros((levels, *shape), np.float32) for shape in shapes))  # type: ignore[arg-type]


def _column_sums(x: jax.Array) -> jax.Array:
    return jnp.matmul(jnp.ones(len(x)), x, precision="highest")


@functools.partial(jax.jit, static_argnums=0)
def _accumulate(levels: Levels, sums: _Sums, rows: _Rows, means: jax.Array) -> _Sums:
    def add(sums: _Sums, x: jax.Array) -> _Sums:
        both = jnp.concatenate([x, rows.targets], axis=1)
        # Centring on the first block keeps a large mean from swamping faint directions.
        shift = jnp.where(sums.n > 0, sums.shift, _column_sums(both) / len(both))
        both = (both - shift) * rows.weight[:, None]
        second = jnp.matmul(both.T, both, precision="highest")
        n = sums.n + rows.weight.sum()
        return _Sums(n, shift, sums.first + _column_sums(both), sums.second + second)

    return jax.lax.map(lambda pair: add(*pair), (sums, _features(levels, rows, means)))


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


@functools.partial(jax.jit, static_argnums=0)
def _predict(levels: Levels, model: tuple, rows: _Rows, means: jax.Array) -> jax.Array:
    """(levels, penalties, rows, targets)."""
    (mean, coefficients), x = model, _features(levels, rows, means)
    d = x.shape[-1]
    predicted = jnp.einsum(
        "lrd,lpdt->lprt", x - mean[:, None, :d], coefficients, precision="highest"
    )
    return predicted + mean[:, None, None, d:]


def programs(shape: tuple[int, int], noise: Sequence[float]) -> list[tuple]:
    """Each compiled part as (name, function, *arguments), for inspecting it on any platform."""
    levels, width = _levels(noise), shape[1]
    sums, means = _no_sums(len(levels), width), np.zeros((2, *shape), np.float32)
    parts = (((4, width), "f"), ((), "i"), ((4,), "i"), ((len(TARGETS),), "f"), ((), "?"))
    rows = _Rows(*(np.zeros((_ROWS, *sizes), dtype) for sizes, dtype in parts))
    model = jax.eval_shape(_solve, sums)
    return [
        ("means", _block_sums, np.zeros((64, *shape), np.float32), np.ones(64, bool)),
        ("sums", jax.jit(functools.partial(_accumulate, levels)), sums, rows, means),
        ("solve", _solve, sums),
        ("predict", jax.jit(functools.partial(_predict, levels)), model, rows, means),
    ]
