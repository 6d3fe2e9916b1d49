"""From any encoder to the (events, tokens, width) array that every probe reads."""

import dataclasses
import functools
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from tqdm.auto import tqdm

from jepa_readability.encoders.pooling import MOST_FEATURES, pixels, pool
from jepa_readability.models.encoder import patchify
from jepa_readability.runtime.devices import across_devices
from jepa_readability.runtime.errors import require, require_range
from jepa_readability.runtime.plan import Plan, default_plan

MAX_WIDTH = 2048
LARGEST_VALUE = 1e15  # Its square must fit in float32.
_BLOCK_VALUES = 2**21
CHUNK = 100

# Images (events, x, y, layer) to tokens (events, tokens, width), on a square row-major grid.
TokenFunction = Callable[[np.ndarray], Any]


def raw_patches(patch: int) -> TokenFunction:
    """The reference that keeps everything: each patch's own values."""
    return functools.partial(patchify, patch=patch)  # type: ignore[arg-type]


@functools.cache
def encode_microbatches(encoder: nn.Module) -> Callable:
    def encode(variables: dict, microbatches: jax.Array) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return jax.lax.map(lambda images: encoder.apply(variables, images), microbatches)

    return across_devices(encode, (None, 0))


def frozen(encoder: nn.Module, variables: dict, plan: Plan | None = None) -> TokenFunction:
    """`encoder` with these variables, in float32, on all local devices."""
    devices = jax.local_device_count()
    microbatch = 2 if (plan or default_plan()).kernels == "cpu" else CHUNK

    def tokens(images: np.ndarray) -> np.ndarray:
        images = np.asarray(images, np.float32)
        padded = np.pad(images, [(0, -len(images) % (devices * microbatch)), *[(0, 0)] * 3])
        microbatches = padded.reshape(devices, -1, microbatch, *images.shape[1:])
        out = np.asarray(encode_microbatches(encoder)(variables, microbatches))
        # An oblong map keeps its sides, which a count of tokens wouldn't show.
        sides = getattr(encoder, "oblong", ()) or out.shape[3:-1]
        return out.reshape(-1, *sides, out.shape[-1])[: len(images)]

    return tokens


def spool(chunks: Iterable[np.ndarray]) -> np.ndarray:
    """The chunks end to end, mapped from a temporary file, since they may not fit in memory."""
    with tempfile.TemporaryFile() as file:
        for chunk in chunks:
            file.write(np.ascontiguousarray(chunk).data)
        file.flush()
        return np.memmap(file, chunk.dtype, "r").reshape(-1, *chunk.shape[1:])


def encode(function: TokenFunction, images: np.ndarray, grid: bool = True) -> np.ndarray:
    """The tokens of all images, in float32. With `grid`, they must form a square one."""

    def chunk(start: int) -> np.ndarray:
        some = images[start : start + CHUNK]
        tokens = np.asarray(function(some), np.float32)
        if grid:
            check_shape(tokens.shape, len(some))
        return tokens

    return spool(map(chunk, tqdm(range(0, len(images), CHUNK), "encoding", leave=False, delay=2)))


@dataclasses.dataclass
class Model:
    """A frozen encoder. It keeps its latest outputs, which several probes may ask for.

    Attributes:
      prefix: how many class and register tokens come before the grid.
      raw: whether its features are the pixels themselves.
    """

    function: TokenFunction
    known: tuple[Any, np.ndarray] | None = None  # Images, and their tokens.
    prefix: int = 0
    raw: bool = False
    pooled: tuple[Any, str, np.ndarray] | None = None

    def tokens(self, images: np.ndarray) -> np.ndarray:
        if self.known is None or self.known[0] is not images:
            self.known = images, encode(self.function, images)
        return self.known[1]

    def features(self, images: Any, pooling: str = "mean") -> np.ndarray:
        """One vector for each image."""

        def chunk(start: int) -> np.ndarray:
            some = images[start : start + CHUNK]
            if self.raw:
                return pixels(some)
            vectors = pool(np.asarray(self.function(some), np.float32), pooling, self.prefix)
            require(len(vectors) == len(some), "An encoder must give one row for each image.")
            require_range("The number of features", vectors.shape[1], 1, 2 * MOST_FEATURES)
            require(np.isfinite(vectors).all(), "The encoder gives NaN or infinity. Check it.")
            return vectors

        if self.pooled is None or self.pooled[0] is not images or self.pooled[1] != pooling:
            starts = tqdm(range(0, len(images), CHUNK), "encoding", leave=False, delay=2)
            self.pooled = images, pooling, np.concatenate(list(map(chunk, starts)))
        return self.pooled[2]


def check_shape(shape: tuple[int, ...], events: int) -> int:
    """The side of the token grid, if `shape` is that of usable tokens for this many events."""
    require(len(shape) == 3, f"Tokens must be (events, tokens, width), not {shape}.")
    require(shape[0] == events, f"There are tokens for {shape[0]} events, but {events} events.")
    require(1 <= shape[2] <= MAX_WIDTH, f"Token width must be 1 to {MAX_WIDTH}, not {shape[2]}.")
    grid = math.isqrt(shape[1])
    extra = shape[1] - grid**2
    remedy = (
        f"If the first {extra} are class or register tokens, pass --drop_tokens={extra}."
        if extra in (1, 2, 4, 5, 8, 9, 16, 17)
        else "They must be one per patch, in row-major order."
    )
    require(grid and not extra, f"{shape[1]} tokens per event are not a square grid. {remedy}")
    return grid


def spans(tokens: np.ndarray) -> list[slice]:
    """The events, a few at a time."""
    step = max(_BLOCK_VALUES // tokens[0].size, 1)
    return [slice(start, start + step) for start in range(0, len(tokens), step)]


def checked(tokens: np.ndarray, span: slice) -> np.ndarray:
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


def blocks(tokens: np.ndarray) -> Iterator[np.ndarray]:
    return (checked(tokens, span) for span in spans(tokens))
