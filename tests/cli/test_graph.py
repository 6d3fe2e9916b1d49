import contextlib
import io
import json
import math

import jax
import numpy as np
import pandas as pd
import pytest

from jepa_readability.cli.main import main
from jepa_readability.graph.papers import findings
from jepa_readability.graph.papers.synthetic import PLACEHOLDER, Synthetic

SMALL = [
    "--steps=120",
    "--seeds=1",
    "--config.train.batch=32",
    "--config.model.depth=0",
    "--config.model.width=16",
]
MARKUP = "<script>alert(1)</script>"


def graph(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        main(["graph", *words])
    return out.getvalue()


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """The folder, flags and results of the default settings on a user's file of 100 papers."""
    home = tmp_path_factory.mktemp("graph")
    corpus, features = Synthetic(papers=100, width=16, claims=2, paper_share=0.6).generate()
    keys = ("description", "supporting_evidence", "contradicting_evidence", "implications")
    records = [
        {"doi": p.id, "title": p.overview, "method": p.method, "result": p.result}
        | {"claims": [dict(zip(keys, claim, strict=True)) for claim in p.claims]}
        for p in corpus.papers
    ]
    text = json.dumps([*records, {"doi": "bare", "method": "m", "result": "r"}])
    (home / "papers.json").write_text(text.replace(PLACEHOLDER, MARKUP))
    np.savez(home / "features.npz", **features)
    flags = [f"--corpus={home}/papers.json", "--columns=id=doi", f"--features={home}/features.npz"]
    flags += [f"--workdir={home}/study", *SMALL]
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)  # Compiling is most of the time.
    try:
        return home / "study", flags, json.loads(graph(*flags, "--json"))
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


def test_the_baseline_spends_its_variance_on_aspect_and_the_repair_learns(study):
    results = study[2]
    bits, systems = results["bits"], results["systems"]
    assert results["papers"] == 100
    assert results["bits_max"] == pytest.approx(math.log2(math.factorial(100)) / 100)
    assert min(bits[name] for name in ("oracle", "bm25", "sealed", "positive_control")) > 3
    queries = {name: system["runs"]["1"]["trained"]["queries"] for name, system in systems.items()}
    assert queries["baseline"]["aspect_share"] > 0.5 > queries["repaired"]["aspect_share"]
    assert bits["baseline"] < 1 < bits["repaired"]
    assert systems["repaired"]["lead_over"]["step_0"]["low"] > 0


def test_each_protocol_is_scored_on_its_own_papers(study):
    folder, _, results = study
    table = pd.read_csv(folder / "results.csv").set_index(["system", "step", "split"]).sort_index()
    assert results["bits"]["repaired"] == pytest.approx(table.bits["repaired", 120, "train"])
    assert results["bits"]["sealed"] == pytest.approx(table.bits["sealed", 120, "held_out"])
    assert table.gate["sealed", 0, "train"] == 0.5 != table.gate["sealed", 120, "train"]
    curve = results["systems"]["repaired"]["runs"]["1"]["curve"]
    for point in (curve[0], curve[-1]):
        expected = table.bits["repaired", point["step"], "held_out"]
        assert point["bits_held_out"] == pytest.approx(expected, abs=0.02)
    assert [point["step"] for point in curve] == list(range(0, 121, 20))


def test_the_page(study):
    page = (study[0] / "report.html").read_text()
    for words in ('"bad"><b>baseline', "but with a leak", "1 without a claim", "split by claim"):
        assert words in page
    assert "&lt;script&gt;" in page
    assert MARKUP not in page
    assert "synthetic" not in page


def test_report_redraws_and_labels_a_synthetic_corpus(study, tmp_path):
    results = study[2] | {"corpus": study[2]["corpus"] | {"synthetic": {"papers": 100}}}
    (tmp_path / "graph.json").write_text(json.dumps(results))
    main(["report", str(tmp_path)])
    assert "These papers are synthetic" in (tmp_path / "report.html").read_text()
    (tmp_path / "graph.json").write_text(json.dumps(results | {"format": 99}))
    with pytest.raises(SystemExit, match="Upgrade"):
        main(["report", str(tmp_path)])


@pytest.mark.parametrize(("low", "words"), [(-0.1, "not through training"), (0.1, "learned")])
def test_a_skip_s_head_start_is_not_called_learning(study, low, words):
    sealed = study[2]["systems"]["sealed"]
    sealed = sealed | {"lead_over": {"step_0": {"value": 0.2, "low": low, "high": 0.5}}}
    (finding,) = findings.learning(study[2] | {"systems": {"sealed": sealed}})
    assert words in finding.headline


def test_a_second_run_trains_nothing(study, monkeypatch):
    monkeypatch.delattr("jepa_readability.study.run.train")
    assert f"{study[2]['bits']['sealed']:.2f}" in graph(*study[1])


def test_a_folder_keeps_to_its_corpus_and_config(study, tmp_path):
    folder, flags, results = study
    with pytest.raises(SystemExit, match="steps was 120 and is now 5"):
        graph(*flags, "--steps=5")
    with pytest.raises(SystemExit, match="of other papers or features"):
        graph(f"--workdir={folder}")
    assert json.loads((folder / "graph.json").read_text()) == results
    (tmp_path / "format.json").write_text('{"format": 1, "kind": "showers"}')
    with pytest.raises(SystemExit, match="holds a study of showers"):
        graph(f"--workdir={tmp_path}")


def test_written_texts_line_up_with_the_features(study, tmp_path):
    flags = [*study[1][:2], f"--write_texts={tmp_path}/texts.json"]
    graph(*flags)
    texts = json.loads((tmp_path / "texts.json").read_text())
    assert {kind: len(found) for kind, found in texts.items()} == study[2]["corpus"]["nodes"]
    with pytest.raises(SystemExit, match="exists"):
        graph(*flags)


def test_list():
    assert "model.loss=infonce" in graph("--list")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--workdir="], "--workdir=DIR"),
        (["--corpus=absent.jsonl"], "There is no file"),
        (["--corpus="], "--corpus is empty"),
        (["--columns=doi"], "OURS=THEIRS"),
        (["--features=a.npz"], "Add --corpus"),
        (["--corpus=a.csv", "--features=a.npz", "--text_model=b"], "not both"),
        (["--seeds=x"], "whole number"),
        (["--config.synthetic.paper_share=1"], "must not sum"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(tmp_path, words, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        graph(f"--workdir={tmp_path}/study", *words)
    assert not (tmp_path / "study").exists()
