"""What the progress line, the tables and the pages call things."""

import json

import jax
import pytest

from jepa_readability.graph.papers import findings
from jepa_readability.graph.papers.results import as_text
from jepa_readability.study import run as running
from tests import tiny
from tests.study.stored import HOME

pytestmark = pytest.mark.usefixtures("no_figures")


def test_collapsed_is_said_of_the_encoder_alone(study, command, monkeypatch):
    setting = running.prepare(None, [tiny.SETTING], overrides=tiny.CONFIG)[0].settings[0]
    monkeypatch.setattr(
        "jepa_readability.study.setting.glance", lambda *_: {"bits": 0.0, "verdict": "collapsed"}
    )
    (audit,) = setting.callbacks()
    row = audit.measure(jax.device_get(setting.trainer.init(1)))
    assert [row[key] for key in audit.shown] == [0.0, "degenerate"]
    assert row["verdict"] == "collapsed"

    metrics = study / HOME / "seed1/metrics.jsonl"
    metrics.write_text(metrics.read_text().replace("undecided", "collapsed"))
    command("report", study)
    page = (study / "report.html").read_text()
    assert "<td>degenerate</td>" in page and "<td>collapsed</td>" not in page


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
