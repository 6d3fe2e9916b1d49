"""Ridge regression on the four tokens around a particle, with one fit per bin of position."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg  # noqa: F401  # Loads the LAPACK that JAX calls, so that it can be limited.
from jax.typing import ArrayLike
from threadpoolctl import threadpool_limits
from tqdm.auto import tqdm

from jepa_readability.data.source import Labels
from jepa_readability.data.statistics import Score
from jepa_readability.encoders.tokens import LARGEST_VALUE, check_shape, event_spans, usable_block
from jepa_readability.models.transformer import normalise
from jepa_readability.probes.on_tokens import NOISE, check_noise
from jepa_readability.runtime.devices import on_threads
from jepa_readability.showers.score import ParticleProbe, median_error, score_rows, scores_by_target
from jepa_readability.showers.source import TARGETS

PENALTIES = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0)
_BINS = 4  # Per side. A shower's core is about one cell wide, so one fit can't serve a whole patch.
_EPSILON = 1e-5
_ROWS = 1024
_STRONG_DIRECTIONS = 64

Levels = tuple[float | None, ...]  # Noise on normalised tokens, or None for tokens as they are.


class LinearResult(NamedTuple):
    scores: dict[float, dict[str, Score]]  # By noise level, then by target.
    position_share: float  # Of the variance of normalised tokens.
    curve: dict[float, dict[str, Score]]  # The same, but normalised at noise 0 too.


class _Block(NamedTuple):
    """Some particles. Padding repeats them, with weight 0."""

    features: jax.Array  # (levels, rows, 4 · width)
    weight: np.ndarray  # (rows,)
    particles: np.ndarray  # (rows,)


class _Frame(NamedTuple):
    """How one bin's features are standardised, for each noise level."""

    mean: jax.Array
    scale: jax.Array
    axes: jax.Array  # The strongest directions, once standardised.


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
    targets, placed = labels.targets[event, slot], jnp.asarray(means)

    def blocks(chosen: np.ndarray) -> Iterator[_Block]:
        particles = np.flatnonzero(chosen)
        for start in range(0, len(particles), _ROWS):
            i = np.resize(particles[start : start + _ROWS], _ROWS)
            near = np.asarray(tokens[event[i, None], place[i]], np.float32)
            x = _features(levels, near, event[i], place[i], placed)
            yield _Block(x, start + np.arange(_ROWS) < len(particles), i)

    held_out = labels.targets[train.stop :]
    predictions = np.zeros((len(levels), len(PENALTIES), *held_out.shape), np.float32)

    def fit_bin(number: int) -> None:
        fitted = (bins == number) & (event < train.stop)
        frame, centre = _frame(blocks(fitted)), targets[fitted].mean(0)
        sums = _no_sums(frame)
        for x, weight, i in blocks(fitted):
            # Waiting keeps blocks from piling up in memory.
            sums = _accumulate(jax.block_until_ready(sums), frame, x, targets[i] - centre, weight)
        coefficients = _solve(sums, fitted.sum())
        for x, weight, i in blocks((bins == number) & (event >= train.stop)):
            predicted, live = np.asarray(_predict(coefficients, frame, x)) + centre, i[weight]
            predictions[:, :, event[live] - train.stop, slot[live]] = predicted[:, :, weight]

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
            usable_block(tokens, span)
        return first.astype(np.float64) * weight.sum() + part, power

    total, squares = np.zeros((2, *tokens.shape[1:])), 0.0
    for part, power in on_threads(
        sums, event_spans(tokens)
    ):  # All events, so that all are checked.
        total += part
        squares += float(power)
    means = total / train_size
    variance = squares / train_size - np.square(means[1].mean(0)).sum()
    share = means[1].var(0).sum() / variance if variance > 1e-6 else 0.0
    return means.astype(np.float32), float(min(share, 1))


@functools.partial(jax.jit, static_argnums=0)
def _features(
    levels: Levels, tokens: jax.Array, event: jax.Array, place: jax.Array, means: jax.Array
) -> jax.Array:
    """(levels, rows, 4 · width), from tokens (rows, 4, width). A place of −1 is off the grid."""

    # A token has the same noise in every particle that it serves.
    def noise(event: ArrayLike, place: ArrayLike) -> jax.Array:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), event), place)
        return jax.random.normal(key, tokens.shape[-1:])

    draws = jax.vmap(jax.vmap(noise, (None, 0)))(event, place)
    plain, normalised = tokens - means[0, place], normalise(tokens, _EPSILON) - means[1, place]
    x = jnp.stack([plain if level is None else normalised + level * draws for level in levels])
    return (x * (place >= 0)[..., None]).reshape(*x.shape[:2], -1)


@jax.jit
def _moments(x: jax.Array, weight: jax.Array) -> jax.Array:
    share = weight / weight.sum()
    # About the first row, so that a constant feature has no variance at all.
    mean = x[:, 0] + jnp.matmul(share, x - x[:, :1], precision="highest")
    return jnp.stack([mean, jnp.matmul(share, jnp.square(x - mean[:, None]), precision="highest")])


@jax.jit
def _axes(x: jax.Array, mean: jax.Array, scale: jax.Array) -> jax.Array:
    standardised = (x - mean[:, None]) * scale[:, None]
    with jax.default_matmul_precision("highest"):
        return jax.lax.map(lambda x: strongest_axes(x, _STRONG_DIRECTIONS), standardised)


def _frame(blocks: Iterable[_Block]) -> _Frame:
    first, counts, moments = None, [], []
    for x, weight, _ in blocks:
        first = x if first is None else first
        counts.append(weight.sum())
        moments.append(np.asarray(_moments(x, weight), np.float64))
    means, variances = np.stack(moments, axis=1)
    mean = np.average(means, 0, counts)
    variance = np.average(variances + np.square(means - mean), 0, counts)
    scale = np.where(variance > 1e-30, variance, np.inf) ** -0.5
    placed = jnp.asarray(mean, jnp.float32), jnp.asarray(scale, jnp.float32)
    return _Frame(*placed, _axes(first, *placed))


def _in_frame(frame: _Frame, x: jax.Array) -> jax.Array:
    return split_by_axes((x - frame.mean) * frame.scale, frame.axes)


def _no_sums(frame: _Frame) -> np.ndarray:
    levels, size = len(frame.axes), sum(frame.axes.shape[1:])
    return np.zeros((levels, size, size + len(TARGETS)), np.float32)


@jax.jit
def _accumulate(
    sums: jax.Array, frame: _Frame, x: jax.Array, y: jax.Array, weight: jax.Array
) -> jax.Array:
    """Adds each level's xᵀ [x, y]."""

    def add(sums: jax.Array, frame: _Frame, x: jax.Array) -> jax.Array:
        x = _in_frame(frame, x) * weight[:, None]
        return sums + x.T @ jnp.hstack([x, y])

    with jax.default_matmul_precision("highest"):
        return jax.lax.map(lambda level: add(*level), (sums, frame, x))


@jax.jit
def _solve(sums: jax.Array, rows: jax.Array) -> jax.Array:
    """Coefficients (levels, penalties, features, targets)."""
    gram, cross = jnp.split(sums / rows, [sums.shape[1]], axis=-1)
    with jax.default_matmul_precision("highest"):
        return jax.lax.map(lambda level: solve(level[0], level[1], PENALTIES), (gram, cross))


@jax.jit
def _predict(coefficients: jax.Array, frame: _Frame, x: jax.Array) -> jax.Array:
    """(levels, penalties, rows, targets)."""
    with jax.default_matmul_precision("highest"):
        return jnp.einsum("lrd,lpdt->lprt", jax.vmap(_in_frame)(frame, x), coefficients)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearProbe(ParticleProbe):
    name: ClassVar[str] = "linear"
    noise: tuple[float, ...] = NOISE

    def __post_init__(self) -> None:
        super().__post_init__()
        check_noise(self.noise)

    def fit(self, tokens: np.ndarray, labels: Labels) -> Iterable[dict]:
        by_noise, share, curve = linear_probe(tokens, labels, self.noise)
        for noise, scores in by_noise.items():
            for row in score_rows(scores, noise=noise, position_share=share):
                normalised = curve[noise][row["target"]]._asdict() if curve else {}
                yield row | {f"normalised_{key}": value for key, value in normalised.items()}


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
