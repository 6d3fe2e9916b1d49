import contextlib
import io
import json
import shutil

import jax
import numpy as np
import pandas as pd
import pytest

from jepa_readability.cli.main import main
from jepa_readability.graph.patches import report
from jepa_readability.graph.patches import study as patches
from jepa_readability.graph.patches.tu import read_tu
from jepa_readability.training.run_folder import RunFolder
from tests.graph.tu_sets import awkward_parts, write_set

SMALL = ["--steps=10", "--seeds=1,2", "--config.train.batch=12"]
SMALL += ["--config.model.width=8", "--config.model.depth=1"]
SYSTEMS = ["trained", "untrained", "size", "counts", "attributes", "majority"]
RUN = "settings/graph_jepa/seed2"


def graph(*words):
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)  # Compiling is most of the time.
    try:
        with contextlib.redirect_stdout(io.StringIO()) as out:
            main(["graph", *words])
    finally:
        jax.config.update("jax_disable_most_optimizations", before)
    return out.getvalue()


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """The folder, flags and results of two seeds on graphs of 1 to 300 nodes."""
    home = tmp_path_factory.mktemp("tu")
    flags = [f"--tu={write_set(home / 'set', awkward_parts(largest=300), 'A&B')}", *SMALL]
    return home / "study", flags, json.loads(graph(*flags, f"--workdir={home}/study", "--json"))


def test_all_systems_share_ten_folds(study):
    folder, _, results = study
    assert (results["graphs"], list(results["accuracy"])) == (24, SYSTEMS)
    table = pd.read_csv(folder / "results.csv")
    assert table.groupby("system").size()[SYSTEMS].tolist() == [20, 20, 10, 10, 10, 10]
    assert dict(table.groupby("system").accuracy.mean()) == pytest.approx(results["accuracy"])
    seeds = table[table.system == "trained"].groupby("seed").accuracy
    spread = {"folds": seeds.std().mean(), "seeds": seeds.mean().std()}
    assert results["spread"]["trained"] == pytest.approx(spread)
    assert results["accuracy"]["counts"] > 0.9 > 0.55 > results["accuracy"]["majority"]
    assert not results["published"]


def test_training_moves_the_weights_and_is_audited(study):
    folder, _, results = study
    first, last = (RunFolder(folder / RUN).restore(step) for step in (0, 10))
    for part in (
        lambda c: c["variables"]["batch_stats"],
        lambda c: c["opt_state"]["ema"]["params"],
    ):
        assert not np.array_equal(*(jax.tree.leaves(part(c))[0] for c in (first, last)))
    assert [row["step"] for row in results["curves"][0] if "bits" in row] == list(range(0, 11, 2))


def test_a_stopped_seed_resumes_to_the_same_results(study, tmp_path):
    folder, flags, results = study
    copy = shutil.copytree(folder, tmp_path / "copy")
    shutil.rmtree(copy / RUN / "checkpoints/10")
    (copy / RUN / "measured.json").unlink()
    assert json.loads(graph(*flags, f"--workdir={copy}", "--json")) == results


def test_a_finished_study_reports_and_trains_nothing(study, command, monkeypatch):
    folder, flags, results = study
    monkeypatch.delattr("jepa_readability.study.run.train")
    assert f"{results['accuracy']['untrained']:.3f}" in graph(*flags, f"--workdir={folder}")
    (folder / "report.html").unlink()
    command("report", folder)
    page = (folder / "report.html").read_text()
    assert "A&amp;B" in page and "A&B" not in page and "their own targets" in page
    assert "10/10" in command("status", folder)


def test_a_folder_keeps_to_its_graphs_and_config(study, tmp_path, refusal):
    words = "graph", *study[1], f"--workdir={study[0]}"
    assert "targets was 3 and is now 1" in refusal(*words, "--config.model.targets=1")
    assert "graphs was" in refusal(*words, f"--tu={write_set(tmp_path, awkward_parts())}")
    assert "holds a graph classification study" in refusal("graph", words[-1])


@pytest.mark.parametrize(
    ("low", "high", "words"), [(0.01, 0.1, "raised"), (0, 0.1, "nothing"), (-0.1, -0.01, "lowered")]
)
def test_training_is_judged_by_its_interval(study, low, high, words):
    leads = study[2]["lead_over"] | {"untrained": {"value": 0.05, "low": low, "high": high}}
    assert words in next(report.findings(study[2] | {"lead_over": leads})).headline


@pytest.mark.parametrize("best", SYSTEMS[1:])
def test_the_model_is_set_against_the_best_reference(study, best):
    accuracy = dict.fromkeys(SYSTEMS, 0.5) | {"trained": 0.9, best: 0.8}
    assert best in list(report.findings(study[2] | {"accuracy": accuracy}))[1].headline


@pytest.mark.slow
def test_a_diverged_seed_leaves_the_controls(study, tmp_path):
    with pytest.raises(SystemExit, match="seed 1, failed"):
        graph(*study[1], f"--workdir={tmp_path}", "--config.train.learning_rate=1e9")
    accuracy = json.loads((tmp_path / "classification.json").read_text())["accuracy"]
    assert accuracy == study[2]["accuracy"] | {"trained": None, "untrained": None}


def test_a_published_recipe_goes_by_the_set_s_name(tmp_path):
    graphs = read_tu(write_set(tmp_path, awkward_parts(), "PROTEINS"))
    config = patches.PatchSetting.create(graphs, {"train.batch": 10, "model.targets": 1}).config
    assert (config.train.steps, config.patches.walk_steps, config.model.targets) == (30 * 3, 20, 1)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("--corpus=papers.csv", "--tu has no use for --corpus"),
        ("--config.model.loss=cosine", "Unknown config key"),
        ("--config.model.width=12", "multiple of 8"),
        ("--config.patches.count=3", "below patches.count"),
        ("--config.train.epochs=2", "not both"),
        ("--steps=0", "train.steps must be between"),
        ("--json", "Lower train.batch"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(tmp_path, refusal, monkeypatch, word, message):
    monkeypatch.setattr(patches, "_MOST_BYTES", 1000)
    words = f"--tu={write_set(tmp_path, awkward_parts())}", f"--workdir={tmp_path}/study"
    assert message in refusal("graph", *words, "--steps=1", word)
    assert not (tmp_path / "study").exists()


def test_one_class_is_refused(tmp_path, refusal):
    write_set(tmp_path, awkward_parts() | {"graph_labels": [1] * 24})
    assert "have [24]" in refusal("graph", f"--tu={tmp_path}", f"--workdir={tmp_path}/study")
