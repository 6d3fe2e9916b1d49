"""A set of graphs as a source."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jepa_readability.data.source import BatchFunction, ProbeSet, Source
from jepa_readability.data.statistics import Splits
from jepa_readability.graph.patches.batches import Store, build_store, sampler
from jepa_readability.graph.patches.tu import GraphSet
from jepa_readability.runtime.plan import Plan


@dataclasses.dataclass(frozen=True, eq=False)
class PatchedGraphs(Source):
    """The graphs, and the options of `build_store`. Training sees all of them, and no class."""

    graphs: GraphSet
    options: Mapping[str, Any]

    @functools.cached_property
    def identity(self) -> Mapping[str, Any]:  # type: ignore[override]
        digest = hashlib.sha256()
        for array in jax.tree.leaves(self.graphs[1:]):
            digest.update(repr(array.shape).encode() + array.tobytes())
        return {"graphs": digest.hexdigest()[:16]}

    @functools.cached_property
    def store(self) -> Store:
        return build_store(self.graphs, **self.options)

    def batches(self, size: int, plan: Plan) -> BatchFunction:
        return sampler(self.store, self.options["count"], size)

    def probe_set(self, size: int, plan: Plan) -> ProbeSet:
        """Cross-validation gives every graph a turn in each role."""
        every = np.arange(len(self.graphs.classes))
        return ProbeSet(self.store, {"class": self.graphs.classes}, Splits(every, every, every))
