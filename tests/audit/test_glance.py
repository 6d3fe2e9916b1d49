import json

import numpy as np
import pytest
import torch

from jepa_readability.audit import audit, retrieval
from jepa_readability.audit.glance import glance
from jepa_readability.audit.verdict import verdict_word


def pair(*shape):
    candidate, noise = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    return candidate + noise, candidate


@pytest.mark.parametrize("layout", ["tokens", "flat", "plain"])
def test_glance_gives_the_full_audits_figures(layout):
    query, candidate = pair(40, 5, 8) if layout == "tokens" else pair(200, 8)
    names = {"category": np.arange(200) ** 2 % 5, "instance": np.arange(200) // 4}
    names = names if layout == "flat" else {}
    found, full = glance(query, candidate, **names), audit(query, candidate, **names)
    sides = (full[side]["standardised_rank"] for side in ("query", "candidate"))
    assert found.pop("standardised_rank") == pytest.approx(min(sides)) and len(found) == 9
    assert found.pop("collapse") == full["collapse"]
    assert json.loads(json.dumps(found)) == pytest.approx({key: full[key] for key in found})


def test_glance_sees_one_point_per_position():
    query, candidate = pair(32, 100, 16)
    assert glance(query, candidate)["verdict"] == "informative"
    found = glance(query[:1].repeat(32, 0), candidate)
    assert (found["verdict"], found["query_rank"]) == ("collapsed", 0)
    assert found["category_share"] == pytest.approx(1)


def test_new_sizes_compile_nothing():
    query, candidate = pair(4300, 40)
    before = retrieval.device_counts._cache_size()
    for count in (2700, 3100, 4300):
        glance(query[:count], candidate[:count])
        glance(query[:count], candidate[:count], np.arange(count) % (count // 100))
        assert retrieval.device_counts._cache_size() == before + 1


def test_a_diverged_run_is_undecided():
    query, candidate = pair(32, 8)
    query[3, 1] = np.nan
    found = glance(query, candidate)
    assert found.pop("verdict") == "undecided"
    assert set(found.values()) == {None}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_glance_takes_tensors_with_gradients_as_the_audit_does(dtype):
    tensors = [torch.tensor(x, requires_grad=True).to(dtype) for x in pair(60, 8)]
    category = torch.arange(60) % 2
    found, full = glance(*tensors, category), audit(*tensors, category=category)
    for key in ("bits", "query_rank", "category_share"):
        assert found[key] == pytest.approx(full[key])


def test_in_training_the_kinds_stand_beside_the_retrieval_verdict():
    query, candidate = (x @ pair(2, 64)[0] for x in pair(300, 2))
    found = glance(candidate + 0.01 * query, candidate)
    assert (found["verdict"], found["collapse"]) == ("informative", ["dimensional"])
    assert verdict_word(found["verdict"], found["collapse"]) == "informative (dimensional)"
    assert verdict_word("collapsed", np.nan) == "collapsed"  # A step that logged no kinds.
