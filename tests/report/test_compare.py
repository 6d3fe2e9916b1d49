"""Comparisons of folders, on made-up measurements."""

import html
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import jepa_readability
from jepa_readability.report import drawing
from jepa_readability.runtime.files import write_json
from jepa_readability.study.kinds import compare_studies
from jepa_readability.training.workdir import Workdir

TESTS = Path(__file__).parents[1]
CONFIG = {"objective": "ijepa", "world.layers": 4, "train.batch": 8}


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr(drawing, "embed", lambda *_: "")


def study(path, scores, config=(), probe=(), step=10):
    """A folder whose setting `mine` has these scores, by seed."""
    folder = Workdir.create(path)
    write_json(folder.setting("mine") / "config.json", CONFIG | dict(config))
    write_json(folder.setting("mine") / "linear.json", {"probe.events": 240} | dict(probe))
    row = {"step": step, "copy": "ema", "probe": "linear", "probe_spots": 30, "probe_seed": 0}
    row |= {"noise": 0.0, "target": "z1", "collapsed": False}
    for seed, score in scores.items():
        file = folder.run("mine", seed).path / f"measurements/step{step}-ema-linear-30.json"
        write_json(file, [row | {"score": score}])
    return path


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_distinct_seeds_are_pooled_and_none_counts_twice(tmp_path):
    a = study(tmp_path / "a", {1: 0.1, 2: 0.2})
    b = study(tmp_path / "b", {2: 0.25, 3: 0.6})
    before = contents(a), contents(b)
    found = compare_studies([a, b], tmp_path / "out")
    (section,) = found.sections
    assert section.scores.to_numpy().tolist() == [
        ["mine (ema)", "a, b", 10, "3", "0.200 [0.100, 0.600]"]
    ]
    assert "seed 2 in several folders" in section.notes[0] and "0.05" in section.notes[0]
    assert list(pd.read_csv(tmp_path / "out/results.csv").seed) == [1, 2, 3]
    assert found.differences.empty and (contents(a), contents(b)) == before


def test_seeds_at_other_steps_are_not_pooled(tmp_path):
    folders = study(tmp_path / "a", {1: 0.1}), study(tmp_path / "b", {2: 0.5}, step=20)
    (section,) = compare_studies(folders, tmp_path / "out").sections
    assert section.scores.to_numpy().tolist() == [["mine (ema)", "b", 20, "1", "0.500"]]
    assert "leaves out seed 1" in section.notes[0]


def test_another_config_is_another_row_and_is_tested(tmp_path, command):
    a = study(tmp_path / "a/run", {1: 0.1, 2: 0.2, 3: 0.3, 4: 0.4})
    b = study(tmp_path / "b/run", {1: 0.5, 2: 0.6, 3: 0.7, 4: 0.8}, {"train.batch": 16})
    printed = " ".join(command("report", a, b, f"--out={tmp_path / 'out'}").split())
    assert "train.batch 8 a/run train.batch 16 b/run" in printed
    assert "mine [b/run] (ema) after 10 steps" in printed and "0.650, against 0.250" in printed
    assert f"show this difference (4 seeds against 4, Mann–Whitney p = {2 / 70:.2g})" in printed
    assert "0.650 {[}0.500, 0.800]" in (tmp_path / "out/tables/scores_linear_30.tex").read_text()


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"config": {"world.layers": 8}}, "world.layers"),
        ({"probe": {"probe.events": 480}}, "probe.events"),
    ],
)
def test_scores_that_are_not_comparable_stay_apart(tmp_path, capsys, change, key):
    a = study(tmp_path / "a", {1: 0.1, 2: 0.2})
    b = study(tmp_path / "b", {3: 0.5, 4: 0.6}, **change)
    found = compare_studies([a, b], tmp_path / "out")
    assert [list(section.scores.seeds) for section in found.sections] == [["2"], ["2"]]
    assert all(section.pairs.empty for section in found.sections)
    assert found.finding.startswith("No trained setting can be compared")
    for text in (capsys.readouterr().err, found.page.read_text()):
        assert f"not comparable, since they differ in {key}." in text


def test_a_key_that_an_older_folder_lacks_has_its_default(tmp_path):
    a = study(tmp_path / "a", {1: 0.1})
    b = study(tmp_path / "b", {2: 0.2}, {"world.cells": 64, "world.layers": 4.0})
    c = study(tmp_path / "c", {2: 0.2}, {"world.cells": 8})
    assert list(compare_studies([a, b], tmp_path / "out").sections[0].scores.seeds) == ["2"]
    assert len(compare_studies([a, c], tmp_path / "out").sections) == 2


def test_graph_studies_pool_on_one_corpus_alone(tmp_path):
    a, b = (shutil.copytree(TESTS / "format1_graph", tmp_path / name) for name in "ab")
    results = json.loads((b / "graph.json").read_text())
    runs = results["systems"]["baseline"]["runs"]
    runs["7"] = runs["1"]
    write_json(b / "graph.json", results)
    assert list(compare_studies([a, b], tmp_path / "out").sections[0].scores.seeds) == ["2"]
    write_json(b / "corpus.json", {"papers": "other", "features": "other"})
    assert all(
        set(s.scores.folders) < set("ab")
        for s in compare_studies([a, b], tmp_path / "out").sections
    )


def test_graph_classification_pools_seeds_and_not_controls(tmp_path):
    for name, seed, accuracy in (("a", 1, 0.7), ("b", 2, 0.9)):
        folder, config = Workdir.create(tmp_path / name), {"patches.count": 2, "train.steps": 5}
        write_json(folder.setting("graph_jepa") / "config.json", config)
        folds = {
            "trained": [[accuracy - 0.1, accuracy + 0.1]],
            "untrained": [[0.6]],
            "size": [[0.5]],
        }
        results = {"format": 1, "seeds": [seed], "config": config | {"graphs": "x"}, "folds": folds}
        write_json(folder.path / "classification.json", results)
    found = compare_studies([tmp_path / "a", tmp_path / "b"], tmp_path / "out")
    assert list(found.sections[0].scores.seeds) == ["2", "1", "2"]
    assert "0.800, against 0.600 for untrained" in found.finding and "too few" in found.finding


def test_only_an_earlier_comparison_is_written_over(tmp_path, refusal):
    a, b = study(tmp_path / "a", {1: 0.1}), study(tmp_path / "<b>&", {1: 0.2}, {"world.layers": 2})
    out = tmp_path / "out"
    page = jepa_readability.write_comparison([a, b], out).read_text()
    assert "<b>&" not in page and "<b>&" in html.unescape(page)
    (out / "tables/mine.tex").write_text("mine")
    jepa_readability.write_comparison([a, study(tmp_path / "c", {2: 0.3})], out)
    assert {path.stem for path in out.glob("tables/*")} == {"mine", "scores_linear_30"}
    (out / "results.csv").write_text("mine")
    before = contents(tmp_path)
    assert "edited results.csv" in refusal("report", a, b, f"--out={out}")
    assert contents(tmp_path) == before


def test_mistakes_are_refused_with_nothing_written(tmp_path, refusal):
    a, b, c = (study(tmp_path / name, {1: 0.1}) for name in "abc")
    (c / "settings/mine/linear.json").unlink()
    out, before = f"--out={tmp_path / 'out'}", contents(tmp_path)
    for words, message in (
        ((a, b), "--out=DIR"),
        ((a, out), "--out is for comparing"),
        ((a, b / "../a", out), "named twice"),
        ((a, TESTS / "format1_graph", out), "aren't comparable"),
        ((a, c, out), "linear.json is missing"),
        ((a, b, f"--out={b / 'compared'}"), "only reads"),
        ((a, b, f"--out={c}"), "is a study's folder"),
        ((a, b, f"--out={c / 'format.json'}"), "is a file"),
    ):
        assert message in refusal("report", *words)
    assert contents(tmp_path) == before
