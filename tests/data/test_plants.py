import jax
import numpy as np
import pytest

from jepa_readability.data.augmentation import NO_AUGMENTATION, Augmentation
from jepa_readability.data.files import read_dataset
from jepa_readability.data.plants import (
    Bits,
    Pattern,
    Planted,
    Texture,
    checked_plant,
    named_plant,
    parse_plant,
)
from jepa_readability.data.stored import StoredImages
from jepa_readability.encoders.flax_modules import raw_model
from jepa_readability.probes.ceiling import Ceiling
from jepa_readability.probes.ridge import Ridge
from jepa_readability.runtime.errors import InputError
from jepa_readability.runtime.plan import Plan

PLAN = Plan("float32")
MIXING = np.random.default_rng(0).normal(size=(64, 64)) + 3 * np.eye(64)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Gaussian images with no labels, whose covariance is MIXINGᵀ MIXING."""
    path = tmp_path_factory.mktemp("plants") / "noise.npz"
    rows = np.random.default_rng(1).normal(size=(12_000, 64)) @ MIXING
    np.savez(path, images=(50 + rows).reshape(-1, 8, 8))
    return read_dataset(path)


def source(data, kind, amplitude, condition="shared", augmentation=NO_AUGMENTATION, **more):
    plant = checked_plant(named_plant(kind, amplitude), data.scale, data.image_shape)
    base = StoredImages(data, data.scale, augmentation)
    return Planted(base, plant, data.scale.sized(plant.shape[-1]), condition, **more)


def test_the_ceiling_approaches_the_closed_form_from_above_and_pixels_from_below(data):
    planted = source(data, "pattern", 0.05)
    w = Pattern.stripes((8, 8, 1)).ravel() * data.scale.std[0]
    s = 0.05**2 / 3 * w @ np.linalg.solve(MIXING.T @ MIXING, w)
    (few, many), (loose, tight) = (
        [probe(events=n).rows(raw_model(1), planted)[0]["score"] for n in (120, 12_000)]
        for probe in (Ridge, Ceiling)
    )
    assert 0.2 < s / (1 + s) < 0.9 and [many, tight] == pytest.approx([s / (1 + s)] * 2, abs=0.04)
    assert few + 0.05 < many < tight < loose == 1


def test_a_pattern_has_its_amplitude_in_deviations_of_the_pixels(data):
    planted = source(data, "pattern", 0.3)
    inputs, factors, *_ = planted.probe_set(120, PLAN)
    added = inputs[:120] - planted.base.probe_set(120, PLAN).inputs[:120]
    sizes = 0.3 * data.scale.std[0] * np.abs(factors["planted"])
    np.testing.assert_allclose(added.std((1, 2, 3)), sizes, atol=1e-4)
    np.testing.assert_allclose(added.mean((1, 2, 3)), 0, atol=1e-4)
    np.testing.assert_allclose(inputs[np.array([7, 3])], inputs[:120][[7, 3]], atol=1e-4)


@pytest.mark.parametrize(("value", "peak"), [(-1, (0, 8)), (0, (6, 6)), (1, (8, 0))])
def test_a_texture_has_no_mean_and_turns_with_the_value(value, peak):
    keys, blank = jax.random.split(jax.random.key(0), 2000), np.zeros((32, 32, 1))
    noise = np.asarray(jax.vmap(lambda k: Texture(0.5).render(k, blank, value))(keys))[..., 0]
    assert noise.std() == pytest.approx(0.5, rel=0.02) and np.abs(noise.mean(0)).max() < 0.06
    power = np.square(np.abs(np.fft.fft2(noise))).mean(0)[:16, :16]
    assert np.unravel_index(power.argmax(), power.shape) == peak


def test_bits_are_the_value_s_digits(data):
    image = Bits(3).render(None, np.zeros((4, 4, 1)), 2 * 5.5 / 8 - 1)
    assert (image == np.array([0, 1, -1, 1])).all()
    planted = source(data, "bits", 2)
    (top,), (raw,) = Ceiling().rows(None, planted), Ridge().rows(raw_model(1), planted)
    assert raw["score"] == pytest.approx(top["score"], abs=0.01)


@pytest.mark.parametrize("condition", ["shared", "redrawn", "constant"])
def test_views_get_their_values_after_the_augmentations(data, condition):
    augmentation, key = Augmentation(crop=0.3, flip=True), jax.random.key(0)
    planted = source(data, "pattern", 0.5, condition, augmentation, labelled=True)
    *views, values = jax.jit(lambda f: f(key))(planted.batches(256, PLAN))
    added = (np.stack(views) - np.stack(planted.base.batches(256, PLAN)(key))) / 0.5
    first, second = (added * Pattern.stripes((8, 8, 1))).mean((2, 3, 4))
    np.testing.assert_allclose(
        added[0], np.multiply.outer(values, Pattern.stripes((8, 8, 1))), atol=1e-3
    )
    if condition == "redrawn":
        assert abs(np.corrcoef(first, second)[0, 1]) < 0.2
    else:
        np.testing.assert_allclose(first, second, atol=1e-3)
    assert first.std() == pytest.approx(0 if condition == "constant" else 3**-0.5, abs=0.05)


def test_probes_and_movement_test_on_images_that_are_never_trained_on(data):
    planted = source(data, "pattern", 0)
    inputs, _, splits, *_ = planted.probe_set(600, PLAN)
    ((_, replicas),) = planted.replicas(8, 2, PLAN)
    trained = data.images[data.splits.train].reshape(-1, 64)
    for images in (inputs[splits.test], replicas):
        assert np.abs(images.reshape(-1, 1, 64) - trained).max(2).min() > 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pattern", "KIND:AMPLITUDE"),
        ("mine.py:Mine", "KIND:AMPLITUDE"),
        ("pattern:loud", "amplitude"),
        ("pattern:0.1,-1", "between 0"),
        ("texture:nan", "mplitude"),
        ("bits:1.5", "whole number"),
    ],
)
def test_a_mistyped_plant_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse_plant(text)


@pytest.mark.parametrize(
    ("result", "message"),
    [("image[1:]", "must return an image"), ("image + np.random.rand()", "jax.random")],
)
def test_a_faulty_plant_of_one_s_own_is_refused(data, tmp_path, result, message):
    (tmp_path / "mine.py").write_text(
        "import numpy as np\nfrom jepa_readability import Plant\n"
        f"class Mine(Plant):\n    def render(self, key, image, value):\n        return {result}"
    )
    with pytest.raises(InputError, match=message):
        source(data, f"{tmp_path}/mine.py:Mine", 1)
