"""The whole graph study: read, embed, audit the target, train, measure, report."""

import dataclasses
import gc
import hashlib
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import jax
from tqdm.auto import tqdm

from jepa_readability import devices
from jepa_readability.audit.blocks import fitting_threads
from jepa_readability.audit.selftest import self_test
from jepa_readability.errors import require, require_range
from jepa_readability.files import read_json, write_json
from jepa_readability.graph import text
from jepa_readability.graph.ceilings import ceilings
from jepa_readability.graph.corpus import Corpus, read_corpus
from jepa_readability.graph.exam import Exam
from jepa_readability.graph.graphs import Graphs, build_graphs, sampler, take
from jepa_readability.graph.inputs import fit_scaling
from jepa_readability.graph.measuring import Examiner, Weights, allocation
from jepa_readability.graph.target_audits import audit_target
from jepa_readability.report.graph_page import write_graph_report
from jepa_readability.study import graph_folder, graph_results
from jepa_readability.study.config import coerce
from jepa_readability.study.graph_settings import GraphSetting, resolve
from jepa_readability.training import Callback, Recording, RunFolder, Trainer, default_plan, train
from jepa_readability.training.run_folder import MEASURED
from jepa_readability.training.workdir import Workdir

Path = str | os.PathLike

_CURVE_POINTS = 6


def run_graph(
    workdir: Path,
    *,
    corpus: Path | None = None,
    columns: Mapping[str, str] | None = None,
    text_model: Path | None = None,
    features: Path | None = None,
    settings: Iterable[str] | None = None,
    seeds: Iterable[int] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Does whatever part of the study `workdir` doesn't hold yet, and returns its `graph.json`.

    Args:
      workdir: the study's folder.
      corpus: papers as JSON Lines, JSON, CSV or Parquet. By default, the synthetic corpus.
      columns: from our column names to the file's, where they differ.
      text_model: an ONNX sentence model's name on the hub, or its folder. By default, MiniLM.
      features: an `.npz` or `.safetensors` of precomputed features, in place of a text model.
      settings: what to train. By default `baseline`, `repaired` and `sealed`.
      seeds: the training seeds. By default 1, 2 and 3, or 1 on the synthetic corpus.
      overrides: config values by dotted key, for all of these settings.
    """
    devices.set_up()
    synthetic = corpus is None
    chosen, recipe = resolve(settings, overrides or {}, synthetic)
    seeds = coerce("A seed", ((1,) if synthetic else (1, 2, 3)) if seeds is None else seeds, (1,))
    require(seeds, "Name at least one seed.")
    for seed in seeds:
        require_range("A seed", seed, 0, 2**31 - 1)
    require(not (text_model and features), "Give --text_model or --features, not both.")
    require(
        not (synthetic and (columns or text_model or features)),
        "--columns, --text_model and --features describe your own papers. Add --corpus=FILE.",
    )

    papers, vectors = (
        recipe.generate() if corpus is None else (read_corpus(corpus, columns=columns), {})
    )
    source = "synthetic" if synthetic else str(text_model or text.DEFAULT_MODEL)
    if features:
        vectors, source = text.read_features(features, papers.texts()), "precomputed"
    print(graph_results.describe(papers), file=sys.stderr)
    identity = {
        "papers": _digest(repr(paper).encode() for paper in papers.papers),
        "features": _digest(x.data for x in vectors.values())
        if vectors
        else text.model_identity(source),
    }
    folder = Workdir.create(workdir)
    devices.announce(default_plan())
    with graph_folder.reserving(folder, identity, chosen):
        graphs = build_graphs(papers, vectors or text.embed_texts(papers.texts(), source))
    with folder.locked():
        folder.record_versions(plan=dataclasses.asdict(default_plan()))

    with fitting_threads(*graphs.features["paper"].shape):
        self_test()
        exam = Exam.create(papers, graphs)
        if not (folder.path / graph_results.REFERENCES).exists():
            about = {
                "features": source,
                "synthetic": dataclasses.asdict(recipe) if synthetic else None,
            }
            references = _references(papers, graphs, exam, about)
            write_json(folder.path / graph_results.REFERENCES, references)
        for setting in chosen:
            graph_folder.confirm(folder, setting)
            runs = {seed: graph_folder.guarded_run(folder, setting, seed) for seed in seeds}
            _train_and_measure(setting, runs, papers, graphs, exam)
    with folder.locked():
        write_json(folder.path / "graph.json", graph_results.collect(folder))
    write_graph_report(folder.path)
    return read_json(folder.path / "graph.json")


def _digest(parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]


def _references(corpus: Corpus, graphs: Graphs, exam: Exam, about: dict) -> dict[str, Any]:
    """Everything that no model has a part in."""
    return {
        "corpus": {
            "name": corpus.name,
            "papers": len(corpus.papers),
            "left_out": corpus.left_out,
            "lacking": corpus.lacking,
            "splits": {split: len(papers) for split, papers in corpus.splits.items()},
            "nodes": {kind: len(x) for kind, x in graphs.features.items()},
            "fields": len({paper.field for paper in corpus.papers} - {""}),
            **about,
        },
        "inputs": allocation(graphs.aspect_means()),
        "controls": dict(tqdm(ceilings(corpus, graphs, exam), "ceilings", unit="system")),
        "target": audit_target(corpus, graphs),
    }


def _train_and_measure(
    setting: GraphSetting, runs: dict[int, RunFolder], corpus: Corpus, graphs: Graphs, exam: Exam
) -> None:
    runs = {s: run for s, run in runs.items() if not (run.path / MEASURED).exists()}
    if not runs:
        return
    scaling = fit_scaling(graphs, corpus.splits["train"], setting.config["inputs"])
    examiner = Examiner(setting.objective(graphs.relations()), graphs, corpus.splits, scaling)
    _train(setting, runs, examiner)
    # JAX's caches, and a reference cycle, hold the trainer with each device's copy of the papers.
    jax.clear_caches()
    gc.collect()
    for run in tqdm(runs.values(), f"{setting.name}, measuring", unit="seed"):
        if run.failed_at() is not None:
            continue
        run.guard()  # Another process may have trained it, on a config of its own.
        steps = {"untrained": 0, "trained": setting.config["train.steps"]}
        found = {
            stage: examiner.measure(_restore(run, step), exam, trained=step > 0)
            for stage, step in steps.items()
        }
        if all(found.values()):
            write_json(run.path / MEASURED, found)
        else:
            run.mark_failed(steps["trained"])


def _train(setting: GraphSetting, runs: dict[int, RunFolder], examiner: Examiner) -> None:
    training = examiner.scaling(take(examiner.graphs, examiner.splits["train"]))
    batches, recipe = sampler(training, setting.config["train.batch"]), setting.recipe()
    del training
    plan = default_plan()
    plan = dataclasses.replace(plan, steps_per_dispatch=max(plan.steps_per_dispatch, 10))
    curves = Callback(
        every=max(recipe.steps // _CURVE_POINTS, 1),
        measure=lambda state: examiner.curve_point(Weights(state.params, state.ema)),
        shown=("verdict",),
    )
    trainer = Trainer(examiner.objective, batches, recipe, plan)
    recording = Recording(save_seconds=60)
    train(trainer, runs, keep=[0], callbacks=[curves], recording=recording, name=setting.name)


def _restore(run: RunFolder, step: int) -> Weights:
    state = run.restore(step)
    return Weights(state["params"], state["opt_state"]["ema"].get("params", {}))
