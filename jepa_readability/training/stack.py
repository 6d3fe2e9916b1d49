"""Seeds side by side on the devices of every host, and what the hosts after the first do."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
from numpy.typing import ArrayLike

from jepa_readability.runtime import signals
from jepa_readability.runtime.devices import place
from jepa_readability.runtime.errors import require
from jepa_readability.runtime.hosts import STOP, Hosts
from jepa_readability.runtime.plan import Plan
from jepa_readability.training.trainer import Layout, State, Trainer, data_key


class Stack:
    """The states that train together. The other hosts repeat each call, in `follow`."""

    def __init__(self, trainer: Trainer, layout: Layout) -> None:
        self.trainer, self.layout, self._hosts = trainer, layout, trainer.hosts
        self._hosts.order("create", plan=dataclasses.asdict(trainer.plan), layout=layout)
        self._devices = layout.groups * layout.shards // self._hosts.count
        self._mapped = trainer.mapped(layout)
        self._source = place(jax.tree.map(self._copies, trainer.source))
        self._prefetcher = Prefetcher(trainer, layout) if trainer.stream else None
        self.signal = 0  # One that has reached another host.

    def _copies(self, x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, (self._devices, *np.shape(x)))

    def _by_device(self, x: ArrayLike) -> np.ndarray:
        """From (places, ...) to this host's (devices, seeds on each, ...)."""
        grouped = np.reshape(x, (*self.layout[:2], *np.shape(x)[1:]))
        return self._hosts.own(grouped.repeat(self.layout.shards, axis=0))

    def _by_place(self, x: jax.Array) -> np.ndarray:
        """The inverse, which takes each seed from the first of its devices."""
        here = min(self.layout.shards, self._devices)
        groups = self._hosts.gathered(np.array(x)[::here])[:: self.layout.shards // here]
        return groups.reshape(-1, *x.shape[2:])

    def _blank(self) -> State:
        places = self.layout.places
        return jax.tree.map(lambda x: np.zeros((places, *x.shape), x.dtype), self.trainer.shapes)

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        """The step, which `advance` then needn't compile."""
        self._hosts.order("compile")
        states = place(jax.tree.map(self._by_device, self._blank()))
        counts = self._by_device(np.zeros(self.layout.places, np.int32))
        rows = self._prefetcher and self._prefetcher.blank()
        return self._mapped.lower(states, counts, self._source, rows).compile()

    def memory(self) -> int:
        """The bytes that `advance` needs on each device."""
        used = self.compiled.memory_analysis()
        return used.temp_size_in_bytes + used.argument_size_in_bytes  # type: ignore[union-attr]

    def load(self, states: Sequence[State] = ()) -> "Stack":
        """Puts states on the devices. Copies of the last fill spare places."""
        self._hosts.order("load")
        filled = [*states, *list(states[-1:]) * (self.layout.places - len(states))]
        stacked = jax.tree.map(lambda *xs: np.stack(xs), *filled) if states else self._blank()
        stacked = self._hosts.from_leader(stacked)
        self._steps = np.array(stacked.step)
        self._states = place(jax.tree.map(self._by_device, stacked))
        if self._prefetcher:
            self._prefetcher.start(self._by_device(stacked.seed))
        return self

    def reach(self, step: int) -> int:
        """The furthest step that one `advance` from `step` may go to."""
        if self._prefetcher:
            return self._prefetcher.end_of_window(step)
        return step + self.trainer.plan.steps_per_dispatch

    def advance(self, counts: Sequence[int] | np.ndarray = ()) -> dict[str, np.ndarray]:
        """Gives each place its own number of steps, and returns their metrics (places, steps)."""
        self._hosts.order("advance")
        padded = np.zeros(self.layout.places, np.int32)
        padded[: len(counts)] = counts
        padded = self._hosts.from_leader(padded)
        first = int(min(self._steps[padded > 0], default=0))
        rows = self._prefetcher and self._prefetcher.window(first)
        self._states, logs = self._mapped(self._states, self._by_device(padded), self._source, rows)
        self._steps += padded
        logs = jax.tree.map(self._by_place, logs)
        others = self._hosts.gathered(np.array([self.signal], np.int32))[1:]
        self.signal = int(others.max(initial=0))
        return logs

    def states(self) -> list[State]:
        """Each place's state, as host arrays."""
        self._hosts.order("states")
        flat = jax.tree.map(self._by_place, self._states)
        return [jax.tree.map(lambda x, i=i: x[i, ...], flat) for i in range(self.layout.places)]


def follow(hosts: Hosts, trainer_for: Callable[..., Trainer]) -> None:
    """Obeys the first host until it stops. `trainer_for` takes the details of a `train` order.

    A signal goes to the first host, which saves, and takes effect here after that.
    """
    with signals.holding() as interrupted:
        while (order := hosts.next_order())[0] != STOP:
            action, details = order
            if action == "train":
                trainer = trainer_for(**details)
            elif action == "create":
                planned = dataclasses.replace(trainer, plan=Plan(**details["plan"]))
                stack = Stack(planned, Layout(*details["layout"]))
            elif action == "compile":
                stack.memory()
            else:
                stack.signal = max(interrupted.numbers, default=0)
                getattr(stack, action)()
    require(not order[1]["failed"], "The first host has stopped; its log says why.")


class Prefetcher:
    """Reads the stored rows of the next window of steps while the devices work on this one.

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
