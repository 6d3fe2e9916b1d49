"""PyTorch as one single-threaded process per core, each with a seed of its own."""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import torch


def _serve(pipe: Connection, make: Callable[[], dict[str, Callable]]) -> None:
    torch.set_num_threads(1)
    tasks = make()
    while name := pipe.recv():
        tasks[name]()
        pipe.send(None)


@contextlib.contextmanager
def workers(make: Callable[[], dict[str, Callable]], count: int) -> Iterator[Callable[[str], None]]:
    """A function that has every process do the named one of `make()`'s tasks, and waits."""
    context, pipes = multiprocessing.get_context("spawn"), []
    for _ in range(count):
        ours, theirs = context.Pipe()
        context.Process(target=_serve, args=(theirs, make)).start()
        theirs.close()
        pipes.append(ours)

    def do(name: str) -> None:
        for pipe in pipes:
            pipe.send(name)
        for pipe in pipes:
            pipe.recv()

    try:
        yield do
    finally:
        for pipe in pipes:
            with contextlib.suppress(OSError):
                pipe.send(None)
