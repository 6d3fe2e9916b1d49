"""The view pairs of stored images and of a user's simulator."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jepa_readability import InputError
from jepa_readability.data.augmentation import NO_AUGMENTATION
from jepa_readability.data.factors import FactorChoice
from jepa_readability.data.files import read_dataset
from jepa_readability.data.pixels import Scale
from jepa_readability.data.simulated import CheckedSimulator, Simulated
from jepa_readability.data.stored import StoredImages
from jepa_readability.models.encoder import patchify
from jepa_readability.runtime.plan import Plan

AS_THEY_ARE = Scale((0.0,), (1.0,))
KEYS = jax.random.split(jax.random.key(0), 50)


def draw(source, size=8, **plan):
    return np.array(jax.jit(jax.vmap(source.batches(size, Plan(**plan))))(KEYS))


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    """Every pixel of an image is its row's number."""
    path, rows = tmp_path_factory.mktemp("data") / "a.npz", np.arange(60)
    np.savez(path, images=np.tile(rows[:, None, None], (4, 6)), group=rows % 4, own=rows / 2)
    return StoredImages(read_dataset(path), AS_THEY_ARE, NO_AUGMENTATION)


def test_training_draws_distinct_rows_and_never_a_held_out_one(numbered):
    rows = draw(numbered)[..., 0, 0, 0]
    assert (rows[0] == rows[1]).all() and all(len(set(batch)) == 8 for batch in rows[0])
    inputs, _, splits, *_ = numbered.probe_set(12_000, Plan())
    train, *held_out = (set(inputs[split][:, 0, 0, 0]) for split in splits)
    assert set(rows.flat) == train and list(map(len, held_out)) == [10, 10]
    assert len(train.union(*held_out)) == 60


def test_matched_views_are_other_rows_that_agree(numbered):
    first, second = draw(dataclasses.replace(numbered, match=("group",)))[..., 0, 0, 0]
    assert (first % 4 == second % 4).all() and (first != second).all()
    assert set(second.flat) == set(numbered.data.splits.train)
    with pytest.raises(InputError, match="Only 0 of 40 training images have a partner"):
        draw(dataclasses.replace(numbered, match=("own",)))


def test_streaming_draws_the_same_batches(numbered):
    source = dataclasses.replace(numbered, match=("group",))
    assert len(jax.tree.leaves(source.batches(8, Plan(resident_mb=0)))) == 3
    np.testing.assert_array_equal(draw(source, resident_mb=0), draw(source))


def test_a_crop_of_a_ramp_is_a_gentler_ramp_inside_it():
    ramp = np.indices((32, 48), np.float32).transpose(1, 2, 0)
    crop = dataclasses.replace(NO_AUGMENTATION, crop=0.5)
    views = np.asarray(jax.vmap(crop, (0, 0, None))(KEYS, KEYS, ramp))
    slopes = views[:, 17, 25] - views[:, 16, 24]
    assert views.min() >= 0 and (views.max((0, 1, 2)) <= [31.001, 47.001]).all()
    assert 0.499 < slopes.prod(1).min() < 0.6 and 0.9 < slopes.prod(1).max() < 1.001


@pytest.mark.parametrize("aligned", [True, False])
def test_aligned_views_share_their_crop(tmp_path, aligned):
    np.savez(tmp_path / "a.npz", x=np.random.default_rng(0).random((30, 6, 6)), y=np.arange(30.0))
    moving = dataclasses.replace(NO_AUGMENTATION, crop=0.5, flip=True)
    views = draw(StoredImages(read_dataset(tmp_path / "a.npz"), AS_THEY_ARE, moving, (), aligned))
    assert np.array_equal(*views) == aligned


def test_an_oblong_image_loses_no_pixel_to_its_patches():
    image = np.arange(1, 1 + 7 * 17 * 2, dtype=np.float32).reshape(1, 7, 17, 2)
    patches = np.asarray(patchify(image, 2))
    assert patches.shape == (1, 16, 2 * 5 * 2)
    np.testing.assert_array_equal(patches[0, 5], image[0, 2:4, 5:10].ravel())
    np.testing.assert_array_equal(np.sort(patches[patches > 0]), image.ravel())


class Plain:
    """Its first row shows each factor, and then noise."""

    def sample(self, key):
        a, b = jax.random.uniform(key, (2,))
        return {"a": a, "b": (3 * b).astype(int), "fixed": 1.0}

    def render(self, key, factors):
        return jnp.tile(jnp.array([factors["a"], factors["b"], jax.random.normal(key), 0]), (4, 1))


@pytest.fixture(scope="module")
def plain():
    return CheckedSimulator(Plain(), "Plain", FactorChoice())


@pytest.mark.parametrize("condition", ["shared", "redrawn", "constant", "single"])
def test_each_condition_of_a_simulator(plain, condition):
    options = {"shared": {}, "single": {"single": True}}.get(condition, {condition: ("a",)})
    a, b, noise, _ = np.moveaxis(
        draw(Simulated(plain, AS_THEY_ARE, **options))[..., 0, :, 0], -1, 0
    )
    assert np.array_equal(*b) and set(b.flat) == {0, 1, 2}
    assert np.array_equal(*noise) == (condition == "single")
    assert np.array_equal(*a) == (condition != "redrawn")
    assert a.mean() == pytest.approx(0.5, abs=0.05) and (np.ptp(a) == 0) == (
        condition == "constant"
    )


def test_probes_and_movement_see_the_true_factors(plain):
    source = Simulated(plain, AS_THEY_ARE, constant=("a",))
    images, factors, *_ = source.probe_set(300, Plan())
    np.testing.assert_equal(factors, {"a": images[:, 0, 0, 0], "b": images[:, 0, 1, 0]})
    assert len(set(factors["a"])) == 300
    moved = {
        name: np.ptp(x[:, 0, :3, 0].reshape(20, 8, 3), axis=1).any(0).tolist()
        for name, x in source.replicas(20, 8, Plan())
    }
    assert moved == {"a": [True, False, False], "b": [False, True, False]}


COUNT = itertools.count()


@pytest.mark.parametrize(
    ("render", "cause"),
    [
        (lambda key, f: jnp.ones((4 + f["b"], 4)), "can't be compiled .* shapes that never vary"),
        (lambda key, f: jnp.ones((4 + next(COUNT), 4)), "shapes that Bad returns vary"),
        (lambda key, f: f["a"] * np.random.rand(4, 4), "Draw with jax.random"),
        (lambda key, f: jnp.full((4, 4), f["a"] + np.random.rand()), "Draw with jax.random"),
        (lambda key, f: jnp.full((4, 4), jnp.log(f["a"] - 0.1)), "renders NaN"),
        (lambda key, f: jnp.ones(4), r"has the shape \(4,\)"),
    ],
)
def test_an_unusable_simulator_names_the_cause(render, cause):
    with pytest.raises(InputError, match=cause):
        CheckedSimulator(
            type("Bad", (Plain,), {"render": staticmethod(render)})(), "Bad", FactorChoice()
        )
