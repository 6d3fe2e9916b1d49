import jax
import numpy as np
import pytest
from scipy import stats

from jepa_readability.simulator import Viewing, World, sample_events, sample_views, streams
from jepa_readability.simulator.views import sample_graininess

WORLD = World(cells=8, axis_range=0.5)
views = jax.jit(sample_views, static_argnums=(1, 2, 3, 4))


def layer_shares(images):
    energy = np.expm1(np.asarray(images) * np.log(5501)).sum((1, 2))
    return energy / energy.sum(1, keepdims=True)


@pytest.mark.parametrize("condition", ["shared", "redrawn", "constant", "singleview"])
def test_conditions(condition):
    first, second = views(jax.random.key(0), 16, Viewing(condition), WORLD, 1)
    a, b = layer_shares(first), layer_shares(second)
    assert np.array_equal(first, second) == (condition == "singleview")
    assert (np.abs(a - b).max() > 0.01) == (condition == "redrawn")
    assert (a.std(0).max() > 0.005) == (condition != "constant")


def test_every_plan_draws_the_same_images():
    looped, whole = (views(jax.random.key(0), 16, Viewing(), WORLD, chunk) for chunk in (1, 0))
    # Rounding may move one spot in millions over a cell's edge.
    assert np.isclose(looped, whole, atol=1e-5).mean() > 0.999


def test_each_stream_can_be_redrawn_alone():
    draw = jax.jit(lambda keys: sample_events(keys, 50, WORLD, 1))
    keys, other = (streams(jax.random.key(seed), np.arange(3)) for seed in (0, 1))
    changes = {"spots": {"image"}, "shape": {"image", "z", "alpha", "t_max"}}
    for stream, changed in changes.items():
        a, b = (
            draw(keys)._asdict(),
            draw(keys._replace(**{stream: getattr(other, stream)}))._asdict(),
        )
        assert {name for name in a if not np.array_equal(a[name], b[name])} == changed


def test_mixed_graininess_is_log_uniform():
    keys = jax.random.split(jax.random.key(0), 4000)
    spots = jax.vmap(lambda key: sample_graininess(key, Viewing("shared", 100, 10_000)))(keys)
    assert stats.kstest(np.log10(spots), stats.uniform(2, 2).cdf).pvalue > 1e-3
