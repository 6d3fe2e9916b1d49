"""Times the audit against the bare matrix product, and measures its peak memory.

    python experiments/audit_benchmark.py > experiments/results/audit_benchmark.csv

It takes a few minutes on 2 idle cores, and 6 GB of memory. Arguments choose among the cases.
Each case has a process of its own, so its peak is its own, and includes Python and the inputs.
"""

import concurrent.futures
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from jepa_readability.audit import Monitor, audit, summaries
from jepa_readability.audit.glance import glance
from jepa_readability.audit.linalg import device_product, sample_rows, spans
from jepa_readability.audit.retrieval import ranks

POOL, WIDTH = 58_000, 768
Timings = Iterator[tuple[str, float]]


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The median time of `work`."""
    found = []
    for _ in range(repeats):
        start = time.perf_counter()
        jax.block_until_ready(work())
        found.append(time.perf_counter() - start)
    return float(np.median(found))


def bank(rows: int, width: int = WIDTH) -> tuple[np.ndarray, np.ndarray]:
    """Queries of about 2 bits: under 4, so that the audit also fits its linear map."""
    rng = np.random.default_rng(0)
    query, candidate = rng.standard_normal((2, rows, width), np.float32)
    for span in spans(rows):
        query[span] += 0.04 * candidate[span]
    return query, candidate


def bits(query: np.ndarray, candidate: np.ndarray) -> float:
    return summaries.bits(ranks(query, candidate, rows=sample_rows(len(query))))


def product(query: np.ndarray, candidate: np.ndarray) -> Timings:
    yield "bits, with compilation", seconds(lambda: bits(query, candidate))
    asking = query[sample_rows(len(query))]
    placed = jax.device_put((asking, candidate))
    works = {
        "bits": lambda: bits(query, candidate),
        "bare product, NumPy": lambda: asking @ candidate.T,
        "bare product, JAX": lambda: device_product(*placed),
    }
    # In turns, so that a slow spell of the machine affects all three.
    rounds = [[seconds(work) for work in works.values()] for _ in range(3)]
    yield from zip(works, np.median(rounds, axis=0), strict=True)


def whole(query: np.ndarray, candidate: np.ndarray, **more: object) -> Timings:
    row = np.arange(len(query))
    names = {"instance": row // 2, "label": candidate[:, 0] > 0}
    yield "audit", seconds(lambda: audit(query, candidate, **names, **more))


def single(_: np.ndarray, candidate: np.ndarray) -> Timings:
    label = candidate[:, 0] > 0
    yield "audit of one matrix, with labels", seconds(lambda: audit(candidate, label=label))


def controlled(query: np.ndarray, candidate: np.ndarray) -> Timings:
    group = np.arange(len(query)) % 40
    for _, taken in whole(query, candidate, control=(candidate, query), group=group):
        yield "audit with a control and hard pools", taken


def scaling(query: np.ndarray, candidate: np.ndarray) -> Timings:
    yield "bits, with compilation", seconds(lambda: bits(query, candidate))
    for _, taken in whole(query, candidate):
        yield "audit", taken


def glances(query: np.ndarray, candidate: np.ndarray) -> Timings:
    rng = np.random.default_rng(0)

    def tokens(count: int, width: int) -> list[np.ndarray]:
        return [
            x[: 128 * count, :width].reshape(128, count, width).copy() for x in (query, candidate)
        ]

    flat = [query[:6000], candidate[:6000], rng.integers(100, size=6000), np.arange(6000) % 128]
    for name, arguments in {
        "128 rows of 96": [query[:128], candidate[:128]],
        "6,000 rows of 96 in 100 categories": flat,
        "128 × 64 × 64": tokens(64, 64),
        "128 × 256 × 96": tokens(256, 96),
    }.items():
        yield f"glance, {name}", seconds(lambda a=arguments: glance(*a), 5)


def updates(query: np.ndarray, candidate: np.ndarray) -> Timings:
    first, second = (x.reshape(128, 16, -1) for x in (query, candidate))
    guesses = {"predictions": first[:, 1:], "other_actions": first[:, :-1]}
    for name, arrays in {
        "one matrix": {"query": query},
        "a pair": {"query": query, "candidate": candidate},
        "a pair of 128 × 16 tokens": {"query": first, "candidate": second},
        "128 episodes of 16 steps": {"latents": second, **guesses},
    }.items():
        with threadpool_limits(1):
            taken = seconds(lambda a=arrays: Monitor().update(0, **a), 21)
        yield f"monitor on one thread, {name}", taken


CASES = {
    "product": (product, POOL, WIDTH),
    "whole": (whole, POOL, WIDTH),
    "controlled": (controlled, POOL, WIDTH),
    "single": (single, POOL, WIDTH),
    "larger": (scaling, 10 * POOL, WIDTH),
    "larger_single": (single, 10 * POOL, WIDTH),
    "glances": (glances, 128 * 256, 96),
    "updates": (updates, 2048, 256),
}


def measure(case: str) -> list[dict]:
    timings, rows, width = CASES[case]
    if timings is single:
        query = np.zeros(0)
        candidate = np.random.default_rng(0).standard_normal((rows, width), np.float32)
    else:
        query, candidate = bank(rows, width)
    return [
        {
            "work": work,
            "rows": rows,
            "seconds": round(taken, 3),
            "input_gb": round((query.nbytes + candidate.nbytes) / 1e9, 2),
            "peak_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2),
        }
        for work, taken in timings(query, candidate)
    ]


if __name__ == "__main__":
    fresh = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool:
        found = [row for rows in pool.map(measure, sys.argv[1:] or CASES) for row in rows]
    pd.DataFrame(found).to_csv(sys.stdout, index=False)
