"""One vector per image, from tokens or from pixels."""

import math

import numpy as np

from jepa_readability.runtime.errors import require

POOLINGS = ("mean", "class", "grid")
MOST_FEATURES = 16_384
_GRID = 4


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
        require(prefix, "This encoder has no class token. Set probe.pooling to mean or grid.")
        return tokens[:, 0]
    if tokens.ndim < 4:
        tokens = tokens.reshape(len(tokens), -1, tokens.shape[-1])[:, prefix:]
        side = math.isqrt(tokens.shape[1]) if pooling == "grid" else tokens.shape[1]
        require(
            side and (pooling != "grid" or side**2 == tokens.shape[1]),
            f"{tokens.shape[1]} tokens are no square grid. Check --drop_tokens or probe.pooling.",
        )
        tokens = tokens.reshape(len(tokens), side, -1, tokens.shape[-1])
    return average_to(tokens, *[_GRID if pooling == "grid" else 1] * 2)
