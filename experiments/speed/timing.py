"""Timing rivals in turn, and the floor that arithmetic alone sets."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Where oneDNN lacks bfloat16, PyTorch emulates it, over ten times as slowly as float32.
_BFLOAT16 = DEVICE == "cuda" or torch.ops.mkldnn._is_mkldnn_bf16_supported()
DTYPES = ("float32", "bfloat16") if _BFLOAT16 else ("float32",)


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def in_turn(rivals: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Each one's mean time after a first call, which comes back as `NAME_first`.

    They alternate, so that a change in the machine's speed falls on all of them.
    """
    first = {f"{name}_first": seconds(work) for name, work in rivals.items()}
    times = [[seconds(work) for work in rivals.values()] for _ in range(rounds)]
    return dict(zip(rivals, np.mean(times, axis=0).tolist(), strict=True)) | first


def peak_flops() -> float:
    """The best rate of a large matrix product, in either library and either precision."""
    size, best = (2048 if jax.default_backend() == "cpu" else 8192), np.inf
    product = jax.jit(lambda x: jax.numpy.matmul(x, x, preferred_element_type="float32"))
    for dtype in DTYPES:
        ours = jax.random.normal(jax.random.key(0), (size, size), dtype)
        theirs = torch.randn(size, size, dtype=getattr(torch, dtype), device=DEVICE)
        for _ in range(4):
            best = min(best, seconds(lambda x=ours: product(x)), seconds(lambda x=theirs: x @ x))
    return 2 * size**3 / best


def step_flops(objective: str, context: float = 68, target: float = 45) -> float:
    """The matrix products of one unpadded step. A backward pass counts as two forward ones."""

    def blocks(tokens: float, width: int, depth: int) -> float:
        return 128 * depth * (24 * tokens * width**2 + 4 * tokens**2 * width)

    whole = blocks(256, 96, 6)
    return {
        "ijepa": whole + 3 * blocks(context, 96, 6) + 3 * 4 * blocks(context + target, 48, 3),
        "simclr": 2 * 3 * whole,
        "byol": 2 * 4 * whole,
        "mae": 3 * blocks(64, 96, 6) + 3 * blocks(256, 48, 4),
    }[objective]
