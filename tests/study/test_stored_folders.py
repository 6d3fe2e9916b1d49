"""Folders written by release 0.1.0, under a release whose config has gained keys."""

import dataclasses
import hashlib
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import jepa_readability
from jepa_readability.encoders import saved
from jepa_readability.graph.papers import presets
from jepa_readability.graph.papers import study as papers
from jepa_readability.graph.papers.objective import GraphJEPAConfig
from jepa_readability.models import Encoder
from jepa_readability.objectives import IJEPA
from jepa_readability.report.scores import read_results
from jepa_readability.runtime.plan import Plan, default_plan
from jepa_readability.showers import setting as showers
from jepa_readability.simulator import World
from jepa_readability.study import custom, factors, setting
from jepa_readability.study import run as running
from jepa_readability.training import migrate
from jepa_readability.training.run_folder import RunFolder
from tests import tiny
from tests.study.stored import (
    GRAPH,
    HOME,
    STUDY,
    TESTS,
    images_command,
    patches_command,
    planted_command,
    save_command,
)


@pytest.fixture
def new_fields(monkeypatch):
    """Gives the encoder, the world, an objective, the plan and the graph's model a field each."""

    class NewEncoder(Encoder):
        novel: int = 7

    class NewIJEPA(IJEPA):
        novel: int = 7

    world, plan, model = (
        dataclasses.make_dataclass("New", [("novel", int, 7)], bases=(base,), frozen=True)
        for base in (World, Plan, GraphJEPAConfig)
    )
    for module in (saved, factors, setting, showers):
        for name, cls in (("Encoder", NewEncoder), ("World", world), ("Plan", plan)):
            monkeypatch.setattr(module, name, cls, raising=False)
    monkeypatch.setattr(factors, "default_plan", lambda: plan(**dataclasses.asdict(default_plan())))
    monkeypatch.setitem(custom.OBJECTIVES, "ijepa", NewIJEPA)
    monkeypatch.setitem(custom.TRAINABLE, "ijepa", NewIJEPA)
    monkeypatch.setitem(showers.WORLD, "world.novel", 7)
    monkeypatch.setattr(showers, "_published", showers._published.__wrapped__)
    monkeypatch.setattr(papers, "GraphJEPAConfig", model)
    for table in (presets.DEFAULTS, presets.KEYS):
        monkeypatch.setitem(table, "model.novel", 7)


def test_a_stored_study_opens_and_reports_as_it_did(study, new_fields, command, refusal):
    stored = pd.read_csv(study / "results.csv")
    assert "20/40" in command("status", study)
    command("report", study)
    pd.testing.assert_frame_equal(pd.read_csv(study / "results.csv")[stored.columns], stored)
    assert "scores of linear are outdated" in (study / "report.html").read_text()
    assert "How views are built" in (study / "report.html").read_text()
    encoder = jepa_readability.load_encoder(study / HOME / "seed1")
    assert encoder(np.ones((2, 16, 16, 4))).shape == (2, 16, 8)
    (study / "format.json").write_text('{"format": 99}')
    assert "Upgrade" in refusal("report", study)


@pytest.mark.slow
def test_a_stored_study_resumes(study, new_fields, command):
    stored = pd.read_csv(study / "results.csv")
    for path in study.glob(f"{HOME}/seed1/measurements/*"):
        path.unlink()
    command(*STUDY, f"--workdir={study}", "--stages=train,measure", "--config.plan.novel=8")
    results = pd.read_csv(study / "results.csv")
    np.testing.assert_allclose(results.score[results.step <= 20], stored.score, atol=0.02)
    metrics = RunFolder(study / HOME / "seed1").metrics()
    assert [row["step"] for row in metrics] == list(range(41))
    assert metrics[-1]["loss"] == pytest.approx(0.435132, rel=1e-3)  # As 0.1.0 itself goes on.


def test_a_new_key_is_held_to_its_earlier_value(study, new_fields, refusal, monkeypatch):
    words = *STUDY, f"--workdir={study}"
    assert "encoder.novel was 7 and is now 8" in refusal(*words, "--config.encoder.novel=8")
    monkeypatch.setitem(migrate.EARLIER, "showers", {"world.novel": 0})
    assert "world.novel was 0 and is now 7" in refusal(*words)


def register(study, settings, **changes):
    sweep, _ = running.prepare(
        None, None, [1], {"settings": settings}, tiny.CONFIG | changes, workdir=study
    )
    return sweep.settings[0], running.register(study, sweep, True)


def test_old_and_new_settings_share_a_table(study, new_fields):
    register(study, {"new": {"base": tiny.SETTING, "ijepa.novel": 8}})
    results = read_results(running.Workdir(study))
    assert set(results["ijepa.novel"][results.setting == tiny.SETTING]) == {7}


def test_an_unfinished_probe_is_still_found(study, new_fields):
    method = {"events": 240, "steps": 40_000, "seeds": [0, 1], "patience": 0}
    (study / HOME / "attention.json").write_text(
        json.dumps({f"probe.{key}": value for key, value in method.items()})
    )
    both = [json.loads((study / HOME / "config.json").read_text()), method]
    digest = hashlib.sha256(json.dumps(both, sort_keys=True).encode()).hexdigest()[:16]
    path = study / HOME / f"seed1/measurements/step20-ema-attention-spots30.{digest}.npz"
    path.touch()
    chosen, folder = register(study, [tiny.SETTING], **{"measure.probes": "attention"})
    (job,) = chosen.jobs(folder.run(tiny.SETTING, 1), 20)
    assert running.checkpoint_path(study / HOME, job) == path


@pytest.mark.slow
def test_a_stored_graph_study_reports_and_resumes(graph, new_fields, command, refusal):
    stored = pd.read_csv(graph / "results.csv")
    (graph / "results.csv").unlink()
    command("report", graph)
    pd.testing.assert_frame_equal(pd.read_csv(graph / "results.csv")[stored.columns], stored)
    assert "6/6" in command("status", graph)
    words = *GRAPH, f"--workdir={graph}"
    assert "model.novel was 7 and is now 8" in refusal(*words, "--config.model.novel=8")
    (graph / "settings/baseline/seed1/measured.json").unlink()
    shutil.rmtree(graph / "settings/baseline/seed1/checkpoints/6")
    command(*words)
    np.testing.assert_allclose(pd.read_csv(graph / "results.csv").bits, stored.bits, atol=0.05)


@pytest.mark.parametrize("kind", ["images", "patches"])
def test_other_kinds_of_folder_report_as_they_did(tmp_path, command, no_figures, kind):
    folder = shutil.copytree(TESTS / f"format1_{kind}", tmp_path / kind)
    stored = pd.read_csv(folder / "results.csv")
    (folder / "results.csv").unlink()
    command("report", folder)
    pd.testing.assert_frame_equal(pd.read_csv(folder / "results.csv")[stored.columns], stored)


def test_a_stored_study_of_images_resumes(tmp_path, command):
    folder = shutil.copytree(TESTS / "format1_images", tmp_path / "study")
    command(*images_command(tmp_path), f"--workdir={folder}", "--stages=train,measure")
    expected = pd.read_csv(TESTS / "format1_images_resumed.csv")
    found = pd.read_csv(folder / "results.csv")
    # Both probes have changed, and `height` is whole numbers, which are now classes.
    keys = ["setting", "step", "probe", "target", "metric"]
    same = expected[(expected.probe == "ridge") & (expected.target == "kind")].merge(found, on=keys)
    assert len(same) == 7 and same.score_x.tolist() == pytest.approx(
        same.score_y.tolist(), abs=0.03
    )
    assert not found.outdated.any() and set(found.pooling) == {"mean", "none"}
    for path in (TESTS / "format1_images").glob("settings/*/*/measurements/*.json"):
        kept = folder / path.parent.relative_to(TESTS / "format1_images") / "outdated" / path.name
        assert kept.read_bytes() == path.read_bytes()
    for name, loss in ((tiny.SETTING, 0.433625), ("simclr_shared", 1.939818)):
        last = RunFolder(folder / "settings" / name / "seed1").metrics()[-1]
        assert last["loss"] == pytest.approx(loss, rel=1e-4)


@pytest.mark.slow
def test_a_stored_classification_study_resumes(tmp_path, command, no_figures):
    folder = shutil.copytree(TESTS / "format1_patches", tmp_path / "study")
    run, stored = (
        RunFolder(folder / "settings/graph_jepa/seed1"),
        pd.read_csv(folder / "results.csv"),
    )
    losses = [row["loss"] for row in run.metrics()[1:]]
    (run.path / "measured.json").unlink()
    shutil.rmtree(run.path / "checkpoints/10")
    command(*patches_command(tmp_path), f"--workdir={folder}")
    found = pd.read_csv(folder / "results.csv").query("system != 'attributes'")  # A newer control.
    pd.testing.assert_frame_equal(found.reset_index(drop=True), stored)
    assert [row["loss"] for row in run.metrics()[1:]] == pytest.approx(losses, rel=0.02)


def test_a_stored_encoder_gives_the_same_tokens(tmp_path):
    images_command(tmp_path)
    encoder = jepa_readability.load_encoder(TESTS / "format1_encoder.safetensors")
    token = encoder(np.load(tmp_path / "bars.npz")["images"][:2])[1, 3, :4]
    np.testing.assert_allclose(token, [-0.157388, -0.323197, -1.967770, 1.108822], atol=1e-5)


def test_a_stored_planted_study_resumes_to_the_same_losses_and_movement(tmp_path, command):
    folder = shutil.copytree(TESTS / "format1_planted", tmp_path / "study")
    for path in folder.glob("settings/*/*/measurements/*"):  # So that every score is made anew.
        path.unlink()
    command(*planted_command(tmp_path), f"--workdir={folder}", "--stages=train,measure")
    expected = pd.read_csv(TESTS / "format1_planted_resumed.csv")
    found = pd.read_csv(folder / "results.csv")[expected.columns]
    gained = found.target.str.startswith("planted_")
    assert found.target[gained].nunique() == 3
    found = found[~gained].reset_index(drop=True)
    # Ridge and kNN have changed since, but they meet the same 25 test rows.
    changed = expected.probe.isin(["ridge", "knn"])
    pd.testing.assert_frame_equal(found[~changed], expected[~changed], atol=1e-3)
    assert found[["setting", "step", "target"]].equals(expected[["setting", "step", "target"]])
    assert np.abs(found.score - expected.score)[changed].median() < 0.05
    losses = [row["loss"] for row in RunFolder(folder / "settings/simclr/seed1").metrics()]
    assert losses[-2:] == pytest.approx([2.759027, 2.746925], rel=1e-4)


def test_a_stored_planted_study_reports_as_it_did(tmp_path, command, no_figures):
    folder = shutil.copytree(TESTS / "format1_planted", tmp_path / "study")
    stored = pd.read_csv(folder / "results.csv")
    command("report", folder)
    found, same = pd.read_csv(folder / "results.csv"), stored.columns.drop("outdated")
    pd.testing.assert_frame_equal(found[same], stored[same])
    assert found.outdated.equals(stored.probe.isin(["ridge", "knn"]))
    assert "20/40" in command("status", folder)


def test_stored_embeddings_open_and_hold_what_is_saved_today(tmp_path, command):
    stored = TESTS / "format1_saved.safetensors"
    found = json.loads(command("probe", f"--embeddings={stored}", f"--factors={stored}", "--json"))
    # On one split of 40 test rows, the release that saved it gave 0.9 and 1.
    assert list(found["scores"]) == ["height", "kind"] and min(found["scores"].values()) >= 0.9
    assert json.loads(command("audit", stored, "--label=kind", "--json"))["knn"]["accuracy"] > 0.95

    command(
        *save_command(tmp_path), f"--save={tmp_path}/new.safetensors", "--config.probe.pooling=mean"
    )
    old, new = (safetensors.numpy.load_file(x) for x in (stored, tmp_path / "new.safetensors"))
    same = np.abs(old["embeddings"][:, None] - new["embeddings"]).max(2).argmin(1)
    for key in old.keys() - {"subject"}:
        np.testing.assert_allclose(new[key][same], old[key], atol=1e-4)
