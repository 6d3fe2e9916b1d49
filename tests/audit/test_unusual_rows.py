"""Collapses that no covariance shows, and healthy rows that a covariance would condemn."""

import json

import numpy as np
import pytest

from jepa_readability.audit import audit, audit_sequences, collapse_figures, describe
from jepa_readability.audit.glance import glance
from tests.audit.test_noise_floor import normal


def kinds(rows):
    return collapse_figures(rows.astype(np.float32))["collapse"]


def test_tokens_that_are_one_point_in_each_instance():
    tokens = normal(256, 1, 32) + 1e-3 * normal(256, 16, 32)
    flat, names = tokens.reshape(-1, 32), np.indices((256, 16)).reshape(2, -1)
    for found in (
        audit(tokens),
        audit(tokens, tokens + 1e-3 * normal(256, 16, 32, seed=1)),
        audit(flat, instance=names[0], category=names[1]),
    ):
        assert (found["verdict"], found["collapse"]) == ("collapsed", ["instance"])
        assert "Instance collapse" in found["finding"]
    assert glance(tokens, tokens)["collapse"] == kinds(tokens) == ["instance"]


def test_views_of_an_instance_may_agree():
    rows = normal(100, 32).repeat(20, 0)
    assert audit(rows, instance=np.arange(2000) // 20)["collapse"] == []
    assert kinds(normal(256, 1, 32) + 0.5 * normal(256, 16, 32)) == []


@pytest.mark.parametrize("noise", [0, 1e-5, 1e-2])
@pytest.mark.parametrize(
    ("which", "distinct", "largest"),
    [
        (np.arange(5000) % 50, 50, 100),
        (np.maximum(np.arange(5000) - 4499, 0), 501, 4500),
        (np.maximum(np.arange(5000) - 2999, 0), 2001, 3000),
    ],
)
def test_the_distinct_points_are_counted(which, distinct, largest, noise):
    found = audit(normal(5000, 64)[which] + noise * normal(5000, 64, seed=1) / 3)
    assert found["collapse"] == ["cluster"] and f"only {distinct:,} distinct" in found["finding"]
    assert found["candidate"]["points"] == {"rows": 5000, "distinct": distinct, "largest": largest}
    json.dumps(found, allow_nan=False)


def test_rows_that_are_mostly_dead_are_no_outliers():
    rows = np.where(np.arange(2000)[:, None] < 1800, 0.01 * normal(64), normal(2000, 64))
    assert kinds(rows) == ["cluster"]


def test_close_neighbours_and_a_few_copies_are_no_points():
    angle = np.linspace(0, 3, 5000)[:, None] * np.linspace(0, 1, 64)
    assert "cluster" not in kinds(np.sin(angle))
    assert kinds(normal(1000, 64).repeat(5, 0)) == []
    assert kinds(normal(50, 64).repeat(100, 0) + 0.3 * normal(5000, 64)) == []


@pytest.mark.parametrize("times", [10, 50, 1000])
@pytest.mark.parametrize("where", ["anywhere", "first"])
def test_a_few_long_tokens_are_named_and_decide_nothing(times, where):
    healthy = normal(100, 50, 128) / np.arange(1, 129) ** 0.25
    pushed = np.zeros((100, 50), bool)
    pushed[np.arange(100), np.arange(100) % 50 if where == "anywhere" else 0] = True
    direction = normal(128) / np.linalg.norm(normal(128))
    push = times * np.linalg.norm(healthy, axis=-1).mean() * direction
    found, clean = audit(healthy + pushed[..., None] * push), audit(healthy)["candidate"]
    assert found["collapse"] == [] and found["candidate"]["outliers"] == 100
    assert "100 of the 5,000 embeddings are outliers" in found["warnings"][0]
    wanted = pytest.approx(clean["standardised_rank"], rel=0.01)
    assert found["candidate"]["standardised_rank"] == wanted and clean["outliers"] == 0


def test_outliers_hide_no_collapse():
    rows = normal(2000, 2) @ normal(2, 64)
    rows[:100] = 30 * normal(100, 64)
    assert kinds(rows) == ["dimensional"]


@pytest.mark.parametrize("mean", [4, 30])
def test_a_shared_mean_on_both_sides_is_no_collapse_when_rows_are_out_of_step(mean):
    rows = normal(2000, 64) + mean
    found = audit(np.roll(rows, 1, 0), rows)
    assert (found["verdict"], found["collapse"]) == ("unmatched", [])
    assert glance(np.roll(rows, 1, 0), rows)["verdict"] == "unmatched"
    assert audit(mean + 0.1 * normal(2000, 64, seed=1), rows)["verdict"] == "collapsed"


@pytest.mark.parametrize("count", [60, 100, 300, 2000])
@pytest.mark.parametrize("noise", [0, 0.5])
def test_a_low_rank_is_found_on_few_rows_too(count, noise):
    rows = normal(count, 20) @ normal(20, 768) + noise * normal(count, 768)
    assert kinds(rows) == ["dimensional"]


@pytest.mark.parametrize("count", [12, 30, 100, 300])
@pytest.mark.parametrize("slope", [0.5, 1.0])
def test_a_power_law_is_healthy_on_few_rows(count, slope):
    scaled = normal(count, 768) * np.arange(1, 769) ** (-slope / 2)
    assert kinds(scaled @ normal(768, 768)) == []


def test_a_control_that_does_better_is_in_the_headline():
    rows, noise = normal(500, 16), normal(500, 16, seed=1)
    weak, strong = (rows + 2 * noise, rows), (rows + noise, rows)
    found = audit(*weak, control=strong)
    assert found["beaten_by_control"] and "control does better" in found["finding"]
    assert describe(found).startswith("INFORMATIVE, BUT LESS SO THAN THE CONTROL")
    assert audit(*strong, control=weak)["beaten_by_control"] is False
    steps = normal(64, 10, 8)
    slow = audit_sequences(3 * normal(64, 1, 8) + steps, control=steps)
    assert "control changes far more" in slow["finding"]
