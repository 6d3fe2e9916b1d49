import json
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import torch

from jepa_readability import InputError
from jepa_readability.audit import audit, describe, load
from jepa_readability.audit.geometry import Shares
from jepa_readability.audit.verdict import verdict

RNG = np.random.default_rng(0)
CENTRES = RNG.standard_normal((3, 32))
IDENTITY, NOISE = RNG.standard_normal((2, 150, 3, 32))
CANDIDATE = CENTRES + 0.06 * IDENTITY
COLLAPSED = np.broadcast_to(CENTRES, CANDIDATE.shape)
ROWS, OTHERS = IDENTITY[:, 0], NOISE[:, 0]


def said(result, part):
    json.dumps(result, allow_nan=False)
    assert describe(result).startswith((result["verdict"].upper(), "NO COLLAPSE FOUND"))
    return " ".join(result[part])


def test_a_collapse_that_probe_and_rank_miss_is_called_collapsed():
    result = audit(COLLAPSED, CANDIDATE, context=IDENTITY[..., ::-1])
    assert result["probe"]["accuracy"] > 0.9
    assert result["candidate_rank"] > 15
    assert result["verdict"] == "collapsed"
    assert result["bits"] == pytest.approx(0, abs=1e-3)
    assert result["category_share"] == pytest.approx(1)
    assert all(check in said(result, "missed_by") for check in ("probe", "rank", "loss"))
    assert max(frame["bits"] for frame in result["frames"].values()) < 0.01
    assert "the context does hold identity" in said(result, "advice")
    assert result["thresholds"]["bits"] == 1


def test_healthy_rows_are_informative_and_out_of_step_unmatched():
    query = IDENTITY + 0.3 * NOISE
    healthy = audit(query, IDENTITY)
    assert healthy["verdict"] == "informative"
    assert healthy["bits"] == pytest.approx(np.log2(np.arange(1, 151)).mean())
    assert healthy["p_value"] < 1e-100
    assert not healthy["missed_by"] + healthy["warnings"]
    assert healthy["phase"]["match"]

    shifted = audit(np.roll(query, 1, 0), IDENTITY)
    assert shifted["verdict"] == "unmatched"
    assert shifted["bits_low"] < 0 < shifted["bits_high"]
    assert abs(shifted["linear_map"]["bits"]) < 0.4


def test_a_linear_map_tells_an_untrained_predictor_from_rows_out_of_step():
    result = audit(np.roll(ROWS, 1, 1), ROWS)
    assert result["verdict"] == "unmatched"
    assert "the query does hold identity" in said(result, "advice")


@pytest.mark.parametrize("noise", [0, 1e-7])
def test_an_all_equal_bank_is_collapsed_and_scores_nowhere(noise):
    rows = np.float32(CENTRES[0] * (1 + noise * NOISE))
    result = audit(rows, rows, reference=IDENTITY)
    assert result["verdict"] == "collapsed"
    assert result["p_value"] > 0.5
    parts = [result, result["linear_map"], *result["frames"].values()]
    assert all(part["bits"] < 0 for part in [*parts, *result["hard_pools"].values()])
    assert "constant" in said(result, "warnings")


def test_a_shared_mean_collapses_only_queries_that_do_not_retrieve():
    faint = audit(np.float32(1000 + ROWS + 0.1 * OTHERS), np.float32(1000 + ROWS))
    assert (faint["verdict"], faint["hits_at_1"]) == ("informative", 1)
    assert "nearly constant" in said(faint, "warnings")
    lost = audit(10 + OTHERS, ROWS)
    assert lost["verdict"] == "collapsed"
    assert "shared mean" in lost["finding"]


def test_one_failed_category_is_reported_behind_a_good_average():
    query = IDENTITY.copy()
    query[:, 1] = 1
    result = audit(query, IDENTITY, category=["claim", "method", "result"])
    assert result["verdict"] == "informative"
    assert [c["name"] for c in result["by_category"] if c["bits"] < 1] == ["method"]
    assert "1 of 3 categories" in said(result, "warnings")


@pytest.mark.parametrize(
    "bits, pool, share, energy, wanted",
    [
        (1.0, 16, 0.99, 0.99, "informative"),
        (0.99, 16, 0.91, 0, "collapsed"),
        (0.99, 16, None, 0.91, "collapsed"),
        (0.99, 16, 0.9, 0.9, "unmatched"),
        (2.0, 15, 0, 0, "undecided"),
        (None, 100, 1, 1, "undecided"),
    ],
)
def test_verdict_at_its_thresholds(bits, pool, share, energy, wanted):
    assert verdict(bits, pool, Shares(share, None, False), energy, 0) == wanted


def test_one_matrix_gets_its_geometry_and_is_told_what_retrieval_needs():
    result = audit(IDENTITY)
    assert (result["verdict"], result["bits"], result["query_rank"]) == ("undecided", None, None)
    assert result["category_share"] < 0.02
    assert "two matrices" in said(result, "advice")
    assert result.keys() == audit(COLLAPSED, CANDIDATE).keys()


@pytest.mark.parametrize(
    "count, names",
    [
        (2, {"label": [0, 1]}),
        (15, {}),
        (40, {"category": np.arange(40)}),
        (40, {"instance": np.zeros(40), "reference": ROWS[:40], "context": ROWS[:40]}),
    ],
)
def test_small_pools_are_undecided(count, names):
    result = audit(OTHERS[:count], ROWS[:count], **names)
    assert result["verdict"] == "undecided"
    assert "at least 16" in said(result, "advice")


def test_controls():
    frozen = (IDENTITY + 0.1 * NOISE, IDENTITY)
    result = audit(COLLAPSED, CANDIDATE, control=frozen, group=np.arange(150) % 4)
    assert result["control"]["difference"]["value"] == pytest.approx(-result["bits_max"], abs=1e-3)
    assert result["control"]["category_share"] < 0.02
    assert result["control"]["hard_pools"]["2"]["bits"] == pytest.approx(np.log2(6) / 3)
    assert "can't rank models" in said(result, "warnings")
    assert "no control" in said(audit(OTHERS, ROWS, control=(OTHERS, ROWS)), "warnings")
    assert audit(OTHERS, ROWS, control=ROWS[:, :5])["control"]["bits"] is None


def test_a_seeded_sample_asks_the_whole_pool():
    first, again, other = (audit(OTHERS + ROWS / 4, ROWS, queries=50, seed=s) for s in (0, 0, 1))
    assert (first["queries"], first["pool"]) == (50, 150)
    assert first == again
    assert first["bits"] != other["bits"]


def test_every_way_of_giving_the_same_arrays_gives_the_same_figures():
    # Values that every type holds exactly.
    pair = (np.round(np.stack([IDENTITY + 3 * NOISE, IDENTITY])[:, :40] * 8) / 8).astype(np.float32)
    flat, (instance, token) = pair.reshape(2, 120, 32), np.indices((40, 3)).reshape(2, -1)
    words = np.array(["a", "b", "é"])

    def figures(matrices, **names):
        result = audit(*matrices, **names)
        return [result[key] for key in ("bits", "category_share", "instance_share", "query_rank")]

    wanted = pytest.approx(figures(pair), rel=1e-5)
    for dtype in (np.float16, ml_dtypes.bfloat16, ">f8"):
        assert figures(pair.astype(dtype)) == wanted
    assert figures(torch.tensor(pair, requires_grad=True).bfloat16(), category=words) == wanted
    for category in (
        token * 1.0,
        token[:, None],
        np.char.encode(words)[token],
        pd.Series(words[token]),
    ):
        assert figures(flat, category=category, instance=instance) == wanted


def spoilt(value, where=(7, 2)):
    rows = ROWS.copy()
    rows[where] = value
    return rows


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"query": spoilt(np.nan)}, r"query has NaN or infinity in 1 of 150 rows, first at \[7\]"),
        ({"candidate": spoilt(np.inf)}, "candidate has NaN or infinity"),
        (
            {"context": spoilt(0, [4, 9])},
            r"context has only zeros in 2 of 150 rows, first at \[4\]",
        ),
        ({"query": ROWS * 1e200}, "Rescale"),
        ({"query": ROWS[:149]}, "query has 149 rows, but candidate has 150"),
        ({"query": IDENTITY.swapaxes(0, 1), "candidate": IDENTITY}, "3 × 150 rows"),
        ({"query": ROWS[:, :8]}, "8 wide, but its candidate is 32"),
        ({"candidate": ROWS[0]}, r"shape \(32,\)"),
        ({"candidate": ROWS[:0]}, "at least 2 rows"),
        ({"candidate": np.ones((2, 9000))}, "limit is 8,192"),
        ({"query": ROWS.astype(str)}, "not real numbers"),
        ({"query": [[1, 2], [3]]}, "unequal length"),
        ({"query": (ROWS, ROWS), "candidate": None}, "two views as two arguments"),
        ({"query": "file.npz"}, "with load"),
        ({"query": None, "candidate": None}, "Give a query"),
        ({"category": [1, 2]}, r"category has shape \(2,\), but there are 150 rows"),
        ({"label": ROWS[:, 0]}, "label has fractions"),
        ({"group": np.zeros(150)}, "need a reference"),
        ({"control": ROWS[:10]}, "control has 10 rows"),
        ({"queries": 0}, "queries must be between"),
        ({"seed": 0.5}, "must be integers"),
    ],
)
def test_bad_arrays_get_one_line(arguments, message):
    with pytest.raises(InputError, match=message) as caught:
        audit(**{"query": ROWS, "candidate": ROWS} | arguments)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("blind, wanted", [(False, "informative"), (True, "collapsed")])
def test_the_documented_pytorch_recipe(tmp_path, blind, wanted):
    manual = (Path(__file__).parents[2] / "docs/guides/audit.md").read_text(encoding="utf-8")
    [recipe] = [code for code in re.findall("```python\n(.*?)```", manual, re.S) if "torch" in code]
    scope = {}
    exec(recipe, scope)

    torch.manual_seed(0)
    positions, embed = 3 * torch.randn(8, 16), torch.nn.Linear(4, 16)

    class Encoder(torch.nn.Module):
        def forward(self, images, visible=None):
            tokens = embed(images)[:, None] + positions
            return (tokens if visible is None else tokens[:, visible]).bfloat16()

    class Predictor(torch.nn.Module):
        def forward(self, context, visible, hidden):
            content = (context - positions[visible]).mean(1, keepdim=True)
            return (positions[hidden] + (0 if blind else 1) * content).bfloat16()

    loader, file = torch.randn(64, 4).split(24), tmp_path / "embeddings.safetensors"
    scope["export"](Encoder(), Predictor(), Encoder(), loader, [0, 1, 2], [5, 6, 7], file)
    result = audit(**load(file))
    assert (result["verdict"], result["instances"], result["categories"]) == (wanted, 64, 3)
