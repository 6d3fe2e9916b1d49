"""Folders, zips and Parquet files of images, and studies on them."""

import dataclasses
import io
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import jepa_readability as jr
from jepa_readability.data.augmentation import NO_AUGMENTATION
from jepa_readability.data.dataset import Reading
from jepa_readability.data.factors import FactorChoice
from jepa_readability.data.files import read_dataset
from jepa_readability.models.adapter import calibrated, own_encoder
from jepa_readability.study.run import prepare
from jepa_readability.study.sweep import make_sweep

RNG = np.random.default_rng(0)
KIND, SPLIT = np.arange(90) % 2, np.where(np.arange(90) < 60, "train", "test")
IMAGES = (RNG.integers(100, size=(90, 16, 16, 3)) + 100 * KIND[:, None, None, None]).astype("u1")
SMALL = {
    "train.steps": 2,
    "train.batch": 8,
    "encoder.width": 8,
    "encoder.depth": 1,
    "audit.events": 16,
}


def encoded(image, form="png", **options):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def save(folder, names, images=IMAGES):
    for name, image in zip(names, images, strict=False):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(image if isinstance(image, bytes) else encoded(image))
    return folder


@pytest.fixture
def photos(tmp_path):
    names = (
        f"set/{s}/{['cat', 'dog'][k]}/{i:02}.png"
        for i, (s, k) in enumerate(zip(SPLIT, KIND, strict=True))
    )
    folder = save(tmp_path / "photos", names)
    return save(folder, [".DS_Store", "__MACOSX/set/._0.png", "set/README.txt"], [b"no image"] * 3)


def as_parquet(folder):
    cells = [{"bytes": encoded(image), "path": None} for image in IMAGES]
    frame = pd.DataFrame({"img": cells, "label": KIND})
    (folder / "data").mkdir(parents=True)
    for name, rows in (
        ("train-00000-of-00002", 0),
        ("train-00001-of-00002", 30),
        ("test-00000-of-00001", 60),
    ):
        frame[rows : rows + 30].to_parquet(folder / f"data/{name}.parquet", index=False)
    return folder


def with_metadata(folder):
    names = [f"{i}.png" for i in range(90)]
    table = pd.DataFrame({"file_name": names, "label": KIND, "split": SPLIT})
    table[::-1].to_csv(save(folder, names) / "metadata.csv", index=False)
    return folder


@pytest.mark.parametrize("layout", ["folder", "zip", "parquet", "metadata"])
def test_every_layout_gives_the_same_images_labels_and_splits(photos, tmp_path, layout):
    make = {"folder": lambda _: photos, "parquet": as_parquet, "metadata": with_metadata}
    make["zip"] = lambda path: type(path)(shutil.make_archive(path, "zip", photos))
    data = read_dataset(make[layout](tmp_path / "other"))
    found = data.images[np.arange(90)]
    rows = np.array([np.flatnonzero((image == IMAGES).all((1, 2, 3)))[0] for image in found])
    assert list(data.factors) == ["label"] and (data.factors["label"] == KIND[rows]).all()
    train, validation, test = (sorted(rows[split]) for split in data.splits)
    assert test == list(range(60, 90)) and sorted(train + validation) == list(range(60))


def test_modes_sizes_and_rotations_are_read_as_a_viewer_shows_them(tmp_path):
    red, turned = Image.new("RGB", (16, 16), "red"), Image.Exif()
    turned[274] = 6
    odd = [
        encoded(red.convert("P")),
        encoded(red.convert("CMYK"), "tiff"),
        encoded(red.resize((64, 40))),
        encoded(Image.new("RGBA", (16, 16), (9, 9, 9, 0))),
        encoded(np.full((16, 16), 100, np.uint8)),
        encoded(np.rot90(IMAGES[0]), exif=turned),
    ]
    folder = save(tmp_path, (f"{i:02}.png" for i in range(60)), [*odd, *IMAGES[1:]])
    data = read_dataset(folder)
    found = data.images[np.arange(6)]
    assert found[:5, 8, 8].tolist() == [[255, 0, 0]] * 3 + [[255] * 3, [100] * 3]
    assert (found[5] == IMAGES[0]).all() and not data.factors
    assert read_dataset(folder, Reading(size=8)).image_shape == (8, 8, 3)


def test_sixteen_bits_are_kept(tmp_path):
    deep = RNG.integers(4000, size=(40, 8, 8), dtype=np.uint16)
    data = read_dataset(save(tmp_path, (f"{i:02}.png" for i in range(40)), deep))
    np.testing.assert_array_equal(data.images[np.arange(40)][..., 0], deep)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("set/train/cat/broken.jpg", encoded(IMAGES[0], "jpeg")[:-99], "broken.jpg"),
        ("set/extra/cat/a.png", encoded(IMAGES[0]), "extra beside its splits"),
        (
            "set/train/metadata.csv",
            b"file_name,y\ncat/00.png,1\ngone.png,2\n",
            "gone.png, which it lacks",
        ),
    ],
    ids=["broken", "beside", "absent"],
)
def test_faults_are_named(photos, name, content, cause):
    with pytest.raises(jr.InputError, match=cause):
        read_dataset(save(photos, [name], [content]))


def test_a_training_copy_of_a_test_image_is_left_out(photos):
    data = read_dataset(save(photos, ["set/train/cat/copy.png"], IMAGES[60:]))
    assert [len(np.concatenate(data.splits[:2])), len(data.splits.test)] == [60, 30]


def test_a_group_across_the_user_s_split_is_refused(tmp_path):
    np.savez(
        file := tmp_path / "a.npz", images=IMAGES, y=KIND, part=SPLIT, patient=np.arange(90) % 30
    )
    with pytest.raises(jr.InputError, match="both to train and to test"):
        read_dataset(file, choice=FactorChoice(split="part"))
    assert (
        len(read_dataset(file, choice=FactorChoice(split="part", group="none")).splits.test) == 30
    )


def test_flat_calorimeter_rows(tmp_path, warned):
    showers = np.exp(RNG.normal(0, 3, (60, 5, 8, 6))).astype("f")
    np.savez(
        file := tmp_path / "a.npz", showers=showers.reshape(60, -1), energy=RNG.random((60, 1))
    )
    with pytest.raises(jr.InputError, match=r"`reshape`"):
        read_dataset(file)
    read_dataset(file, Reading(reshape=(5, 8, 6), channel_axis=1))
    assert "`log=" in warned[-1]
    data = read_dataset(file, Reading(reshape=(5, 8, 6), channel_axis=1, log=2))
    np.testing.assert_allclose(
        data.images[np.arange(60)], np.log1p(showers / 2).transpose(0, 2, 3, 1), rtol=1e-6
    )


def test_colour_changes_keep_the_luma_and_blur_keeps_the_mean():
    image, keys = np.float32(IMAGES[0]), jax.random.split(jax.random.key(0), 50)

    def views(**changes):
        augmentation = dataclasses.replace(NO_AUGMENTATION, **changes)
        return np.asarray(jax.vmap(lambda key: augmentation(key, key, image))(keys))

    luma, coloured = [0.299, 0.587, 0.114], views(saturation=0.5, hue=0.2, greyscale=0.3)
    np.testing.assert_allclose(
        coloured @ luma, np.broadcast_to(image @ luma, (50, 16, 16)), atol=1e-3
    )
    assert 8 < np.sum(np.ptp(coloured, axis=-1).max((1, 2)) < 1e-3) < 23
    blurred = views(blur=1)
    assert (
        blurred.mean() == pytest.approx(image.mean(), rel=0.01)
        and blurred.std() < 0.8 * image.std()
    )


def test_an_augmentation_of_one_s_own(photos, tmp_path):
    (tmp_path / "own.py").write_text("def blank(key, image):\n    return 0 * image + 7")
    keys = SMALL | {"data": str(photos), "augment.function": f"{tmp_path}/own.py:blank"}
    setting = make_sweep(settings=["simclr"], overrides=keys).settings[0]
    assert (np.stack(setting.source.batches(4, setting.plan)(jax.random.key(0))) == 7).all()
    assert (
        setting.identity["augment.function"] == "own.py:blank"
        and "augment_source" in setting.identity
    )


def test_each_method_is_its_authors(photos):
    sweep, _ = prepare(
        settings=["simclr", "byol", "dino", "mae", "lejepa"], overrides=SMALL, data=photos
    )
    simclr, byol, dino, *_ = sweep.settings
    assert (
        sweep.preset == "images" and "projector" in simclr.trainer.shapes.variables["batch_stats"]
    )
    assert (
        simclr.trainer.splits
        and not byol.trainer.splits
        and byol.config.measure.copies == ("online",)
    )
    assert dino.optimizer.clip == 3 and dino.trainer.batch_shapes.crops.shape == (8, 2, 8, 8, 3)
    decay = dataclasses.replace(byol.optimizer, steps=100, ema_decay=(0.9, 1)).ema_decay_at(25)
    assert decay == pytest.approx(1 - 0.1 * (np.cos(np.pi / 4) + 1) / 2)


def test_an_untrained_cnn_has_its_batch_norm_set_on_the_images():
    encoder, images = (
        own_encoder("cnn", {"channels": (4, 8), "strides": (2, 2)}, (16, 16, 3)),
        np.float32(IMAGES),
    )
    variables = calibrated(encoder, jax.jit(encoder.init)(jax.random.key(0), images), images)
    tokens = np.asarray(encoder.apply(variables, images))
    np.testing.assert_allclose([tokens.mean((0, 1)), tokens.std((0, 1)) - 1], 0, atol=1e-2)


@pytest.mark.slow
def test_a_folder_goes_in_and_a_report_comes_out(photos, tmp_path):
    rows = jr.run(tmp_path / "s", data=photos, settings=["ijepa"], seeds=[1], overrides=SMALL)
    assert (
        rows.query("setting == 'untrained' and metric == 'accuracy'").low > 0.88
    ).all()  # 30 of 30.
    figures = {path.stem for path in (tmp_path / "s/figures").glob("*.png")}
    assert {"views_ijepa", "neighbours_ijepa"} <= figures
    (pictures,) = map(np.load, (tmp_path / "s/settings/ijepa").glob("pictures*"))
    assert pictures["components"].shape == (6, 4, 4, 3) and set(pictures["roles"].flat) >= {1, 2}
    bright = pictures["neighbours"].mean((2, 3, 4)) > 128
    assert (bright == bright[:, :1]).all()
    jr.probe(tmp_path / "s/settings/ijepa/seed1", data=photos, pictures=tmp_path / "p.png")
    assert Image.open(tmp_path / "p.png").width > 500


@pytest.mark.slow
def test_images_with_no_labels_train_audit_and_export(tmp_path, command):
    folder = save(tmp_path / "photos", (f"{i}.png" for i in range(90)))
    flags = "--config.train.steps=2", "--config.encoder=cnn", "--settings=byol", "--seeds=1"
    assert "The latest audits" in command(
        "run", f"--data={folder}", f"--workdir={tmp_path}/s", *flags
    )
    file = jr.export_encoder(tmp_path / "s/settings/byol/seed1", tmp_path / "e.safetensors")
    assert jr.load_encoder(file)(IMAGES[:2]).shape == (2, 4, 256)
