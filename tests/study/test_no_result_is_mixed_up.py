"""A result stays with the config, corpus and step that made it, and others' files stay whole."""

import shutil

import pytest

import jepa_readability
from jepa_readability import InputError
from jepa_readability.graph.papers import evaluate
from jepa_readability.study import run as running
from tests import tiny
from tests.study.stored import GRAPH, HOME, STUDY, contents

pytestmark = pytest.mark.usefixtures("no_figures")


def test_graph_scores_keep_their_step_without_checkpoints(graph, refusal):
    for checkpoints in graph.glob("settings/*/*/checkpoints"):
        shutil.rmtree(checkpoints)
    before = contents(graph)
    assert "steps was 6 and is now 5000" in refusal(*GRAPH, f"--workdir={graph}", "--steps=5000")
    assert contents(graph) == before


def test_a_second_corpus_is_refused_while_the_first_is_embedded(tmp_path, monkeypatch, refusal):
    words, seen = [*GRAPH, f"--workdir={tmp_path}"], []

    def second_process(*_):
        if not seen:
            seen.append("began")
            seen.append(refusal(*words, "--config.synthetic.seed=1"))
        raise InputError("No such text model.")

    monkeypatch.setattr(evaluate, "build_graphs", second_process)
    assert "No such text model" in refusal(*words)
    assert "other papers" in seen[1]
    # The first failed, so the folder is free.
    assert "No such text model" in refusal(*words, "--config.synthetic.seed=1")


def test_a_config_replaced_just_before_training_stops_it(tmp_path, monkeypatch, refusal):
    def second_process(_):
        sweep, _ = running.prepare(None, [tiny.SETTING], overrides=tiny.CONFIG | {"train.batch": 8})
        running.register(tmp_path, sweep, False)
        return []

    monkeypatch.setattr(running.FactorSetting, "callbacks", second_process)
    assert "train.batch was 8" in refusal(*STUDY, f"--workdir={tmp_path}", "--stages=train")
    assert not list(tmp_path.rglob("checkpoints"))


@pytest.mark.parametrize(
    ("name", "change"), [("config.json", "train.batch=8"), ("linear.json", "probe.events=360")]
)
def test_results_whose_config_is_gone_get_no_other(study, refusal, name, change):
    words = *STUDY, f"--workdir={study}", f"--config.{change}", "--stop_at=20", "--stages=measure"
    (study / HOME / name).unlink()
    before = contents(study)
    assert f"{name} is missing" in refusal(*words)
    assert contents(study) == before


def test_a_report_drops_no_setting_for_want_of_its_config(study, refusal):
    (study / HOME / "config.json").unlink()
    assert "config.json is missing" in refusal("report", study)


@pytest.mark.parametrize("damage", ["{", "[]", pytest.param("[" * 100_000, id="deep")])
@pytest.mark.parametrize("name", ["format.json", f"{HOME}/config.json", f"{HOME}/linear.json"])
def test_the_advice_for_a_damaged_record_does_no_harm(study, refusal, name, damage):
    (study / name).write_text(damage)
    line = refusal(*STUDY, f"--workdir={study}")
    assert f"{name} is damaged" in line and "delete" not in line.lower()


def test_a_folder_holds_one_kind_of_study(study, graph, refusal):
    assert "holds a study of showers." in refusal(*GRAPH, f"--workdir={study}")
    assert "holds a graph study." in refusal(*STUDY, f"--workdir={graph}")


def test_a_lost_marker_has_a_way_on(study, graph, command, refusal):
    (study / "format.json").unlink()
    assert 'write {"format": 1} in it' in refusal(*STUDY, f"--workdir={study}")
    (graph / "corpus.json").write_text("{")
    assert "delete" not in refusal(*GRAPH, f"--workdir={graph}").lower()
    (graph / "corpus.json").unlink()
    assert "corpus.json is missing" in refusal(*GRAPH, f"--workdir={graph}")
    assert "Report:" in command("report", graph)


def test_no_checkpoint_is_lost_with_the_list_of_kept_steps(study):
    run = running.Workdir(study).run(tiny.SETTING, 1)
    (run.path / "kept_steps.json").write_text('["20"]')
    with pytest.raises(InputError, match=r"must list steps\. Delete it"):
        run.save(21, {"x": 1})
    (run.path / "kept_steps.json").unlink()
    for step in (21, 22, 23):
        run.save(step, {"x": 1})
    assert run.steps() == [20, 22, 23]


def test_a_report_knows_the_folder_s_kind(graph, study, command, refusal):
    page = jepa_readability.write_report(graph)
    assert "Graph-JEPA" in page.read_text() and "bm25" in (graph / "results.csv").read_text()
    (graph / "graph.json").rename(study / "graph.json")
    before = contents(graph)
    assert "run its `graph` command again" in refusal("report", graph)
    assert contents(graph) == before
    assert tiny.SETTING in command("report", study)
    with pytest.raises(InputError, match="no encoder of images"):
        jepa_readability.load_encoder(graph / "settings/baseline/seed1")


@pytest.mark.parametrize(
    "words", [STUDY, [*STUDY, "--dry_run"], GRAPH], ids=["run", "dry", "graph"]
)
@pytest.mark.parametrize(
    "name",
    [
        "graph.json",
        "figures/views.png",
        "versions.json",
        "references.json",
        "examples.npz",
        "corpus.json",
        "format.json",
        "settings",
    ],
)
def test_a_user_s_own_file_is_refused_before_any_work(tmp_path, refusal, monkeypatch, words, name):
    monkeypatch.setattr(running.FactorSetting, "check", lambda _: None)
    for module, work in ((running, "train"), (evaluate, "build_graphs")):
        monkeypatch.delattr(module, work)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}')
    before = contents(tmp_path)
    assert name.partition("/")[0] in refusal(*words, f"--workdir={tmp_path}")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("mode", [[], ["--dry_run"]])
@pytest.mark.parametrize("flag", ["--config.measure.steps=15", "--stop_at=15"])
def test_a_step_that_was_not_kept_can_t_be_measured(study, refusal, mode, flag):
    before = contents(study)
    line = refusal(*STUDY, f"--workdir={study}", flag, "--stages=measure", *mode)
    assert "can't be measured at step 15" in line and "only at [20]" in line
    assert contents(study) == before


def test_a_dry_run_counts_only_what_its_stages_can_do(study, command):
    def work(stages):
        lines = command(*STUDY, f"--workdir={study}", "--dry_run", stages).splitlines()
        return lines[1].split()[2:]

    assert work("--stages=train,measure") == ["20", "3"]  # One is outdated.
    assert work("--stages=measure") == ["0", "1"]
