"""The page, on made-up measurements."""

import itertools

import numpy as np
import pandas as pd
import pytest

from jepa_readability.report import drawing
from jepa_readability.report.plots import audits, noise_curves
from jepa_readability.report.scores import final, write_results
from jepa_readability.report.summary import compare, comparisons, summary
from jepa_readability.runtime.files import write_json
from jepa_readability.showers.report import ShowerReport, beside_published
from jepa_readability.study.kinds import write_report
from jepa_readability.training.workdir import Workdir

SHARED, REDRAWN = "ijepa_shared_default", "ijepa_redrawn_default"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = Workdir.create(tmp_path_factory.mktemp("study"))
    for name, level, note in (
        (SHARED, 0.1, "=1+<b>"),
        (REDRAWN, 0.2, "=1+<b>"),
        ("other", 0.3, ""),
    ):
        config = {"views.condition": name, "custom.note": note, "ijepa.predictor_width": 48}
        write_json(folder.setting(name) / "config.json", config)
        readers = [("attention", 1000), ("attention", 100), ("movement", 1000)]
        for seed, step, (probe, spots) in itertools.product(range(1, 6), (1234, 250_000), readers):
            collapsed = (name, seed) == (SHARED, 5)
            value = 0.0 if collapsed else level + seed / 100
            row = {"step": step, "copy": "ema", "probe": probe, "probe_spots": spots, "noise": 0.0}
            row |= {"target": "z1" if probe == "attention" else probe, "collapsed": collapsed}
            row |= {"published_as": name if note else None, "low": 0, "high": 1}
            rows = [row | {"probe_seed": i, "score": value * (0.9 + 0.2 * i)} for i in (0, 1)]
            path = folder.run(name, seed).path / f"measurements/step{step}-ema-{probe}-{spots}.json"
            write_json(path, rows)
    return folder


def test_collapsed_seeds_are_counted_and_not_averaged_in(folder):
    table = ShowerReport(folder).scores()
    row = summary(final(table), ["probe"], "measure").set_index(["setting", "probe"])
    row = row.loc[f"{SHARED} (ema)", "attention"]
    assert (row["seeds"], row["d(z₁)"]) == ("4 + 1 collapsed", "0.125 [0.110, 0.140]")


def test_published_values_appear_only_beside_their_like(folder):
    beside = beside_published(ShowerReport(folder).scores())
    assert set(beside.step) == {250_000} and set(beside.spots) == {1000}
    assert set(beside.setting) == {f"{SHARED} (ema)", f"{REDRAWN} (ema)"}
    assert (
        beside.query(f"setting == '{REDRAWN} (ema)' and target == 'z1'")
        .published.item()
        .startswith("0.178")
    )


def test_the_page_draws_what_the_results_allow_and_keeps_text_as_text(folder):
    page = write_report(folder.path).read_text()
    drawn = {path.stem.partition("_")[0] for path in folder.path.glob("figures/*.png")}
    assert drawn == {"scores", "condition", "movement", "training", "graininess"}
    assert "seed 5, has collapsed" in page and "=1+&lt;b&gt;" in page and "=1+<b>" not in page
    assert "'=1+<b>" in set(pd.read_csv(folder.path / "results.csv")["custom.note"])


def test_the_text_ends_with_the_finding(folder):
    finding = " ".join(ShowerReport(folder).text().split()).rpartition("By ")[2]
    assert "other (ema)" in finding and "a median d(z₁) of 0.330, against 0.230" in finding


def test_an_empty_study_has_a_page(tmp_path):
    assert "No noise-free score" in write_report(Workdir.create(tmp_path).path).read_text()


@pytest.mark.parametrize(
    ("a", "b", "p", "answer"),
    [
        ([4, 5, 6], [1, 2, 3], 2 / 20, "too few seeds"),
        ([5, 6, 7, 8], [1, 2, 3, 4], 2 / 70, "yes"),
        ([4, 6, 7, 8], [1, 2, 3, 5], 4 / 70, "not shown"),
    ],
)
def test_the_exact_test_counts_orderings(a, b, p, answer):
    found = compare(np.array(a), np.array(b))
    assert (found["p"], found["A above B?"]) == (f"{p:.3g}", answer)


def test_settings_that_end_at_different_steps_say_so(folder):
    table = ShowerReport(folder).scores()
    pairs = comparisons(final(table[(table.setting != "other") | (table.step == 1234)]))
    assert set(pairs.A) == {"other (ema) at 1234", f"{REDRAWN} (ema) at 250000"}


def noise_curve(tmp_path, *normalised_at_zero):
    """Scores of 0.3 as they are, and 0.15 and 0.1 with noise. A seed of None is of 0.1.0."""
    folder = Workdir.create(tmp_path)
    write_json(folder.setting("mine") / "config.json", {})
    for seed, zero in enumerate(normalised_at_zero):
        labels = {"step": 9, "copy": "ema", "probe": "linear", "probe_spots": 30, "probe_seed": 0}
        rows = [
            labels
            | {"noise": noise, "target": "z1", "score": score, "collapsed": False}
            | {"published_as": None}
            | ({} if zero is None else {"normalised_score": score if noise else zero})
            for noise, score in ((0.0, 0.3), (0.01, 0.15), (0.1, 0.1))
        ]
        write_json(folder.run("mine", seed).path / "measurements/step9-ema-linear-30.json", rows)
    write_results(folder)
    table = ShowerReport(folder).scores()
    (plot,) = noise_curves(table, drawing.colours(["mine"]))
    return plot.figure.axes[0].lines[0].get_xydata().tolist(), plot.caption


def test_only_the_noise_changes_along_a_noise_curve(tmp_path):
    points, caption = noise_curve(tmp_path, 0.16)
    assert points == [[0, 0.16], [1, 0.15], [2, 0.1]] and "no point" not in caption
    stored = pd.read_csv(tmp_path / "results.csv")
    assert list(stored.score) == [0.3, 0.15, 0.1]
    assert list(stored.normalised_score) == [0.16, 0.15, 0.1]
    assert {"normalised_low", "normalised_high"} < set(stored)


@pytest.mark.parametrize("seeds", [[None], [None, 0.16]])
def test_a_point_that_was_not_normalised_is_on_no_curve(tmp_path, seeds):
    points, caption = noise_curve(tmp_path, *seeds)
    assert points == [[1, 0.15], [2, 0.1]] and "no point at σ = 0" in caption


def test_no_panel_takes_an_event_s_positions_for_its_identity():
    row = {"loss": 1.0, "category_share": 0.9999, "instance_share": 0.12, "verdict": "collapsed"}
    (plot,) = audits({"mine": {1: pd.DataFrame([row])}}, drawing.colours(["mine"]))
    drawn = {y for ax in plot.figure.axes for line in ax.lines for y in line.get_ydata()}
    assert 0.9999 in drawn and 0.12 not in drawn
