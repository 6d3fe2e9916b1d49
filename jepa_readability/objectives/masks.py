"""I-JEPA's block masks, in arrays of a fixed shape."""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jepa_readability.runtime.errors import require, require_choice, require_range

# After this many draws leave an image too little context, its targets are stacked on each other.
_MAX_DRAWS = 20
_SHORT = 32  # With so few tokens, a bucket takes longer to compile than it saves.


@dataclasses.dataclass(frozen=True)
class Masking:
    """How blocks are drawn. Areas are fractions of the grid.

    `original` keeps the quirks of the original sampler, on which the published scores depend: one
    number sets both area and aspect, the last row and column are never used, and contexts are cut
    in row-major order. `unbiased` has none of them.

    Attributes:
      sampler: `original` or `unbiased`.
      targets: the number of target blocks.
      target_area: the range (low, high) of a target block's area.
      target_aspect: the range of its height over its width.
      context_area: the range of the square context block's area, before the targets are cut out.
      context_min: the fewest tokens that a context may keep.

    Examples:
      >>> masking = jr.objectives.Masking("unbiased", targets=2)
      >>> objective = jr.objectives.IJEPA(jr.models.Encoder(), masking=masking)
      >>> views = jr.objectives.Views(*jnp.ones((2, 4, 32, 32, 1)))
      >>> objective.prepare(jax.random.key(0), views).masks.targets.shape[:2]  # Images, blocks.
      (4, 2)
    """

    sampler: str = "original"
    targets: int = 4
    target_area: tuple[float, ...] = (0.15, 0.2)
    target_aspect: tuple[float, ...] = (0.75, 1.5)
    context_area: tuple[float, ...] = (0.85, 1.0)
    context_min: int = 11

    def __post_init__(self) -> None:
        require_choice("masks.sampler", self.sampler, ("original", "unbiased"))
        require_range("masks.targets", self.targets, 1, 64)
        require_range("masks.context_min", self.context_min, 1, 4096)
        for name, top in (("target_area", 1), ("target_aspect", 16), ("context_area", 1)):
            span = getattr(self, name)
            require(
                len(span) == 2 and 0 < span[0] <= span[1] <= top,
                f"masks.{name} must be (low, high) with 0 < low <= high <= {top}, not {span}.",
            )


class Masks(NamedTuple):
    """Token indices, padded at the end. The two lengths are the same for every image."""

    context: jax.Array  # (batch, longest context)
    targets: jax.Array  # (batch, blocks, largest block)
    context_length: jax.Array  # (batch,)
    target_length: jax.Array  # (batch,)

    def truncate(self, context: int, target: int) -> "Masks":
        return self._replace(context=self.context[:, :context], targets=self.targets[..., :target])


def _reach(masking: Masking, grid: int) -> int:
    """Rows and columns that a block may cover."""
    return grid - 1 if masking.sampler == "original" else grid


def _sizes(u: np.ndarray, masking: Masking, grid: int) -> np.ndarray:
    """Target height, target width and context side (..., 3), from uniforms (..., 3)."""

    def between(span: tuple[float, ...], u: np.ndarray) -> np.ndarray:
        return span[0] + (span[1] - span[0]) * u

    xp = u.__array_namespace__()
    tied = masking.sampler == "original"
    area = xp.floor(grid**2 * between(masking.target_area, u[..., 0]))
    aspect = between(masking.target_aspect, u[..., 0 if tied else 1])
    context = xp.floor(grid**2 * between(masking.context_area, u[..., 2]))
    sides = xp.round(xp.sqrt(xp.stack([area * aspect, area / aspect, context], axis=-1)))
    return xp.clip(sides, 1, _reach(masking, grid)).astype(np.int32)


@functools.cache
def longest(masking: Masking, grid: int) -> tuple[int, int]:
    """Upper bounds on the lengths of a context and of a target block."""
    u = np.linspace(0, 1, 1001)
    aspect = u[:1] if masking.sampler == "original" else u
    sizes = _sizes(np.stack(np.broadcast_arrays(u[:, None], aspect, u[:, None]), -1), masking, grid)
    target, context = sizes[..., 0] * sizes[..., 1], sizes[..., 2] ** 2
    require(
        context.min() - target.max() >= masking.context_min,
        f"On a {grid} × {grid} grid a target block can leave fewer than masks.context_min "
        f"({masking.context_min}) context tokens. Lower it or masks.target_area.",
    )
    # Even in opposite corners, the smallest target and a context block overlap by this much.
    sides = np.unique(sizes[..., 2])[:, None]
    overlap = np.maximum(sizes[..., :2].min((0, 1)) + sides - _reach(masking, grid), 0).prod(-1)
    return int((sides[:, 0] ** 2 - overlap).max()), int(target.max())


def sample_masks(key: jax.Array, batch: int, masking: Masking, grid: int) -> Masks:
    """Masks for a whole batch, which shares its block sizes and its context length."""
    size_key, corner_key, order_key = jax.random.split(key, 3)
    longest_context, longest_target = longest(masking, grid)
    height, width, side = _sizes(jax.random.uniform(size_key, (3,)), masking, grid)  # type: ignore[arg-type]
    # The context block first, then the targets.
    size = jnp.array([[side, side]] + [[height, width]] * masking.targets)
    cell = jnp.stack(jnp.divmod(jnp.arange(grid**2), grid), axis=-1)

    def context_of(corners: jax.Array) -> jax.Array:
        offset = cell - corners[:, :, None]
        inside = ((offset >= 0) & (offset < size[:, None])).all(-1)
        return inside[:, 0] & ~inside[:, 1:].any(1)

    def redraw(state: tuple) -> tuple:
        draws, corners, enough = state
        u = jax.random.uniform(jax.random.fold_in(corner_key, draws), corners.shape)
        new = jnp.floor(u * (_reach(masking, grid) - size + 1)).astype(jnp.int32)
        new = jnp.where(draws < _MAX_DRAWS, new, new.at[:, 2:].set(new[:, 1:2]))
        corners = jnp.where(enough[:, None, None], corners, new)
        return draws + 1, corners, context_of(corners).sum(1) >= masking.context_min

    start = 0, jnp.zeros((batch, *size.shape), jnp.int32), jnp.zeros(batch, bool)
    _, corners, _ = jax.lax.while_loop(lambda state: ~state[2].all(), redraw, start)

    context = context_of(corners)
    if masking.sampler == "original":
        order = jnp.arange(grid**2) / grid**2
    else:
        order = jax.random.uniform(order_key, context.shape)
    context_index = jnp.argsort(jnp.where(context, order, 2.0), axis=1)[:, :longest_context]

    row, column = jnp.divmod(jnp.arange(longest_target) % (height * width), width)
    targets = (corners[:, 1:, :1] + row) * grid + corners[:, 1:, 1:] + column
    lengths = context.sum(1).min(), height * width
    return Masks(context_index, targets, *(jnp.full(batch, length) for length in lengths))


@functools.cache
def bucket_lengths(
    masking: Masking, grid: int, batch: int, shared: bool = True
) -> tuple[tuple[int, int], ...]:
    """Up to three (context, target) lengths that hold typical masks with little padding.

    They are chosen on a pilot sample, and change only the speed: the last holds any mask. Seeds
    on one device take the same bucket, so with `shared` some must hold the longest of three.
    """
    pilot, top = _pilot_lengths(masking, grid, batch), longest(masking, grid)
    if shared:
        together = np.max([np.roll(pilot, seed, axis=0) for seed in range(3)], axis=0)
        pilot = np.concatenate([pilot, together])
    even = np.minimum(pilot + pilot % 2, top)  # cuDNN would have to pad an odd length.
    contexts, targets = (
        np.unique(np.quantile(lengths, np.linspace(0, 1, count), method="higher"))
        for lengths, count in zip(even.T, (40, 8), strict=True)
    )
    options = np.array(list(itertools.product(contexts, targets)))
    # Attention's work grows as the square of a length.
    fits = (pilot <= options[:, None]).all(-1)
    work = np.where(fits, options.sum(1, keepdims=True), sum(top)) ** 2
    one, two = work.mean(1), np.minimum(work[:, None], work).mean(2)
    # Each bucket costs a compilation, so it has to save a tenth of that work.
    chosen: tuple = ()
    if sum(top) > _SHORT and one.min() < 0.9 * sum(top) ** 2:
        both = np.unravel_index(two.argmin(), two.shape)
        chosen = both if two.min() < 0.9 * one.min() else (one.argmin(),)
    return (*sorted((tuple(options[i].tolist()) for i in chosen), key=sum), top)


def _pilot_lengths(masking: Masking, grid: int, batch: int) -> np.ndarray:
    """Context and target lengths (draws, 2) of some batches; in NumPy, to spare a compilation."""
    rng = np.random.default_rng(0)
    lengths = []
    for height, width, side in _sizes(rng.random((128, 3)), masking, grid):
        size = np.array([[side, side]] + [[height, width]] * masking.targets)
        corners = rng.integers(_reach(masking, grid) - size + 1, size=(batch, *size.shape))
        offset = np.arange(grid) - corners[..., None]
        span = (offset >= 0) & (offset < size[..., None])
        inside = span[:, :, 0, :, None] & span[:, :, 1, None, :]
        shortest = (inside[:, 0] & ~inside[:, 1:].any(1)).sum((1, 2)).min()
        lengths.append((max(shortest, masking.context_min), height * width))
    return np.array(lengths)
