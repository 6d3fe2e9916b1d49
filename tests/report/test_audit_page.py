import html
import json
import re
from pathlib import Path

import numpy as np

from jepa_readability.audit import audit, describe
from jepa_readability.report.audit import category_colours, write_audit_page

CANDIDATE, NOISE = np.random.default_rng(0).standard_normal((2, 30, 3, 8))


def test_the_page_has_every_figure_and_keeps_names_as_text(tmp_path):
    names = ["<script>alert(1)</script>", r"$\broken{$", "_結果 & {{ 7 * 7 }}"]
    result = audit(NOISE, CANDIDATE, category=names, control=(CANDIDATE + NOISE, CANDIDATE))
    saved = json.loads(json.dumps(result))
    page = write_audit_page(saved, tmp_path / "a.html", title="<i>run").read_text(encoding="utf-8")
    assert re.findall('<img src="data:image/png[^>]* alt="(.*?)"', page) == [
        "Rank distribution against chance",
        "Variance allocation",
        "Spectra",
        "Two components, by category",
        "Place on the phase curve",
    ]
    assert "<script" not in page and "<i>" not in page
    assert all(name in html.unescape(page) for name in [*names, result["finding"]])


def test_one_constant_matrix_still_gets_a_page(tmp_path):
    page = write_audit_page(audit(np.ones((20, 4))), tmp_path / "a.html").read_text("utf-8")
    assert page.count("<img") == 2
    assert "Complete collapse" in page


def test_results_from_before_the_kinds_of_collapse_still_draw(tmp_path):
    for old in json.loads(Path(__file__).with_name("format1_audits.json").read_text()):
        assert "collapse" not in old
        assert describe(old).startswith(f"{old['verdict'].upper()}. {old['finding'][:30]}")
        page = write_audit_page(old, tmp_path / "a.html").read_text("utf-8")
        assert old["finding"] in html.unescape(page)


def test_positions_are_coloured_in_numerical_order():
    colours = category_colours([str(n) for n in range(30, 0, -1)])
    assert list(colours) == [str(n) for n in range(1, 31)]
    assert len(set(colours.values())) == 30
