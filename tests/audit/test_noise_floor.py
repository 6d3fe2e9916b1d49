"""Collapses that noise, dead columns, a small width or token positions would hide."""

import numpy as np
import pytest

from jepa_readability.audit import audit, collapse_figures, describe
from jepa_readability.audit.geometry import noise_floor
from jepa_readability.audit.glance import glance
from jepa_readability.audit.linalg import covariance


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


@pytest.mark.parametrize(
    ("make", "kinds"),
    [
        (lambda: normal(5000, 3) @ normal(3, 384) + 0.3 * normal(5000, 384), ["dimensional"]),
        (lambda: normal(200, 3) @ normal(3, 384) + normal(200, 384), ["dimensional"]),
        (lambda: normal(5000, 384) * np.r_[1, 1, 1, [1e-4] * 381], ["dimensional"]),
        (lambda: normal(500, 64) * np.r_[1, 1, 1, np.geomspace(1e-4, 1e-7, 61)], ["dimensional"]),
        (lambda: normal(384) + 1e-4 * normal(5000, 384), ["complete"]),
        (lambda: normal(500, 1) @ normal(1, 16), ["dimensional"]),
        (lambda: normal(500, 2) @ normal(2, 16) + 0.3 * normal(500, 16), ["dimensional"]),
        *[(lambda s=s: normal(*s), []) for s in ((5000, 384), (64, 64), (40, 768), (30, 4))],
        (lambda: 30 + normal(2000, 128) / np.sqrt(np.arange(1, 129)), []),
    ],
)
def test_kinds(make, kinds):
    assert collapse_figures(make().astype(np.float32))["collapse"] == kinds


@pytest.mark.parametrize("shape", [(3000, 300), (300, 300), (200, 900)])
def test_pure_noise_follows_marchenko_and_pastur(shape):
    spread = covariance(normal(*shape))
    floor = noise_floor(spread, spread.moments().eigenvalues, 1.1)
    assert floor.spikes == 0 and floor.rest == pytest.approx(1, abs=0.05)


def test_faint_differences_that_retrieve_are_no_noise():
    rows = normal(64) + 1e-3 * normal(500, 64)
    assert audit(rows, rows + 1e-4 * normal(500, 64, seed=1))["collapse"] == []


def test_the_headline_says_what_is_not_judged():
    assert "TOO FEW DIRECTIONS" in describe(audit(normal(500, 3))).splitlines()[0]


def test_positions_do_not_hide_a_low_rank():
    tokens = normal(40, 64) + normal(128, 40, 1) @ normal(1, 64)
    figures = glance(tokens, tokens)
    assert figures["collapse"] == audit(tokens)["collapse"] == ["dimensional"]
    assert figures["standardised_rank"] == pytest.approx(figures["candidate_rank"], abs=0.01)
