"""Cosine similarities of queries with one pool, tile by tile, and which of them tie.

For unit vectors and any point m, q·c = (q − m)·(c − m) − ½|c − m|² + a term in q alone. With m at
the pool's centre, float32 keeps the differences that a large shared mean would round away.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jepa_readability.audit.blocks import (
    BLOCK,
    EPSILON,
    is_small,
    lengths,
    pad,
    product,
    resolution,
    spans,
    unit,
    widen,
)

QUERIES = 512  # Per tile.
_CENTRE_ROWS = 256


class Frame(Protocol):
    """A map that is applied to queries and candidates before they are compared."""

    @property
    def gain(self) -> float:
        """The factor by which it lengthens rounding noise."""

    def __call__(self, rows: np.ndarray) -> np.ndarray: ...


class Side(NamedTuple):
    """Centred unit rows. Padding has instance −1."""

    rows: Any
    offset: Any  # Is subtracted from each of the row's products.
    instance: Any


class Tile(NamedTuple):
    queries: slice  # Of `Comparison.rows`.
    candidates: slice  # Of `Comparison.pool`.
    query: Side
    candidate: Side


def gaps(query: Side, candidate: Side) -> Any:
    """By how much each candidate's cosine exceeds the gold item's: (queries, candidates)."""
    return product(query.rows, candidate.rows) - candidate.offset - query.offset[:, None]


device_gaps = jax.jit(gaps)


class Comparison:
    """Queries against `candidate[pool]`, with `candidate[rows]` as their gold items.

    A candidate ties with the gold item if its gap lies between `low` and `high`, per query. For the
    `coarse` queries, float32 arithmetic makes that band wide: they lie far nearer to their gold
    item than to the centre, as in a pool of several tight clusters. `refined` narrows it.
    With orthonormal `axes`, the centre is the nearest point in their span.
    """

    def __init__(
        self,
        query: np.ndarray,
        candidate: np.ndarray,
        rows: np.ndarray,
        pool: np.ndarray,
        instance: np.ndarray,
        frame: Frame | None = None,
        block: int = BLOCK,
        dtype: type = np.float32,
        axes: np.ndarray | None = None,
    ) -> None:
        self.rows, self.pool = rows, pool
        self._stored, self._candidate, self._instance = query, candidate, instance
        self._frame, self._block, self._dtype = frame, block, dtype
        width = query.shape[1]
        self.on_host = dtype is np.float64 or is_small(len(rows), len(pool), width)
        self.centre = self._unit(pool[:: 1 + len(pool) // _CENTRE_ROWS]).mean(0)
        if axes is not None:
            self.centre = (axes @ self.centre @ axes).astype(dtype)

        stored = widen(query)
        framed = frame(stored) if frame else stored
        q, gold = unit(framed) - self.centre, self._side(rows)
        score = np.einsum("ij,ij->i", q, gold.rows, dtype=np.float64) - gold.offset
        self._query = Side(q, score.astype(dtype), instance[rows])

        # Centring or whitening magnifies the rounding of the stored rows, and a query that is
        # left with nothing else ties with everything.
        blur = (frame.gain if frame else 1) * lengths(stored)
        length = lengths(framed)
        blur = np.divide(blur, length, out=np.full(len(rows), 1 / EPSILON), where=length > 0)
        reach, distance = lengths(gold.rows), lengths(q - gold.rows)
        arithmetic = (4 + np.sqrt(width)) * np.finfo(dtype).eps * reach * (lengths(q) + reach / 2)
        slack = arithmetic + 4 * EPSILON * blur * distance / np.sqrt(width)
        # All candidates that the query equals, up to rounding, are equally near to it.
        equal = np.square(blur * resolution(query, candidate))
        inside = (equal - np.square(distance)) / 2
        self.low = -(np.maximum(inside, 0) + slack).astype(np.float32)
        self.high = np.where(inside + slack >= 0, np.inf, slack).astype(np.float32)
        self.coarse = arithmetic > 1e-4 * np.square(distance) + equal

    def refined(self, chosen: np.ndarray) -> "Comparison":
        """The same comparison for some of the queries, in float64."""
        sides = (self._stored[chosen], self._candidate, self.rows[chosen], self.pool)
        return Comparison(*sides, self._instance, self._frame, self._block, np.float64)

    def _unit(self, index: np.ndarray) -> np.ndarray:
        rows = self._candidate[index]
        return unit(self._frame(rows) if self._frame else rows).astype(self._dtype, copy=False)

    def _side(self, index: np.ndarray) -> Side:
        rows = self._unit(index)
        empty = ~rows.any(1)  # These have cosine 0 with everything.
        rows -= self.centre
        offset = (np.einsum("ij,ij->i", rows, rows) + empty) / 2
        return Side(rows, offset, self._instance[index])

    def _placed(self, side: Side, size: int) -> Side:
        if self.on_host:
            return side
        padded = Side(pad(side.rows, size), pad(side.offset, size), pad(side.instance, size, -1))
        return jax.device_put(padded)

    def tiles(self) -> Iterator[Tile]:
        """Covers every pair once. On a device, all tiles are padded to one shape."""
        queries = [
            (span, self._placed(Side(*(part[span] for part in self._query)), QUERIES))
            for span in spans(len(self.rows), QUERIES)
        ]
        for candidates in spans(len(self.pool), self._block):
            side = self._placed(self._side(self.pool[candidates]), self._block)
            for span, query in queries:
                yield Tile(span, candidates, query, side)

    def gaps(self, tile: Tile) -> np.ndarray:
        """The tile's gaps on the host, without padding."""
        padded = np.asarray((gaps if self.on_host else device_gaps)(tile.query, tile.candidate))
        return padded[: len(self.rows[tile.queries]), : len(self.pool[tile.candidates])]
