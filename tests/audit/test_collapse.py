import json

import ml_dtypes
import numpy as np
import pytest
import torch
from scipy import stats

from jepa_readability import InputError
from jepa_readability.audit import audit, collapse_figures, describe
from tests.audit.test_geometry import plain_lidar, weighted_slope

RNG = np.random.default_rng(0)
ROWS, NOISE = RNG.standard_normal((2, 400, 48))
LABEL = np.arange(400) % 10


def kinds(*matrices, **names):
    result = audit(*matrices, **names)
    json.dumps(result, allow_nan=False)
    assert (result["verdict"] == "collapsed") == bool(result["collapse"])
    return result["collapse"], " ".join(describe(result).split())


def test_rank_3_of_384_retrieves_well_but_is_a_dimensional_collapse():
    rng = np.random.default_rng(0)
    signal = rng.standard_normal((1000, 3)) @ rng.standard_normal((3, 384)) / np.sqrt(3)
    query, candidate = signal + 0.02 * rng.standard_normal((2, 1000, 384))
    result = audit(query, candidate)
    assert (result["verdict"], result["collapse"]) == ("collapsed", ["dimensional"])
    assert result["retrieval_verdict"] == "informative"
    assert result["candidate"]["directions"] == 3
    wanted = weighted_slope(np.linalg.eigvalsh(np.cov(candidate.T))[::-1])
    assert result["candidate"]["alpha_req"] == pytest.approx(wanted)
    assert kinds(candidate)[0] == ["dimensional"]
    text = describe(result)
    assert text.startswith("COLLAPSED. Dimensional collapse")
    assert text.index("3 of 384 directions") < text.index("What to try") < text.index("MRR")


@pytest.mark.parametrize("stop_gradient, wanted", [(True, []), (False, ["dimensional"])])
def test_simsiam_collapses_without_its_stop_gradient(stop_gradient, wanted):
    from experiments.audit_collapse import simsiam

    arrays = simsiam(batch_norm=True, stop_gradient=stop_gradient, seed=0, steps=300)
    result = audit(**arrays)
    assert (result["collapse"], result["retrieval_verdict"]) == (wanted, "informative")


@pytest.mark.parametrize(
    "rows",
    [
        np.tile(ROWS[0], (400, 1)),
        np.zeros((400, 48)),
        np.zeros((5, 3), int),
        np.float32(ROWS[0] * (1 + 1e-7 * NOISE)),
        (ROWS[0] * (1 + 1e-3 * NOISE)).astype(ml_dtypes.bfloat16),
    ],
)
def test_equal_rows_and_zeros_are_a_complete_collapse(rows):
    assert kinds(rows, label=LABEL[: len(rows)])[0] == ["complete"]
    assert kinds(rows, rows)[0] == ["complete"]
    assert collapse_figures(rows)["collapse"] == ["complete"]


def test_either_side_can_collapse():
    for pair in ((ROWS, 0 * ROWS), (0 * ROWS, ROWS)):
        assert kinds(*pair)[0] == ["complete"]


def test_one_point_per_class_is_a_category_collapse():
    points = ROWS[LABEL] + 0.01 * NOISE
    for matrices in ([points], [points + 1e-3 * ROWS, points]):
        found, text = kinds(*matrices, label=LABEL)
        assert found == ["category"] and "one point per label" in text
    assert kinds(points, category=LABEL)[0] == ["category"]
    assert kinds(points)[0] == ["cluster"]
    assert collapse_figures(points, LABEL)["collapse"] == ["category"]


def test_a_single_shrunken_class_is_named():
    rows = np.where(LABEL[:, None] == 3, ROWS[0] + 0.01 * NOISE, ROWS)
    names = np.array(["", *"abcdefghi"])[LABEL]
    found, text = kinds(rows, label=names)
    assert found == ["category"] and "label c has shrunk to a point" in text
    found, text = kinds(rows, category=names)
    assert found == [] and "category c has shrunk to a point" in text
    found, text = kinds(rows, label=np.c_[LABEL == 3, LABEL > 5, LABEL % 2])
    assert "label 0+2 has shrunk to a point" in text


def test_classes_of_one_row_are_no_collapse():
    assert kinds(ROWS, label=np.arange(400))[0] == []
    assert kinds(ROWS, label=np.minimum(np.arange(400), 398))[0] == []


def test_a_huge_shared_mean_is_healthy_with_a_warning():
    rows = np.float32(ROWS + np.sqrt(0.997 / 0.003))
    units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    assert np.mean(units @ units.T) == pytest.approx(0.997, abs=1e-3)
    for matrices, verdict in (([rows], "undecided"), ([rows + NOISE / 2, rows], "informative")):
        result = audit(*matrices)
        assert (result["verdict"], result["collapse"]) == (verdict, [])
        assert "shared mean" in result["warnings"][0] and "centring" in result["advice"][0]
    assert describe(audit(rows)).startswith("NO COLLAPSE FOUND.")


def test_loud_columns_are_no_collapse_but_dead_ones_are():
    assert kinds(ROWS * np.r_[100, np.geomspace(1, 0.1, 47)])[0] == []
    # Standardising must not raise rounding to the level of the three live columns.
    assert kinds(np.float32(np.c_[ROWS[:, :3], 5 + 3e-7 * NOISE]))[0] == ["dimensional"]


@pytest.mark.parametrize("count, width, wanted", [(33, 32, 1), (32, 48, 1), (400, 3, 0)])
def test_a_dimensional_collapse_needs_4_possible_directions(count, width, wanted):
    rows = ROWS[:count, :2] @ NOISE[:2, :width]
    assert collapse_figures(rows)["collapse"] == ["dimensional"] * wanted


def test_two_views_have_a_lidar():
    result = audit(ROWS + NOISE, ROWS)
    wanted = plain_lidar(np.vstack([ROWS + NOISE, ROWS]), np.tile(np.arange(400), 2))
    assert result["query"]["lidar"] == result["candidate"]["lidar"] == pytest.approx(wanted)


@pytest.mark.parametrize("count", [400, 40])
def test_the_figures_of_one_matrix_are_the_audits_and_numpys(count):
    rows = (ROWS / np.arange(1, 49)) @ NOISE[:48] * np.arange(1, 49) + 3
    rows = rows[:count]
    found, side = collapse_figures(torch.tensor(rows, requires_grad=True)), audit(rows)["candidate"]
    assert found == {key: side[key] for key in found}
    values = np.linalg.eigvalsh(np.corrcoef(rows.T)).clip(0)[::-1]
    assert found["standardised_rank"] == pytest.approx(np.exp(stats.entropy(values)))
    assert found["directions"] == np.argmax(values.cumsum() >= 0.99 * 48) + 1
    assert found["possible_directions"] == min(48, count - 1)
    with pytest.raises(InputError, match="NaN"):
        collapse_figures(rows * np.nan)
