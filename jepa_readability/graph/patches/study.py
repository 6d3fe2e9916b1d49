"""The study of the original Graph-JEPA on a set of graphs, and `run_tu`."""

import dataclasses
import functools
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

from jepa_readability.graph.patches.batches import PatchedGraphs, size_buckets
from jepa_readability.graph.patches.evaluate import Classification, check_classes, controls
from jepa_readability.graph.patches.objective import HEADS, PatchJEPA
from jepa_readability.graph.patches.report import collect
from jepa_readability.graph.patches.tu import GraphSet, read_tu
from jepa_readability.graph.setting import GraphSetting
from jepa_readability.probes.protocol import Evaluator
from jepa_readability.runtime import devices
from jepa_readability.runtime.config import Keys, flatten, nest, typed
from jepa_readability.runtime.errors import note, require, require_range
from jepa_readability.runtime.files import read_json, write_json
from jepa_readability.runtime.plan import Plan, default_plan
from jepa_readability.study import register
from jepa_readability.study.run import execute
from jepa_readability.study.sweep import Sweep, read_seeds
from jepa_readability.training import OptimizerConfig
from jepa_readability.training.workdir import CLASSIFICATION, Workdir

NAME = "graph_jepa"
DEFAULTS: Keys = flatten(
    {
        "patches": {"count": 32, "drop": 0.3, "draws": 10, "walk_steps": 15, "attributes": True},
        "model": {"width": 512, "depth": 4, "targets": 3},
        "train": {"epochs": 50, "steps": 0, "batch": 128, "learning_rate": 5e-4},
    }
)
# Where the published recipe for a set differs.
RECIPES: dict[str, Keys] = {
    "PROTEINS": {
        "patches.walk_steps": 20,
        "patches.attributes": False,
        "model.targets": 2,
        "train.epochs": 30,
    }
}
_RANGES = {
    "patches.count": (2, 128),
    "patches.drop": (0, 1),
    "patches.draws": (1, 100),
    "patches.walk_steps": (1, 100),
    "model.width": (HEADS, 2048),
    "model.depth": (1, 24),
    "model.targets": (1, 127),
    "train.epochs": (1, 10**6),
    "train.steps": (1, 10**9),
    "train.batch": (2, 4096),
    "train.learning_rate": (0, 10**9),
}
_AUDITS = 5
_MOST_BYTES, _SIDE_BY_SIDE_BYTES = 32e9, 5e8  # Of a step's activations.


@dataclasses.dataclass(frozen=True)
class PatchSetting(GraphSetting):
    kind = "patches"
    graphs: GraphSet

    @classmethod
    def create(cls, graphs: GraphSet, overrides: Keys) -> "PatchSetting":
        keys = DEFAULTS | RECIPES.get(graphs.name, {}) | overrides
        require(keys["model.width"] % HEADS == 0, f"model.width must be a multiple of {HEADS}.")
        require(
            keys["model.targets"] < keys["patches.count"],
            "One patch is the context, so model.targets must be below patches.count.",
        )
        batch = keys["train.batch"] = min(keys["train.batch"], len(graphs.classes))
        in_epochs = keys.pop("train.epochs") * math.ceil(len(graphs.classes) / batch)
        steps = keys["train.steps"] = keys["train.steps"] or in_epochs
        fixed = {
            "plan": dataclasses.asdict(default_plan()),
            "record": {"log_every": max(steps // 500, 1), "save_seconds": 120},
            "audit": {"every": max(steps // _AUDITS, 1), "events": batch},
            "measure": {"steps": (0,)},
        }
        return cls(NAME, nest(keys | flatten(fixed)), graphs)

    @property
    def identity(self) -> Keys:
        keys = {key: value for key, value in flatten(self.config).items() if key in DEFAULTS}
        return keys | dict(self.source.identity)

    @functools.cached_property
    def source(self) -> PatchedGraphs:
        return PatchedGraphs(self.graphs, self.config.patches.to_dict())

    @property
    def objective(self) -> PatchJEPA:
        nodes, edges = (int(features.labels.max()) + 1 for features in self.source.store[:2])
        return PatchJEPA(nodes, edges, **self.config.model)

    @property
    def optimizer(self) -> OptimizerConfig:
        train = self.config.train
        return OptimizerConfig(train.steps, 0, (train.learning_rate,) * 3, weight_decay=(0, 0))

    @property
    def _step_bytes(self) -> int:
        """An estimate. In dense graphs most edges are copied into most patches."""
        room = size_buckets(self.source.store, self.config.train.batch)[1]
        return 4 * self.config.model.width * (16 * room.copies + 4 * room.edges + room.edge_copies)

    @property
    def plan(self) -> Plan:
        """A CPU's cores share one memory, so there large steps take turns, each on all cores."""
        plan = super().plan
        large = plan.kernels == "cpu" and self._step_bytes > _SIDE_BY_SIDE_BYTES
        return dataclasses.replace(plan, seeds_at_once=1) if large else plan

    def check_memory(self) -> None:
        """A CPU states no limit."""
        need = self._step_bytes
        require(
            need <= _MOST_BYTES,
            f"A batch of these graphs needs about {need / 1e9:.0f} GB, and the limit is "
            f"{_MOST_BYTES / 1e9:.0f}. Lower train.batch, patches.count or model.width.",
        )

    @property
    def evaluator(self) -> Evaluator:
        return Classification(batch=self.config.train.batch)

    def prepare_report(self, folder: Workdir) -> None:
        scores = controls(self.graphs)
        with folder.locked():
            register.confirm(folder, self)
            write_json(folder.path / CLASSIFICATION, collect(folder, NAME, self.graphs, scores))


def run_tu(
    workdir: str | os.PathLike,
    tu: str | os.PathLike,
    *,
    seeds: Iterable[int] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Trains Graph-JEPA on a set of graphs, and classifies them beside controls.

    Args:
      workdir: the study's folder. Work that it holds already is kept.
      tu: a folder or `.zip` in the TU format.
      seeds: the training seeds. By default 1, 2 and 3.
      overrides: config values by dotted key, which beat the published recipe.

    Returns:
      The folder's `classification.json`, whose keys `docs/reference/folders.md` lists.

    Examples:
      >>> nodes = np.arange(1, 81)  # Twenty paths of four nodes, in the TU format.
      >>> edges = np.c_[nodes, nodes + 1][nodes % 4 > 0]
      >>> parts = {"A": edges, "graph_indicator": (nodes + 3) // 4, "graph_labels": nodes[:20] % 2}
      >>> for part, rows in parts.items():
      ...     np.savetxt(f"PATHS_{part}.txt", rows, "%d", ", ")
      >>> small = {"train.steps": 2, "train.batch": 4, "model.width": 8, "patches.count": 2}
      >>> jr.run_tu("study", ".", seeds=[1], overrides=small | {"model.targets": 1})["name"]
      'PATHS'
    """
    devices.set_up()
    chosen = typed(overrides or {}, DEFAULTS, "graph")
    for key in chosen.keys() & _RANGES.keys():
        require_range(key, chosen[key], *_RANGES[key])
    require({"train.epochs", "train.steps"} - chosen.keys(), "Give epochs or steps, not both.")
    seeds, graphs = read_seeds((1, 2, 3) if seeds is None else seeds), read_tu(tu)
    check_classes(graphs)
    setting = PatchSetting.create(graphs, chosen)
    folder, sweep = Workdir.peek(workdir), Sweep(None, [setting], seeds)
    register.check(folder, sweep, measures=False)
    recipe = {k: v for k, v in RECIPES.get(graphs.name, {}).items() if k not in chosen}
    sizes = f"{graphs.name}: {len(graphs.classes):,} graphs, {len(graphs.graph_of):,} nodes."
    note(f"{sizes} Its published recipe sets {recipe}." if recipe else sizes)
    if not folder.has_work(NAME):
        setting.check_memory()
    return read_json(execute(workdir, sweep).path / CLASSIFICATION)
