"""Rows that depend on each other are found in the data, whatever their columns are called."""

import io

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import jepa_readability as jr
from experiments.scores import dependence
from jepa_readability.audit import audit, load
from jepa_readability.data.sketches import near_copies


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def lead(table):
    return table.iloc[0]


def scenes(rng, count, each, noise=0.6):
    unit = np.arange(count).repeat(each)
    return unit, rng.normal(size=(count, 8, 8))[unit] + noise * rng.normal(size=(len(unit), 8, 8))


@pytest.mark.parametrize("column", ["episode_idx", "case", "qzx", "ep_len", "ep_offset", None])
@pytest.mark.parametrize("noise", [0.05, 0.6])
def test_a_number_for_each_episode_is_not_read_from_its_scene(tmp_path, rng, column, noise):
    episode, images = scenes(rng, 60, 20, noise)
    short = {"ep_len": np.full(60, 20), "ep_offset": np.arange(60) * 20}
    beside = {column: short.get(column, episode)} if column else {}
    np.savez(tmp_path / "a.npz", images=images, reward=rng.normal(size=60)[episode], **beside)
    rows = jr.probe("raw", data=tmp_path / "a.npz")
    assert set(rows.target) == {"reward"} and lead(rows).score < 0.1


@pytest.mark.parametrize("name", ["patient_{:02}".format, lambda n: f"{n * 7919 % 4096:x}"])
def test_folders_below_the_classes_are_groups(tmp_path, rng, name):
    unit, images = scenes(rng, 40, 8)
    for number, (own, image) in enumerate(zip(unit, images, strict=True)):
        folder = tmp_path / ("sick", "well")[own % 2] / name(own)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((128 + 30 * image).clip(0, 255).astype("u1")).save(folder / f"{number}.png")
    data = jr.read(tmp_path)
    assert "Groups: 40, by folder" in str(data) and list(data.factors) == ["label"]
    assert lead(jr.evaluate("raw", data).table).low < 0.5


def test_a_photograph_at_several_qualities_is_one_group(rng):
    photos = ndimage.gaussian_filter(rng.normal(size=(40, 32, 32, 3)), (0, 2, 2, 0))
    images = []
    for photo in (128 + 300 * photos).clip(0, 255).astype("u1"):
        for quality in range(20, 100, 10):
            Image.fromarray(photo).save(file := io.BytesIO(), "JPEG", quality=quality)
            images.append(np.asarray(Image.open(file)))
    data = jr.Dataset(np.stack(images), np.arange(320) // 8 % 2)
    np.testing.assert_array_equal(data.groups, np.arange(320) // 8)


@pytest.mark.parametrize("change", ["noise", "float16"])
def test_near_copies_of_embeddings_score_at_chance(rng, change):
    x, y = np.tile(rng.normal(size=(200, 256)), (6, 1)), np.tile(rng.integers(2, size=200), 6)
    x += 1e-4 * rng.normal(size=x.shape)
    x = x.astype("f2") if change == "float16" else x
    assert lead(jr.score(x, y).table).score < 0.62 > audit(x, label=y)["probe"]["accuracy"]


def test_near_copies_are_found_among_many_rows_and_not_invented(rng):
    x = rng.normal(size=(6000, 24)).astype("f")
    assert near_copies(x, np.arange(6000)).max() == 5999
    codes = near_copies(np.r_[x, x + rng.normal(0, 0.02, x.shape)], np.arange(12_000))
    assert np.mean(codes[:6000] == codes[6000:]) > 0.99 and codes.max() >= 5990


def test_tight_classes_are_no_copies(rng):
    y = np.arange(600) % 100
    x = rng.normal(size=(100, 32))[y] + 0.01 * rng.normal(size=(600, 32))
    assert lead(jr.score(x, {"label": y}).table).score == 1


def test_random_walks_are_refused_with_both_scores(rng, warned):
    x, y = rng.normal(size=(1200, 64)).cumsum(0), rng.normal(size=1200).cumsum()
    with pytest.raises(jr.InputError, match=r"Neighbouring rows.*R² (0\.9|1\.0).*`split`"):
        jr.score(x, y)
    assert lead(jr.score(x, y, split=["train"] * 900 + ["test"] * 300).table).score < 0.3
    assert audit(x, label=y > np.median(y))["probe"] is None and "Neighbouring" in warned[-1]


def test_fine_classes_inside_coarse_ones_are_refused_until_the_user_says(rng):
    fine = rng.permutation(900) % 30
    x = (0.3 * rng.normal(size=(5, 32))[np.arange(30) % 5] + rng.normal(size=(30, 32)))[fine]
    x, factors = x + rng.normal(size=x.shape), {"kind": fine % 5, "breed": fine}
    with pytest.raises(jr.InputError, match=r"same breed.*`groups='breed'`.*`groups='none'`"):
        jr.score(x, factors)
    assert lead(jr.score(x, factors, groups="none").table).score > 0.7
    assert lead(jr.score(x, factors, groups="breed").table).score < 0.6


def test_an_id_on_both_sides_of_the_users_split_is_refused(rng):
    unit, images = scenes(rng, 40, 10)
    split = np.where(np.arange(400) % 5, "train", "test")
    with pytest.raises(jr.InputError, match="Some visit has rows both to train and to test"):
        jr.Dataset(images, {"y": rng.integers(2, size=40)[unit], "visit": unit}, split=split)


def test_the_audit_finds_a_column_that_groups_the_rows(tmp_path, rng):
    unit, images = scenes(rng, 40, 10, 1)
    arrays = {"z": images.reshape(400, -1), "label": unit % 2, "qzx": unit}
    order = rng.permutation(400)
    np.savez(tmp_path / "a.npz", **{key: x[order] for key, x in arrays.items()})
    assert audit(**load(tmp_path / "a.npz"))["knn"]["accuracy"] < 0.75


@pytest.mark.parametrize("seed", [100, 101])
def test_a_quick_part_of_the_suite(seed):
    assert not [x for x in dependence.LEAKS if dependence.leak(x, seed)["fails"]]
    assert not [x for x in dependence.SOUND if dependence.sound(x, seed)["fails"]]


def test_an_encoder_s_loose_clusters_are_refused_and_not_taken_for_copies(rng):
    fine = rng.permutation(600) % 30
    sharp = rng.normal(size=(30, 32))[fine] + 0.2 * rng.normal(size=(600, 32))
    with pytest.raises(jr.InputError, match=r"30 tight clusters.*`groups='none'`"):
        jr.score(sharp, {"label": fine % 2})
    assert lead(jr.score(sharp, {"label": fine % 2}, groups="none").table).score > 0.9


def test_ids_that_are_few_or_often_blank_are_refused(rng):
    unit, images = scenes(rng, 40, 10)
    x, y = images.reshape(400, -1), unit // 4 % 2
    with pytest.raises(jr.InputError, match="only 10 groups by mouse_id"):
        jr.score(x[order := rng.permutation(400)], {"y": y[order], "mouse_id": unit[order] // 4})
    with pytest.raises(jr.InputError, match="blank in 134 of 400 rows"):
        jr.score(x, y, groups=np.where(np.arange(400) % 3, unit, np.nan))


def test_a_column_in_large_units_makes_no_copies(rng):
    x = np.c_[rng.normal(size=(300, 8)), 1e6 * rng.integers(5, size=300)]
    assert lead(jr.score(x, x[:, 0] * 1e200).table).score > 0.999
