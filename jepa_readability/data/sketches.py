"""A short vector for each row that keeps the rows' distances, and the near copies that it shows."""

import math
from collections.abc import Iterator

import numpy as np

from jepa_readability.data.splits import joined
from jepa_readability.data.statistics import generator

SKETCH_WIDTH = 256
_IMAGE_SIDE = 32
_EXACT, _LEAF = 4096, 1024  # Rows. More than the first are searched in parts of the second.
_TREES = 4
_MOST_COPIES = 32  # Of one row.
_LEAST_JUMP, _SURE_JUMP = 2, 5  # From the distance of a row's last copy to that of the next row.
_BEYOND = 8  # The further neighbours, which show how fast distances grow among distinct rows.


class Sketcher:
    """Projects blocks of rows on at most `width` random directions, and keeps the results."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._parts: list[np.ndarray] = []

    def add(self, block: np.ndarray) -> None:
        rows = block.reshape(len(block), -1).astype(np.float32)
        if not self._parts:
            self._origin, self._unit = np.median(rows[:16], 0), np.abs(rows).max() or 1
            shape = rows.shape[1], self._width
            self._directions = generator().standard_normal(shape, np.float32)
        rows = (rows / self._unit - self._origin / self._unit).clip(-1e9, 1e9)
        self._parts.append(rows if rows.shape[1] <= self._width else rows @ self._directions)

    def add_images(self, images: np.ndarray) -> None:
        down, across = (math.ceil(side / _IMAGE_SIDE) for side in images.shape[1:3])
        self.add(images[:, ::down, ::across])

    def add_tokens(self, block: np.ndarray) -> None:
        """Vectors, or the mean of each row's tokens, with the first, which may be a class token."""
        if block.ndim > 2:
            tokens = block.reshape(len(block), -1, block.shape[-1])
            block = np.hstack([tokens.mean(1), tokens[:, 0] / np.sqrt(tokens.shape[1])])
        self.add(block)

    def sketch(self) -> np.ndarray:
        return np.concatenate(self._parts)


def squared_distances(x: np.ndarray) -> np.ndarray:
    x = x - x.mean(0, np.float64)
    squares = np.einsum("ij,ij->i", x, x)
    distances = x @ (-2 * x.T)
    distances += squares
    distances += squares[:, None]
    return np.maximum(distances, 1e-13 * squares.max() + 1e-30, out=distances)


def near_copies(sketch: np.ndarray, hashes: np.ndarray, least_jump: float = 0) -> np.ndarray:
    """Codes that join rows which are equal by their `hashes`, or far nearer than any others."""
    _, distinct, codes = np.unique(hashes, return_index=True, return_inverse=True)
    order = np.argsort(distinct)  # Hashes may differ from one process to the next.
    x, rng = sketch[distinct[order]], generator()
    found = []
    for _ in range(_TREES):
        leaves = [np.arange(len(x))] if len(x) <= _EXACT else _leaves(x, np.arange(len(x)), rng)
        for leaf in leaves:
            pairs, jumps = _close_pairs(x[leaf])
            found.append((leaf[pairs], jumps))
        pairs, jumps = (np.concatenate(part, -1) for part in zip(*found, strict=True))
        # A cut may part some copies. Where they are rare, those can't move a score.
        if len(x) <= _EXACT or len(jumps) < len(x) / 200:
            break
    if len(np.unique(pairs)) < len(x) / 25:  # Chance makes a few of the lesser jumps.
        least_jump = max(least_jump, _SURE_JUMP)
    return joined(pairs[:, jumps > np.log(max(least_jump, _LEAST_JUMP))], len(x))[
        np.argsort(order)[codes]
    ]


def _leaves(x: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Halves the rows again and again, each time across the line between two of them."""
    if len(rows) <= _LEAF:
        yield rows
        return
    first, second = x[rng.choice(rows, 2, replace=False)]
    for half in np.array_split(rows[np.argsort(x[rows] @ (first - second))], 2):
        yield from _leaves(x, half, rng)


def _close_pairs(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs (2, pairs) of a row and a neighbour that comes before a jump, and each jump's log.

    In few dimensions chance makes jumps in distance too, so one must also dwarf the growth over
    the next neighbours.
    """
    count = min(_MOST_COPIES + _BEYOND, len(x) // 3)
    if count <= _BEYOND:
        return np.zeros((2, 0), int), np.zeros(0)
    distances = squared_distances(x)
    np.fill_diagonal(distances, np.inf)
    logs = np.log(np.sort(np.partition(distances, count)[:, : count + 1])) / 2
    jumps = np.diff(logs[:, :-_BEYOND])
    growth = logs[:, _BEYOND + 1 :] - logs[:, 1:-_BEYOND]
    is_edge = (jumps > np.log(_LEAST_JUMP)) & (jumps > 4 * growth)
    reach = np.where(is_edge, logs[:, : -_BEYOND - 1] + jumps / 2, -np.inf).max(1)
    pairs = np.stack(np.nonzero(distances < np.exp(2 * reach)[:, None]))
    return pairs, (jumps * is_edge).max(1)[pairs[0]]
