"""What the progress line, the tables and the pages call things."""

import json

import pandas as pd
import pytest

from jepa_readability.graph.papers import findings
from jepa_readability.graph.papers.results import as_text
from tests import tiny
from tests.study.stored import HOME

pytestmark = pytest.mark.usefixtures("no_figures")


def test_a_collapse_has_one_word_in_the_metrics_the_table_and_the_page(study, command):
    metrics = study / HOME / "seed1/metrics.jsonl"
    metrics.write_text(metrics.read_text().replace("undecided", "collapsed"))
    assert "1 collapsed" in command("report", study)
    results, page = pd.read_csv(study / "results.csv"), (study / "report.html").read_text()
    assert set(results.audit[(results.setting == tiny.SETTING) & (results.seed == 1)]) == {
        "collapsed"
    }
    assert "<td>collapsed</td>" in page and "degenerate" not in page


def test_the_copy_is_named(study, command):
    for text in (command("report", study), (study / "report.html").read_text()):
        assert f"{tiny.SETTING} (ema)" in text and "raw (" not in text


def test_an_interval_shows_that_it_includes_zero(graph):
    results = json.loads((graph / "graph.json").read_text())
    baseline = results["systems"]["baseline"]
    baseline["bits"] = 2.0
    for lead in baseline["lead_over"].values():
        lead |= {"value": 0.013, "low": -0.004, "high": 0.03}
    assert "interval -0.004 to +0.03" in next(findings.ceilings(results)).detail
    results["controls"]["bm25"]["train"] |= {"bits_low": -0.004, "bits_high": 0.03}
    assert "(-0.004 to 0.03)" in as_text(results)
