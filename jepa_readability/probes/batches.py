"""Getting scaled tokens, and their labels, to the attention probe's devices."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jepa_readability.data.source import Labels
from jepa_readability.encoders.tokens import blocks, spool
from jepa_readability.models.transformer import normalise
from jepa_readability.runtime.devices import place

RESIDENT_BYTES = 2**31
_LARGEST_HALF = float(np.finfo(np.float16).max)


class Rows(NamedTuple):
    """Events (..., events) for a probe to fit or read, with their masked-out slots last."""

    index: Any  # Into the pool of tokens that comes with them.
    position: Any
    targets: Any
    mask: Any


def scaled(tokens: np.ndarray, train_size: int, standardise: bool) -> np.ndarray:
    """Tokens normalised one by one, or standardised on the train split, in Kakati's float16."""
    if not standardise:
        return spool(np.asarray(jax.jit(normalise)(block), np.float16) for block in blocks(tokens))
    count = train_size * tokens.shape[1]
    mean = sum(block.sum((0, 1), np.float64) for block in blocks(tokens[:train_size])) / count
    squares = sum(np.square(block - mean).sum((0, 1)) for block in blocks(tokens[:train_size]))
    deviation = np.where(squares > 0, np.sqrt(squares / count), 1)
    standard = ((block - mean) / deviation for block in blocks(tokens))
    return spool(x.clip(-_LARGEST_HALF, _LARGEST_HALF).astype(np.float16) for x in standard)


def masked_last(labels: Labels) -> Labels:
    order = np.argsort(~labels.mask, axis=1, kind="stable")
    return Labels(*(x[np.arange(len(x))[:, None], order] for x in labels))


class Batches:
    """Keeps the tokens on the devices if they are few enough, and else sends each batch's."""

    def __init__(
        self, tokens: np.ndarray, labels: Labels, devices: int, resident_bytes: int
    ) -> None:
        self._tokens, self._labels = tokens, labels
        self.resident = tokens.nbytes <= resident_bytes
        if self.resident:
            self._pool = place(np.broadcast_to(tokens, (devices, *tokens.shape)))

    def __call__(self, events: np.ndarray) -> tuple[Any, Rows]:
        """A pool of tokens for each device, and the rows of `events` (devices, ...) in it."""
        labels = self._labels
        rows = Rows(events, labels.position[events], labels.targets[events], labels.mask[events])
        if self.resident:
            return self._pool, rows
        within = np.broadcast_to(np.arange(events[0].size).reshape(events.shape[1:]), events.shape)
        return self._tokens[events.reshape(len(events), -1)], rows._replace(index=within)


def tokens_of(pool: jax.Array, rows: Rows) -> jax.Array:
    return pool[rows.index].astype(jnp.float32)
