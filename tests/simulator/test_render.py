import jax
import numpy as np
import pytest
from scipy import stats

from jepa_readability.showers.source import simulate
from jepa_readability.simulator import World
from jepa_readability.simulator.jets import Jet
from jepa_readability.simulator.profiles import Deposits
from jepa_readability.simulator.render import render, render_expected
from jepa_readability.simulator.spots import spot_bits, spot_offsets

WORLD = World(cells=16, layers=2, particles_min=1, particles_max=3)
JET = Jet(np.array([True, True, False]), np.float32([[0.3, -1.1], [4.6, 2.0], [0, 0]]), np.ones(3))
DEPOSITS = Deposits(
    *np.float32(
        [
            [[900, 100], [300, 2000], [0, 0]],
            [[0.1, 0.3], [0.05, 0.2], [1, 1]],
            [[0.9, 2.5], [1.5, 0.7], [1, 1]],
            [[0.8, 0.3], [1.0, 0.0], [1, 1]],
        ]
    )
)


def plain_render(rng, spots):
    image, edges = np.zeros(WORLD.image_shape), np.linspace(-5, 5, 17)
    for particle, layer in np.ndindex(2, 2):
        energy, core, tail, weight = (float(x[particle, layer]) for x in DEPOSITS)
        v, angle = rng.random(spots), rng.uniform(0, 2 * np.pi, spots)
        radius = np.where(rng.random(spots) < weight, core, tail) * np.sqrt(v / (1 - v))
        x, y = JET.xy[particle, :, None] + radius * [np.cos(angle), np.sin(angle)]
        image[..., layer] += np.histogram2d(x, y, edges)[0] * energy / spots
    return image


@pytest.fixture(scope="module")
def images():
    draw = jax.jit(jax.vmap(lambda k, *event: render(k, *event, 300, WORLD), (0, None, None)))
    fast = draw(jax.random.split(jax.random.key(0), 1500), JET, DEPOSITS)
    rng = np.random.default_rng(0)
    return np.asarray(fast, np.float64), np.array([plain_render(rng, 300) for _ in range(1500)])


def test_fast_and_plain_renderers_agree_in_distribution(images):
    fast, plain = images
    busy = plain.mean(0) > 0.1
    z = (fast.mean(0) - plain.mean(0))[busy] / np.sqrt((fast.var(0) + plain.var(0))[busy] / 1500)
    assert busy.sum() > 150 and np.abs(z).max() < 4.5 and z.std() == pytest.approx(1, abs=0.15)
    assert np.median(fast.var(0)[busy] / plain.var(0)[busy]) == pytest.approx(1, abs=0.03)
    for summary in (
        lambda x: x.sum((1, 2)),
        lambda x: x.max((1, 2)),
        lambda x: (x > 0).sum((1, 2)),
    ):
        for layer in range(2):
            ours, theirs = (summary(x)[:, layer].round(1) for x in images)
            assert stats.ks_2samp(ours, theirs).pvalue > 1e-3


def test_the_expected_image_is_the_mean(images):
    expected = np.asarray(jax.jit(render_expected, static_argnums=2)(JET, DEPOSITS, WORLD))
    for found in images:
        assert (np.abs(found.mean(0) - expected) < 5 * found.std(0) / 1500**0.5 + 0.01).all()
        np.testing.assert_allclose(found.mean(0).sum((0, 1)), expected.sum((0, 1)), rtol=3e-3)


def test_radii_follow_the_closed_form_far_into_the_tail():
    bits = np.random.default_rng(0).integers(2**32, size=2_000_000, dtype=np.uint32)
    x, y = np.asarray(jax.jit(spot_offsets)(bits, Deposits(1.0, 0.1, 1.5, 0.7)), np.float64)
    for r in (0.003, 0.03, 0.3, 3, 30, 150):
        beyond = 0.7 / (1 + (r / 0.1) ** 2) + 0.3 / (1 + (r / 1.5) ** 2)
        assert stats.binomtest(int((np.hypot(x, y) > r).sum()), len(x), beyond).pvalue > 1e-3
    assert stats.chisquare(np.histogram(np.arctan2(y, x), 64, (-np.pi, np.pi))[0]).pvalue > 1e-3


def test_any_number_of_spots_conserves_energy():
    tight = DEPOSITS._replace(core_radius=np.full((3, 2), 1e-6), tail_radius=np.full((3, 2), 1e-6))
    draw = jax.jit(lambda *event: render(jax.random.key(0), *event, WORLD))
    for spots in (1, 127, 128, 129, 10_000):
        np.testing.assert_allclose(draw(JET, tight, spots).sum((0, 1)), [1200, 2100], rtol=1e-5)


def test_images_match_the_reference_statistics():
    # Each reference is a mean and standard deviation over samples of 400 events.
    samples = simulate(2000).image.reshape(5, 400, -1)
    found = [
        (np.median(np.expm1(x.max(1) * np.log(5501))), np.median(x[x > 0]), x.max())
        for x in samples
    ]
    found = np.c_[found, [np.quantile(x[x > 0], 0.01) for x in samples]]
    reference, deviation = [2708, 0.2125, 1.107, 0.0114], np.array([86, 0.003, 0.009, 0.0005])
    assert (np.abs(found.mean(0) - reference) < 2 * deviation).all(), found.mean(0)


def test_the_spots_bits_are_uniform_and_independent():
    draw = jax.vmap(jax.vmap(lambda key, block: spot_bits(key, block, 4), (None, 0)), (0, None))
    # Keys that differ in one bit are the hardest case.
    keys = jax.random.wrap_key_data(np.uint32([[0, 0], [1, 0], [0, 1]]))
    words = np.asarray(draw(keys, np.arange(1000)))
    for shift in (0, 7, 14, 27):
        digit = (words >> shift) & 31
        neighbours = [np.roll(digit, 1, axis) for axis in range(4)] + [
            (words >> (shift + 16) % 27) & 31
        ]
        for other in neighbours:
            counts = np.bincount((32 * digit[1] + other[1]).ravel(), minlength=1024)
            assert stats.chisquare(counts).pvalue > 1e-4


@pytest.mark.parametrize(("spots", "traced"), [(1, False), (300, False), (2500, True)])
def test_every_renderer_gives_the_same_image(spots, traced):
    def draw(renderer):
        function = jax.jit(render, static_argnums=(4, 5) if traced else (3, 4, 5))
        return function(jax.random.key(1), JET, DEPOSITS, spots, WORLD, renderer)

    expected = draw("waves")
    assert expected.sum() > 1000
    for renderer in ("scatter", "product"):
        np.testing.assert_array_equal(draw(renderer), expected)
