"""LaTeX tables, PDF figures, and the sentence that leads a page."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jepa_readability.report import drawing
from jepa_readability.report.files import escape, tabular
from jepa_readability.report.scores import score_table
from jepa_readability.report.summary import lead, support
from jepa_readability.study.kinds import write_report


@pytest.mark.parametrize(
    ("text", "tex"),
    [
        (r"a_b & 5% \input{x}", r"a\_b \& 5\% \textbackslash{}input\{x\}"),
        (
            "$x^2$ #1 <~>",
            r"$\$$x\textasciicircum{}2$\$$ \#1 \textless{}\textasciitilde{}\textgreater{}",
        ),
        ("σ z₁ R²", r"$\sigma$ z\textsubscript{1} R\textsuperscript{2}"),
        ("[-0.1, 3e-06] a--b", "{[}$-$0.1, 3e-06] a-{}-b"),
        ("café\n\n結", r"caf\'{e} {[}U+7D50]"),
    ],
)
def test_text_is_escaped(text, tex):
    assert escape(text) == tex


def test_a_table_has_booktabs_rules():
    assert tabular(pd.DataFrame({"a_b": ["x"], "n": [12]})).splitlines()[1:] == [
        *(r"\begin{tabular}{lr}", r"\toprule", r"a\_b & n \\", r"\midrule", r"x & 12 \\"),
        *(r"\bottomrule", r"\end{tabular}"),
    ]


def test_a_pdf_fits_a_column_with_no_type_3_font_and_no_maths():
    broken, files = r"$\broken{$", {}
    figure, axes = drawing.panels(3)
    axes[0].plot([1, 1000], [1, 2], label=broken)
    axes[0].set(xscale="log", title=broken, xlabel=broken)
    axes[1].set_yticks([0], [broken])
    drawing.legend_below(figure, axes[0])
    drawing.embed(drawing.Plot("f", "", "", figure), files)
    pdf = files["f.pdf"]
    assert b"/Type3" not in pdf and b"/FontFile2" in pdf
    width = float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", pdf)[1]) / 72
    assert min(label.get_size() for label in axes[1].get_yticklabels()) * 3.25 / width >= 7
    assert len({round(ax.get_position().y0, 2) for ax in axes}) == 3
    assert {"10", "100"} < {label.get_text() for label in axes[0].get_xticklabels()}


def test_lines_differ_in_more_than_colour():
    names = [f"s{i}" for i in range(30)]
    styles = [drawing.style(drawing.colours(names), name) for name in names]
    assert len({(style["marker"], style["ls"]) for style in styles}) == 30


@pytest.mark.parametrize("name", ["format1", "format1_graph"])
def test_a_page_leads_with_its_finding_and_writes_each_table(tmp_path, monkeypatch, capsys, name):
    monkeypatch.setattr(drawing, "embed", lambda *_: "")
    folder = shutil.copytree(Path(__file__).parents[1] / name, tmp_path / name)
    page = write_report(folder).read_text()
    assert page.index("Finding.") < page.index("<img") < page.index("<table")
    tables = sorted(folder.glob("tables/*.tex"))
    assert len(tables) == len(re.findall(r"<table>\s*<tr><th", page)) > 1
    tables[0].write_text("edited")
    write_report(folder)
    assert tables[0].read_text() == "edited" and tables[0].name in capsys.readouterr().err


@pytest.mark.parametrize(
    ("a", "b", "tests", "words"),
    [
        ([4, 5, 6], [1, 2, 3], 1, "too few"),
        ([4, 6, 7, 8], [1, 2, 3, 5], 1, "don't show"),
        ([5, 6, 7, 8], [1, 2, 3, 4], 1, "show this difference"),
        ([5, 6, 7, 8], [1, 2, 3, 4], 2, "only suggestive"),  # 2 × 2/70 > 0.05
    ],
)
def test_a_finding_claims_no_more_than_the_seeds_allow(a, b, tests, words):
    assert words in support(np.array(a), np.array(b), tests)


def test_a_trained_encoder_is_set_beside_its_own_untrained_one():
    settings = {"a": ("ijepa", 8, 0.4), "b": ("byol", 16, 0.3)}
    settings |= {"untrained": ("untrained", 16, 0.1), "narrow": ("untrained", 8, 0.5)}
    configs = {name: {"objective": x[0], "encoder.width": x[1]} for name, x in settings.items()}
    table = score_table(
        {"probe": "ridge", "target": "x", "metric": "r2", "setting": name, "score": score}
        | ({"step": 0, "copy": "none"} if objective == "untrained" else {"step": 9, "copy": "ema"})
        for name, (objective, _, score) in settings.items()
    )
    sentence, _ = lead(table, configs)
    assert (
        "a (ema) after 9" in sentence and "R² on x of 0.400, against 0.500 for narrow" in sentence
    )
