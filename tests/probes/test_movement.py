import numpy as np
import pytest
from scipy.spatial.distance import pdist

from jepa_readability.probes.movement import (
    COLLAPSED_BELOW,
    event_distance,
    movement,
)
from jepa_readability.runtime.plan import default_plan
from jepa_readability.showers.source import Showers
from jepa_readability.simulator import Viewing, World


def test_it_matches_scipy():
    rng = np.random.default_rng(0)
    tokens = (
        2 + rng.normal(size=(12, 1, 9, 5)) + rng.random((9, 1)) * rng.normal(size=(12, 4, 9, 5))
    )

    def ratio(x):
        return np.mean([pdist(event, "cosine") for event in x]) / pdist(x[:, 0], "cosine").mean()

    ratios = [ratio(tokens[:, :, position]) for position in range(9)]
    expected = *np.quantile(ratios, [0.5, 0.25, 0.75]), ratio(tokens.mean(2))
    assert movement(tokens) == pytest.approx(expected)


@pytest.mark.parametrize(("spread", "collapsed"), [(0, True), (1e-4, True), (1e-2, False)])
def test_position_alone_counts_as_collapse(spread, collapsed):
    rng = np.random.default_rng(0)
    tokens = rng.normal(size=(9, 32)) + spread * rng.normal(size=(12, 4, 9, 32))
    assert (event_distance(tokens[:, 0]) < COLLAPSED_BELOW) == collapsed
    assert np.isnan(movement(tokens)).all() == collapsed


def test_replicas_are_nearer_than_events():
    ((_, images),) = Showers(World(cells=8), Viewing(), 30).replicas(64, 8, default_plan())
    assert 0 < movement(images.reshape(64, 8, 1, -1)).median < 0.5
