"""Reading the rows that coming steps will draw, while the devices work on the present ones."""

import math
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from jepa_readability.runtime.devices import place
from jepa_readability.training.trainer import Layout, Trainer, data_key


class Prefetcher:
    """Cuts training into windows of equal length, and keeps the one after the present under way.

    A window is (devices, seeds on each, steps, examples of a share, ...), and two of them fit in
    `plan.resident_mb`, unless two steps don't.
    """

    def __init__(self, trainer: Trainer, layout: Layout) -> None:
        assert trainer.stream
        self._store, self._rows = trainer.stream.store, jax.device_put(trainer.stream.rows)
        self._shards = layout.shards
        self._numbers = trainer.hosts.own(np.arange(layout.groups * layout.shards))
        batch, *views = jax.eval_shape(self._rows, jax.random.key(0)).shape
        step = (batch // layout.shards, *views, *self._store.shape[1:])
        size = layout.seeds * math.prod(step) * self._store.dtype.itemsize
        fitting = trainer.plan.resident_mb * 2**20 // (2 * size)
        self._length = min(max(fitting, 1), trainer.plan.steps_per_dispatch)
        self._shape = (len(self._numbers), layout.seeds, self._length, *step)
        self._reader = ThreadPoolExecutor(1)

    def blank(self) -> jax.Array:
        return place(np.zeros(self._shape, self._store.dtype))

    def start(self, seeds: np.ndarray) -> None:
        """For these seeds, (devices, seeds on each)."""
        self._seeds = seeds
        self._windows: dict[int, Future[jax.Array]] = {}

    def end_of_window(self, step: int) -> int:
        return (step // self._length + 1) * self._length

    def window(self, step: int) -> jax.Array:
        """The one that holds `step`, on the devices."""
        number = step // self._length
        self._windows = {n: self._windows[n] for n in (number, number + 1) if n in self._windows}
        for wanted in sorted({number, number + 1} - self._windows.keys()):
            # Drawn here, since on the reader's thread it would queue behind the training steps.
            steps = wanted * self._length + np.arange(self._length)
            index = np.asarray(_draw(self._rows, self._seeds, steps))
            self._windows[wanted] = self._reader.submit(self._read, index)
        return self._windows[number].result()

    def _read(self, index: np.ndarray) -> jax.Array:
        shares = [
            np.split(whole, self._shards, axis=2)[number % self._shards]
            for number, whole in zip(self._numbers, index, strict=True)
        ]
        return place(self._store[np.stack(shares)])


@jax.jit
def _draw(rows: jax.tree_util.Partial, seeds: jax.Array, steps: jax.Array) -> jax.Array:
    def of_seed(seed: jax.Array) -> jax.Array:
        return jax.vmap(lambda step: rows(data_key(seed, step)))(steps)

    return jax.vmap(jax.vmap(of_seed))(seeds)
