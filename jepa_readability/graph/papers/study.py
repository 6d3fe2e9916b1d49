"""The study of Graph-JEPA on papers: its settings, and the function behind `graph`."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jepa_readability.audit.linalg import fitting_threads
from jepa_readability.audit.summaries import self_test
from jepa_readability.graph.papers import text
from jepa_readability.graph.papers.corpus import read_corpus
from jepa_readability.graph.papers.evaluate import (
    EmbeddedCorpus,
    Inference,
    Papers,
    Retrieval,
    Weights,
)
from jepa_readability.graph.papers.graphs import INPUTS
from jepa_readability.graph.papers.links import citations, field_names, link_kinds
from jepa_readability.graph.papers.objective import (
    FrozenPredictor,
    GraphJEPA,
    GraphJEPAConfig,
    GraphOptimizerConfig,
)
from jepa_readability.graph.papers.presets import CONTROL, DEFAULTS, SETTINGS, resolve
from jepa_readability.graph.papers.results import REFERENCES_FILE, collect
from jepa_readability.graph.setting import GraphSetting
from jepa_readability.objectives import Objective
from jepa_readability.probes.protocol import Evaluator
from jepa_readability.runtime import devices
from jepa_readability.runtime.config import Keys, flatten, nest
from jepa_readability.runtime.errors import note, require, require_choice, require_range
from jepa_readability.runtime.files import read_json, write_json
from jepa_readability.runtime.options import option
from jepa_readability.runtime.plan import default_plan
from jepa_readability.study import register
from jepa_readability.study.kinds import require_kind
from jepa_readability.study.run import execute
from jepa_readability.study.sweep import Sweep, read_seeds
from jepa_readability.training.loop import Callback
from jepa_readability.training.run_folder import RunFolder
from jepa_readability.training.workdir import Workdir

_CURVE_POINTS = 6
_WARMUP_SHARE = 0.05


@dataclasses.dataclass(frozen=True)
class PaperSetting(GraphSetting):
    """`data` may come later, so that a mistake in the config is found before any is read."""

    kind = "graph"
    data: Any = None

    @classmethod
    def create(cls, name: str, keys: Keys) -> "PaperSetting":
        require_choice("inputs", keys["inputs"], INPUTS)
        require_choice("train.schedule", keys["train.schedule"], ("constant", "cosine"))
        require_range("neighbours", keys["neighbours"], 1, 1000)
        keys = keys | {"links": ",".join(link_kinds(keys["links"]))}
        require_range("train.batch", keys["train.batch"], 2, 8192)
        plan = dataclasses.asdict(default_plan())
        plan["steps_per_dispatch"] = max(plan["steps_per_dispatch"], 10)
        fixed = flatten({"plan": plan}) | {"record.save_seconds": 60, "measure.steps": (0,)}
        setting = cls(name, nest(keys | fixed))
        _ = setting.optimizer, GraphJEPAConfig(**setting.config.get("model", {}))
        return setting

    @classmethod
    def defaults(cls) -> Keys:
        return DEFAULTS

    @property
    def identity(self) -> Keys:
        keys = {key: value for key, value in flatten(self.config).items() if key in DEFAULTS}
        return keys | ({"citations": self.source.links_digest} if "cites" in self.links else {})

    @property
    def links(self) -> tuple[str, ...]:
        return link_kinds(self.config.links)

    @functools.cached_property
    def source(self) -> Papers:
        return Papers(
            self.data,
            self.config.inputs,
            self.links,
            self.config.neighbours,
            GraphJEPAConfig(**self.config.get("model", {})),
        )

    @property
    def objective(self) -> Objective:
        if self.name == CONTROL:
            return FrozenPredictor()
        return GraphJEPA(
            self.data.graphs.relations(), GraphJEPAConfig(**self.config.model), self.links
        )

    @property
    def optimizer(self) -> GraphOptimizerConfig:
        steps, rate = self.config.train.steps, self.config.train.learning_rate
        if self.config.train.schedule == "constant":
            return GraphOptimizerConfig(steps, 0, (rate, rate, rate))
        return GraphOptimizerConfig(steps, round(_WARMUP_SHARE * steps), (0.0, rate, 0.0))

    @functools.cached_property
    def _inference(self) -> Inference:
        return self.source.inference(self.objective)

    def callbacks(self) -> list[Callback]:
        every, point = max(self.config.train.steps // _CURVE_POINTS, 1), self._inference.curve_point
        return [Callback(every, lambda s: point(Weights(s.params, s.ema)), shown=("verdict",))]

    @property
    def evaluator(self) -> Evaluator:
        return Retrieval()

    def model(self, run: RunFolder, seed: int, step: int, copy: str) -> tuple[Any, list[dict]]:
        return self._inference, super().model(run, seed, step, copy)[1]

    def prepare_report(self, folder: Workdir) -> None:
        if not (folder.path / REFERENCES_FILE).exists():
            write_json(folder.path / REFERENCES_FILE, self.data.references())
        with folder.locked():
            write_json(folder.path / "graph.json", collect(folder, SETTINGS))


def run_graph(
    workdir: str | os.PathLike,
    *,
    corpus: str | os.PathLike | None = None,
    columns: Mapping[str, str] | None = None,
    sections: Mapping[str, str] | None = None,
    text_model: str | os.PathLike | None = None,
    features: str | os.PathLike | None = None,
    settings: Iterable[str] | None = None,
    seeds: Iterable[int] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Does whatever part of the study `workdir` doesn't hold yet, and returns its `graph.json`.

    Args:
      workdir: the study's folder.
      corpus: papers as JSON Lines, JSON, CSV or Parquet. By default, the synthetic corpus.
      columns: from our column names to the file's, where they differ.
      sections: for abstracts as lists of `sentences` and `labels`, from a label to `summary`,
        `method`, `result`, `claims` or `none`. The usual headings need no entry.
      text_model: an ONNX sentence model's name on the hub, or its folder. By default, MiniLM.
      features: an `.npz` or `.safetensors` of precomputed features, in place of a text model.
      settings: what to train. By default `baseline`, `repaired` and `sealed`.
      seeds: the training seeds. By default 1, 2 and 3, or 1 on the synthetic corpus.
      overrides: config values by dotted key, for all of these settings.

    Returns:
      The content of `graph.json`, whose keys `docs/reference/folders.md` describes.

    Examples:
      >>> small = {"train.steps": 2, "train.batch": 8, "model.depth": 0, "synthetic.papers": 30}
      >>> jr.run_graph("study", settings=["baseline"], overrides=small)["papers"]
      30
    """
    devices.set_up()
    synthetic = corpus is None
    configs, generator = resolve(settings, overrides or {}, synthetic)
    chosen = [PaperSetting.create(name, keys) for name, keys in configs.items()]
    seeds = read_seeds(((1,) if synthetic else (1, 2, 3)) if seeds is None else seeds)
    require(
        not (text_model and features),
        f"Give {option('text_model')} or {option('features')}, not both.",
    )
    require(
        not (synthetic and (columns or sections or text_model or features)),
        f"{option('columns')}, {option('sections')}, {option('text_model')} and "
        f"{option('features')} are for your own papers. Add {option('corpus')}.",
    )

    if corpus is None:
        data = EmbeddedCorpus(*generator.generate(), "synthetic", dataclasses.asdict(generator))
    else:
        papers = read_corpus(corpus, columns=columns, sections=sections)
        vectors = text.read_features(features, papers.texts()) if features else {}
        origin = "precomputed" if features else str(text_model or text.DEFAULT_MODEL)
        data = EmbeddedCorpus(papers, vectors, origin)
    note(data.corpus.describe())
    if "cites" in chosen[0].links:
        data = dataclasses.replace(data, cites=citations(data.corpus))
    if "field" in chosen[0].links:
        hubs = generator.hubs() if synthetic else _hubs(data, features)
        data = dataclasses.replace(data, hubs=hubs)
    sweep = Sweep(None, [dataclasses.replace(setting, data=data) for setting in chosen], seeds)
    with _reserved(Workdir.create(workdir), sweep):
        shape = data.graphs.features["paper"].shape
    with fitting_threads(*shape):
        self_test()
        return read_json(execute(workdir, sweep).path / "graph.json")


def _hubs(data: EmbeddedCorpus, features: str | os.PathLike | None) -> np.ndarray:
    """The features of the fields' names."""
    names = {"field": field_names(data.corpus)}
    if not features:
        return text.embed_texts(names, data.origin)["field"]
    hubs = text.read_features(features, names)["field"]
    same = hubs.shape[1] == data.vectors["paper"].shape[1]
    require(same, f"`field` in {features} must be as wide as `paper`.")
    return hubs


@contextlib.contextmanager
def _reserved(folder: Workdir, sweep: Sweep) -> Iterator[None]:
    """Keeps the folder for this corpus. If the block fails, a new folder is free again."""
    marker, identity = folder.path / "corpus.json", sweep.settings[0].source.identity

    def in_use() -> bool:
        return bool(folder.configs()) or (folder.path / REFERENCES_FILE).exists()

    def reserve() -> None:
        with folder.locked():
            require_kind(folder, PaperSetting.kind)
            require(
                marker.exists() or not in_use(),
                f"{marker} is missing, so nothing says which papers the results are of. Restore "
                f"it, or use a new {option('workdir')}. `report` works without it.",
            )
            remedy = (
                "The folder is for a study of other papers or features. Use a new "
                f"{option('workdir')}."
            )
            register.check_unchanged(marker, identity, {}, remedy)
            register.check(folder, sweep, measures=False)
            write_json(marker, identity)

    reserve()
    try:
        yield
    except BaseException:
        with folder.locked():
            if not in_use():
                marker.unlink(missing_ok=True)
        raise
    reserve()  # Another process on this corpus may have failed, and freed the folder.
