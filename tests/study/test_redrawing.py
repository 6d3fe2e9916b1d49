"""`run` draws a page again exactly when it may have gone stale."""

import pytest

from jepa_readability.report import drawing
from jepa_readability.study.redrawing import update_report
from jepa_readability.training.workdir import Workdir


def change_a_digit(study):
    path = next(study.glob("settings/*/seed*/metrics.jsonl"))
    path.write_text(path.read_text().replace('"loss": 0.', '"loss": 1.', 1))


CHANGES = {
    "a logged number, at the same size": change_a_digit,
    "a measurement": lambda study: next(study.glob("settings/*/*/measurements/*.json")).unlink(),
    "the page": lambda study: (study / "report.html").write_text("cut"),
    "a table": lambda study: next(study.glob("tables/*.tex")).unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.usefixtures("no_figures")
def test_only_a_change_has_the_page_drawn_again(study, change, monkeypatch):
    folder, drawn, render = Workdir.open(study), [], drawing.render
    monkeypatch.setattr(drawing, "render", lambda *a, **k: drawn.append(1) or render(*a, **k))
    update_report(folder)
    update_report(folder)
    assert len(drawn) == 1
    CHANGES[change](study)
    update_report(folder)
    assert len(drawn) == 2
