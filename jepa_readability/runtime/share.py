"""One device's share of a batch that several devices work on."""

import dataclasses
from typing import TypeVar

import jax
import numpy as np

from jepa_readability.runtime.devices import AXIS

Tree = TypeVar("Tree")


@dataclasses.dataclass(frozen=True, eq=False)
class Share:
    """Inside a mapped function, each run of `count` devices splits the first axis of a batch.

    With a count of 1, every method returns its argument, in a mapped function or outside one.
    """

    count: int = 1
    _gathered: list[tuple[jax.Array, jax.Array]] = dataclasses.field(default_factory=list)

    def own(self, tree: Tree) -> Tree:
        """This device's examples. An array from `whole` gives its part back, and is never sent."""

        def part(x: jax.Array) -> jax.Array:
            for whole, own in self._gathered:
                if x is whole:
                    return own
            size = len(x) // self.count
            return jax.lax.dynamic_slice_in_dim(
                x, jax.lax.axis_index(AXIS) % self.count * size, size
            )

        return tree if self.count == 1 else jax.tree.map(part, tree)

    def whole(self, tree: Tree) -> Tree:
        """The examples of all the devices, in order."""

        def gather(x: jax.Array) -> jax.Array:
            whole = jax.lax.all_gather(x, AXIS, axis_index_groups=self._groups(), tiled=True)
            self._gathered.append((whole, x))
            return whole

        return tree if self.count == 1 else jax.tree.map(gather, tree)

    def mean(self, tree: Tree) -> Tree:
        """The mean over the devices, which is the same on each."""
        if self.count == 1:
            return tree
        return jax.lax.pmean(tree, AXIS, axis_index_groups=self._groups())

    def _groups(self) -> list[list[int]]:
        return np.arange(jax.lax.axis_size(AXIS)).reshape(-1, self.count).tolist()


WHOLE = Share()
