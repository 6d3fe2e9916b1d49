"""Arrays of tokens (images, tokens, width): checking them, and pooling them to vectors."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jepa_readability.runtime.errors import require
from jepa_readability.runtime.options import option

MAX_WIDTH = 2048
LARGEST_VALUE = 1e15  # Its square must fit in float32.
_BLOCK_VALUES = 2**21
# The mean token; the class token; the model's own embedding; the grid, averaged to 2 × 2 or 4 × 4.
POOLINGS = ("auto", "mean", "class", "pooler", "grid2", "grid")
UNPOOLED = "none"  # What rows record for pixels, and for an encoder that gives one vector.
GRID_SIDES = {"grid2": 2, "grid": 4}
MOST_FEATURES = 16_384


def is_square(count: int) -> bool:
    return math.isqrt(count) ** 2 == count


def check_shape(shape: tuple[int, ...], events: int) -> int:
    """The side of the token grid, if `shape` is that of usable tokens for this many events."""
    remedy = " For one vector in each row, use ridge or knn." if len(shape) == 2 else ""
    require(len(shape) == 3, f"Tokens must be (examples, tokens, width), not {shape}.{remedy}")
    require(shape[0] == events, f"There are tokens for {shape[0]} events, but {events} events.")
    require(1 <= shape[2] <= MAX_WIDTH, f"Token width must be 1 to {MAX_WIDTH}, not {shape[2]}.")
    grid = math.isqrt(shape[1])
    extra = shape[1] - grid**2
    remedy = (
        f"If the first {extra} are class or register tokens, pass {option('drop_tokens', extra)}."
        if extra in (1, 2, 4, 5, 8, 9, 16, 17)
        else "They must be one per patch, in row-major order."
    )
    require(grid and not extra, f"{shape[1]} tokens per event are not a square grid. {remedy}")
    return grid


def spool(chunks: Iterable[np.ndarray]) -> np.ndarray:
    """The chunks end to end, mapped from a temporary file, since they may not fit in memory."""
    with tempfile.TemporaryFile() as file:
        for chunk in chunks:
            file.write(np.ascontiguousarray(chunk).data)
        file.flush()
        return np.memmap(file, chunk.dtype, "r").reshape(-1, *chunk.shape[1:])


def event_spans(tokens: np.ndarray) -> list[slice]:
    """The events, a few at a time."""
    step = max(_BLOCK_VALUES // tokens[0].size, 1)
    return [slice(start, start + step) for start in range(0, len(tokens), step)]


def usable_block(tokens: np.ndarray, span: slice) -> np.ndarray:
    """Some events in float32, unless they hold values that no probe could use."""
    with np.errstate(over="ignore"):
        block = np.asarray(tokens[span], np.float32)
    usable = np.abs(block).max((1, 2)) < LARGEST_VALUE
    require(
        usable.all(),
        f"The tokens of event {span.start + usable.argmin()} hold NaN, infinity or a value over "
        f"{LARGEST_VALUE:g}. Check the encoder, and that it didn't overflow float16.",
    )
    return block


def usable_blocks(tokens: np.ndarray) -> Iterator[np.ndarray]:
    return (usable_block(tokens, span) for span in event_spans(tokens))


def as_float32(values: Any) -> np.ndarray:
    array = np.asarray(values.detach().float().cpu() if hasattr(values, "detach") else values)
    require(
        np.can_cast(array.dtype, np.float64), f"Tokens must be real numbers, not {array.dtype}."
    )
    with np.errstate(over="ignore"):
        return array.astype(np.float32, copy=False)


def average_to(maps: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Maps (images, y, x, width), averaged in blocks to at most this size, and flattened."""
    for axis, most in ((1, rows), (2, columns)):
        if (size := maps.shape[axis]) > most:
            edges = np.arange(most + 1) * size // most
            counts = np.diff(edges).astype(np.float32).reshape(-1, *[1] * (3 - axis))
            maps = np.add.reduceat(maps, edges[:-1], axis) / counts
    return maps.reshape(len(maps), -1)


def pixels(images: np.ndarray) -> np.ndarray:
    """Each image's pixels, averaged in blocks if there are over `MOST_FEATURES`."""
    _, height, width, _ = images.shape
    shrink = min(math.sqrt(MOST_FEATURES / images[0].size), 1)
    return average_to(
        images.astype(np.float32), *(max(int(n * shrink), 1) for n in (height, width))
    )


def pool(tokens: np.ndarray, pooling: str, prefix: int = 0) -> np.ndarray:
    """One vector for each image, from its vector, tokens (tokens, width) or map (y, x, width).

    `prefix` class and register tokens come before the grid, and only `class` reads one of them.
    """
    require(tokens.ndim in (2, 3, 4), f"An encoder must give 2 to 4 axes, not {tokens.shape}.")
    if pooling == "class":
        require(
            prefix,
            f"This encoder has no class token. Give {option('drop_tokens')} if it does, or change "
            f"{option('probe.pooling')}.",
        )
        return tokens[:, 0]
    if tokens.ndim < 4:
        tokens = tokens.reshape(len(tokens), -1, tokens.shape[-1])[:, prefix:]
        side = math.isqrt(tokens.shape[1]) if pooling in GRID_SIDES else tokens.shape[1]
        require(
            side and (pooling not in GRID_SIDES or side**2 == tokens.shape[1]),
            f"{tokens.shape[1]} tokens are no square grid. Check {option('drop_tokens')} or "
            f"{option('probe.pooling')}.",
        )
        tokens = tokens.reshape(len(tokens), side, -1, tokens.shape[-1])
    return average_to(tokens, *[GRID_SIDES.get(pooling, 1)] * 2)
