"""One small labelled set, written in each layout and pixel format, reads back as it was."""

import io
import json
import os
import zipfile

import h5py
import imagecodecs
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
import torch
from PIL import Image

import jepa_readability as jr
from jepa_readability.audit import audit, load
from jepa_readability.formats import read_columns
from tests.data.test_image_files import encoded, save

COUNT = 60
KIND = np.array(["cat", "dog"])[np.arange(COUNT) % 2]
TESTS = np.arange(COUNT) >= 40
SIDE = np.where(TESTS, "test", "train")


def pixels(seed=0, bands=3, dtype="u1"):
    shape, rng = (COUNT, 8, 8, bands), np.random.default_rng(seed)
    return (
        rng.random(shape) if dtype == "f4" else rng.integers(np.iinfo(dtype).max, size=shape)
    ).astype(dtype)


IMAGES = pixels()


def tiff(image, **options):
    options = {"photometric": "minisblack", "planarconfig": "contig"} | options
    tifffile.imwrite(file := io.BytesIO(), image, **options)
    return file.getvalue()


def pages(image):
    first, *rest = (Image.fromarray(band) for band in np.moveaxis(image, -1, 0))
    return encoded(first, "tiff", save_all=True, append_images=rest)


FORMATS = {
    "png": (".png", 3, "u1", encoded),
    "grey bmp": (".bmp", 1, "u1", lambda x: encoded(x[..., 0], "bmp")),
    "webp": (".webp", 3, "u1", lambda x: encoded(x, "webp", lossless=True)),
    "ppm": (".ppm", 3, "u1", lambda x: encoded(x, "ppm")),
    "jp2": (".jp2", 3, "u1", lambda x: encoded(x, "jpeg2000")),
    "deep jp2": (".jp2", 3, "u2", lambda x: imagecodecs.jpeg2k_encode(x, level=0)),
    "deep grey png": (".png", 1, "u2", lambda x: encoded(x[..., 0])),
    "deep png": (".png", 3, "u2", imagecodecs.png_encode),
    "png with a fourth band": (".png", 4, "u1", encoded),
    "tiff": (".tif", 3, "u1", lambda x: encoded(x, "tiff")),
    "deep tiff": (".tif", 3, "u2", lambda x: tiff(x, photometric="rgb", compression="lzw")),
    "band tagged as alpha": (".tif", 4, "u1", lambda x: encoded(x, "tiff")),
    "big tiff": (
        ".tif",
        3,
        "u1",
        lambda x: tiff(x, photometric="rgb", bigtiff=True, byteorder=">"),
    ),
    "13 bands": (".tif", 13, "u2", tiff),
    "planes": (".tif", 4, "i2", lambda x: tiff(np.moveaxis(x, -1, 0), planarconfig="separate")),
    "floats": (".tif", 2, "f4", tiff),
    "pages": (".tif", 3, "u1", pages),
}


def in_folders(pattern, train="train", test="test"):
    def write(root, files, suffix):
        sides = np.where(TESTS, test, train)
        names = (
            pattern.format(s=s, k=k, n=n) + suffix
            for n, (s, k) in enumerate(zip(sides, KIND, strict=True))
        )
        return save(root, names, files)

    return write


def with_table(name, ids):
    def write(root, files, suffix):
        in_folders("images/{n:03}")(root, files, suffix)
        names = [ids.format(n=n, suffix=suffix) for n in range(COUNT)]
        table = pd.DataFrame({"label": KIND, "picture": names, "split": SIDE})[::-1]
        if name.endswith("jsonl"):
            table.to_json(root / name, orient="records", lines=True)
        else:
            table.to_csv(root / name, index=False)
        return root

    return write


def zipped(prefix):
    def write(root, files, suffix):
        with zipfile.ZipFile(path := root.with_suffix(".zip"), "w") as archive:
            for n, content in enumerate(files):
                archive.writestr(f"{prefix}{SIDE[n]}/{KIND[n]}/{n}{suffix}", content)
        return path

    return write


def parquet(root, files, _, config="data"):
    about = {"info": {"features": {"label": {"names": ["dog", "cat"], "_type": "ClassLabel"}}}}
    columns = {"image": [{"bytes": x, "path": ""} for x in files], "label": (KIND == "cat") * 1}
    table = pa.table(columns, metadata={"huggingface": json.dumps(about)})
    (root / config).mkdir(parents=True)
    for n, name in enumerate(
        ["train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001"]
    ):
        pq.write_table(table[20 * n : 20 * n + 20], root / config / f"{name}.parquet")
    return save(root, ["banner.png"])


LAYOUTS = {
    "plain": in_folders("{s}/{k}/{n}"),
    "sets": in_folders("{s}/{k}/{n}", "training_set", "test_set"),
    "seg": in_folders("{s}/{s}/{k}/{n}", "seg_train", "seg_test"),
    "eval": in_folders("data/{s}/{k}/{n}", "Train", "eval"),
    "camel": in_folders("{s}/{k}/{n}", "TrainImages", "val2017"),
    "class first": in_folders("{k}/{s}/{n}"),
    "wrapped unevenly": in_folders("{s}/{k}/images/{n}", "train/train", "test"),
    "metadata": with_table("metadata.csv", "images/{n:03}{suffix}"),
    "lines": with_table("metadata.jsonl", "images/{n:03}{suffix}"),
    "stems": with_table("labels.csv", "{n:03}"),
    "zip": zipped(""),
    "zip from here": zipped("./"),
    "zip from above": zipped("../set/"),
    "parquet": parquet,
}


def written(tmp_path, layout="plain", form="png", seed=0):
    suffix, bands, dtype, encode = FORMATS[form]
    images = pixels(seed, bands, dtype)
    return LAYOUTS[layout](tmp_path / "set", [bytes(encode(x)) for x in images], suffix), images


def assert_whole(data, images):
    found = data.images[:]
    assert found.dtype == images.dtype and found.shape == images.shape
    rows = np.array([np.flatnonzero((image == images).all((1, 2, 3)))[0] for image in found])
    ((name, codes),) = data.factors.items()
    assert sorted(rows) == list(range(COUNT)) and (data.classes[name][codes] == KIND[rows]).all()
    assert sorted(rows[data.splits.test]) == np.flatnonzero(TESTS).tolist()


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_set_reads_back_whole(tmp_path, layout, form):
    path, images = written(tmp_path, layout, form, seed=len(layout + form))
    assert_whole(jr.read(path), images)


def rename(suffix):
    return lambda file: file.rename(file.with_suffix(suffix))


def dangle(file):
    file.unlink()
    file.symlink_to("gone")


DAMAGES = {
    "cut off": lambda file: file.write_bytes(file.read_bytes()[:60]),
    "empty": lambda file: file.write_bytes(b""),
    "dangling": dangle,
    "hidden": lambda file: file.rename(file.with_name(f".{file.name}")),
    "odd suffix": rename(".part"),
    "no suffix": rename(""),
    "other depth": lambda file: file.write_bytes(encoded(pixels(1, 1, "u2")[0, ..., 0])),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("layout", [x for x in LAYOUTS if "zip" not in x])
def test_damage_to_any_one_file_is_counted_or_refused(tmp_path, layout, damage):
    rng = np.random.default_rng(len(layout + damage))
    path, images = written(tmp_path, layout, rng.choice(["png", "13 bands", "deep png"]))
    files = sorted(x for x in path.rglob("*") if x.is_file() and x.name != "banner.png")
    DAMAGES[damage](file := files[rng.integers(len(files))])
    try:
        data = jr.read(path)
    except jr.InputError:
        return
    if (
        f"{file.parent.name}/" not in str(data).replace("banner.png", "")
        and file.stem not in str(data).partition("Warning")[2]
    ):
        assert_whole(data, images)


def test_folders_with_the_same_classes_are_refused_until_the_user_says(tmp_path):
    path = in_folders("{s}/{k}/{n}", "A", "B")(tmp_path, IMAGES, ".png")
    with pytest.raises(jr.InputError, match=r"same folders.*`folders=\['A=train', 'B=test'\]`"):
        jr.read(path)
    assert_whole(jr.read(path, folders={"A": "train", "B": "test"}), IMAGES)
    assert list(jr.read(path, folders=["site", "pet"]).factors) == ["site", "pet"]


@pytest.mark.parametrize(
    ("pattern", "other", "folder"),
    [
        ("images/{k}/{n}", "masks/{k}/{n}", "masks"),
        ("{k}/images/{n}", "{k}/masks/{n}", "masks"),
        ("set/{k}/{n}", "set/set/{k}/{n}", "set"),
    ],
)
def test_masks_and_copies_are_refused_until_they_are_left_out(tmp_path, pattern, other, folder):
    in_folders(other)(in_folders(pattern)(tmp_path, IMAGES, ".png"), IMAGES // 128, ".png")
    with pytest.raises(jr.InputError, match=f"{folder}=none"):
        jr.read(tmp_path)
    data = jr.read(tmp_path, folders={folder: "none"})
    assert len(data) == COUNT and data.classes["label"].tolist() == ["cat", "dog"]


@pytest.mark.parametrize("pattern", ["images/{n}", "{k}/{n}"])
def test_the_names_of_tables_give_the_split(tmp_path, pattern):
    in_folders(pattern)(tmp_path, IMAGES, ".png")
    for side in ("train", "test"):
        lines = (
            f"{pattern.format(k=KIND[n], n=n)}.png {n % 2}\n" for n in np.flatnonzero(side == SIDE)
        )
        (tmp_path / f"{side}.txt").write_text("".join(lines))
    data = jr.read(tmp_path)
    rows = np.array([np.flatnonzero((x == IMAGES).all((1, 2, 3)))[0] for x in data.images[:]])
    assert (data.factors["label"] == rows % 2).all() and TESTS[rows[data.splits.test]].sum() == 20


def test_training_rows_of_one_class_are_refused(tmp_path):
    names = (f"{SIDE[n]}/{KIND[n] if TESTS[n] else 'cat'}/{n}.png" for n in range(COUNT))
    with pytest.raises(jr.InputError, match="only one class of label"):
        jr.read(save(tmp_path, names, IMAGES))


def test_a_train_and_a_test_tube_are_classes(tmp_path):
    names = (f"{('bullet_train', 'test_tube', 'cat')[n % 3]}/{n}.png" for n in range(COUNT))
    assert len(jr.read(save(tmp_path, names, IMAGES)).classes["label"]) == 3


@pytest.mark.parametrize("flat", ["val/images", "test/unknown"])
def test_held_out_images_with_no_class_are_counted_and_not_scored(tmp_path, flat):
    names = [
        f"{flat}/{n}.png" if TESTS[n] else f"train/{KIND[n]}/images/{n}.png" for n in range(COUNT)
    ]
    data = jr.read(save(tmp_path, names, IMAGES))
    assert (data.factors["label"][np.concatenate(data.splits)] >= 0).sum() == 40
    assert "as in no split, 20 of the rows" in str(data)
    lines = (f"{n}.png\t{KIND[n]}\t0\t{n}\n" for n in np.flatnonzero(TESTS))
    (tmp_path / flat).with_name("annotations.txt").write_text("".join(lines))
    assert_whole(jr.read(tmp_path), IMAGES)


def test_a_test_set_that_shares_no_class_is_refused(tmp_path):
    names = (f"{SIDE[n]}/{KIND[n]}{'s' * int(TESTS[n])}/{n}.png" for n in range(COUNT))
    with pytest.raises(jr.InputError, match="No held-out class of label"):
        jr.read(save(tmp_path, names, IMAGES))


def test_a_contest_s_table_is_joined_by_stem(tmp_path, command):
    path = save(tmp_path / "set", (f"{SIDE[n]}/{n % 40}.png" for n in range(COUNT)), IMAGES)
    table = pd.DataFrame({"id": range(40), "pet": KIND[:40]})
    table.to_csv(path / "trainLabels.csv", index=False)
    table[:20].to_csv(path / "sample_submission.csv", index=False)
    data = jr.read(path)
    used = np.concatenate(data.splits)
    rows = [np.flatnonzero((x == IMAGES).all((1, 2, 3)))[0] for x in data.images[used]]
    assert len(used) == 40 and (data.classes["pet"][data.factors["pet"][used]] == KIND[rows]).all()
    table.assign(age=np.arange(40) / 3).to_csv(own := tmp_path / "own.csv", index=False)
    assert list(jr.read(path, factors=own).factors) == ["pet", "age"]
    found = command("probe", f"--data={path}", "--encoder=raw", f"--factors={own}:age", "--json")
    assert list(json.loads(found)["scores"]) == ["age"]


def test_arrays_of_each_split_are_joined(tmp_path):
    parts = {"train": slice(30), "val": slice(30, 40), "test": slice(40, None)}
    arrays = {f"{k}_images": IMAGES[x] for k, x in parts.items()}
    np.savez(
        tmp_path / "a.npz", **arrays, **{f"{k}_labels": KIND[x, None] for k, x in parts.items()}
    )
    assert_whole(data := jr.read(tmp_path / "a.npz"), IMAGES)
    assert sorted(data.splits.validation) == list(range(30, 40))

    (folder := tmp_path / "features").mkdir()
    x, y = IMAGES.reshape(COUNT, -1) / 255, np.arange(COUNT) % 2
    for side, rows in (("train", ~TESTS), ("test", TESTS)):
        torch.save(torch.tensor(x[rows]), folder / f"{side}feat.pth")
        torch.save(torch.tensor(y[rows]), folder / f"{side}labels.pth")
    expected = jr.score(x, y, split=SIDE).table.score[0]
    assert jr.probe(embeddings=folder, factors=folder).score[0] == expected
    assert audit(**load(folder, label="labels"))["probe"]["accuracy"] == expected


@pytest.mark.parametrize("form", ["jfif", "avif"])
def test_an_image_is_known_by_its_content(tmp_path, form):
    other = [encoded(x, {"jfif": "jpeg"}.get(form, form)) for x in IMAGES[:30]]
    save(
        save(tmp_path, (f"a/{n}.{form}" for n in range(30)), other),
        (f"b/{n}.png" for n in range(30)),
    )
    assert np.bincount(jr.read(tmp_path).factors["label"]).tolist() == [30, 30]
    with pytest.raises(jr.InputError, match=r"\.heic files, such as c/0"):
        jr.read(save(tmp_path, ["c/0.heic"], [b"ftypheic"]))


def test_a_loop_and_a_study_inside_the_data_are_left_out(tmp_path):
    path, images = written(tmp_path)
    (path / "train/cat/loop").symlink_to(path)
    (path / "a_link").symlink_to(path / "train")
    options = {"settings": ["raw"], "overrides": {"measure.probes": ["knn"]}}
    jr.run(path / "study", data=path, **options)
    jr.run(path / "study", data=path, **options)
    assert_whole(data := jr.read(path), images)
    assert (
        "holds a study" in str(data) and "read already" in (path / "study/report.html").read_text()
    )


def test_parquet_sets_are_whole_and_apart(tmp_path):
    path, _ = written(tmp_path, "parquet")
    (path / "data/train-00001-of-00002.parquet").unlink()
    with pytest.raises(jr.InputError, match="is one of 2"):
        jr.read(path)
    parquet(path, [encoded(x) for x in IMAGES], "", "other")
    with pytest.raises(jr.InputError, match="each hold a set of their own"):
        jr.read(path)


def test_faulty_cells_are_named_and_ids_stay_apart(tmp_path):
    rows = "".join(f"img{n}.png;{n},5\n" for n in range(1, 40))
    for first, cause in (
        ("#DIV/0!", "'#DIV/0!' in row 1"),
        ("1 118,6", "'1 118,6' in row 1"),
        ("oops", "'oops'"),
    ):
        (tmp_path / "a.csv").write_text(f"file;weight\nimg0.png;{first}\n{rows}")
        with pytest.raises(jr.InputError, match=cause):
            jr.probe(embeddings=IMAGES[:40, 0, :, 0], factors=tmp_path / "a.csv")
    (tmp_path / "a.csv").write_text("a,b\n" + "01,01\n1,02\n001,03\n" * 3)
    columns = read_columns(tmp_path / "a.csv")
    assert columns["a"][:3].tolist() == ["01", "1", "001"] and columns["b"][:3].tolist() == [
        1,
        2,
        3,
    ]

    path = save(tmp_path / "set", (f"{n}.png" for n in range(COUNT)), IMAGES)
    lines = ({"file_name": f"{n}.png", "code": "0" * (n % 3) + "1"} for n in range(COUNT))
    (path / "metadata.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert jr.read(path).classes["code"].tolist() == ["001", "01", "1"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_text_that_is_not_utf_8_is_named(tmp_path, encoding):
    path, _ = written(tmp_path, "zip")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("metadata.csv", "file_name,pet\n0.png,café\n".encode(encoding))
    with pytest.raises(jr.InputError, match=r"set.zip/metadata.csv is not UTF-8 text. Save it as"):
        jr.read(path)
    with pytest.raises(jr.InputError, match=r"caf\\udce9.* is not UTF-8. Rename"):
        jr.read(save(tmp_path / "other", [os.fsdecode(b"caf\xe9/0.png")]))


def test_anndata_is_read_with_its_categories(tmp_path):
    with h5py.File(file := tmp_path / "a.h5ad", "w") as root:
        root["obsm/X_pca"] = IMAGES[:, 0, :, 0] + 999.0 * (KIND == "cat")[:, None]
        root["obs/_index"] = [f"cell{n}" for n in range(COUNT)]
        root["obs/kind/categories"], root["obs/kind/codes"] = (
            ["cat", "dog"],
            np.r_[-1, 1:COUNT] % 2 - (np.arange(COUNT) == 0) * 2,
        )
    assert read_columns(f"{file}:obs/kind")["obs/kind"].tolist() == ["", *KIND[1:]]
    assert jr.probe(embeddings=f"{file}:obsm/X_pca", factors=f"{file}:obs/kind").score[0] == 1


@pytest.mark.parametrize("form", ["deep grey png", "floats"])
def test_one_file_of_8_bits_among_deep_ones_is_named(tmp_path, form):
    path, _ = written(tmp_path, form=form)
    with pytest.raises(jr.InputError, match=r"odd\.png is 8-bit"):
        jr.read(save(path, ["train/cat/odd.png"]))


def test_white_glyphs_keep_their_shapes_and_frames_are_refused(tmp_path):
    glyphs = np.full((COUNT, 8, 8, 4), 255, "u1")
    glyphs[..., 3] *= IMAGES[..., 0] > 128
    data = jr.read(save(tmp_path, (f"{n:02}.png" for n in range(COUNT)), glyphs))
    np.testing.assert_array_equal(data.images[:][..., 0], glyphs[..., 3])
    frames = encoded(IMAGES[0], "gif", save_all=True, append_images=[Image.fromarray(IMAGES[1])])
    with pytest.raises(jr.InputError, match="several frames"):
        jr.read(save(tmp_path, ["a.gif"], [frames]))


@pytest.mark.parametrize(("height", "width", "shape"), [(30, 90, (30, 92)), (64, 1200, (55, 1024))])
def test_oblong_images_keep_their_proportions(tmp_path, height, width, shape):
    images = [np.zeros((height, width + n % 5), "u1") for n in range(30)]
    for n, image in enumerate(images):
        image[:, : width // 10] = 100 + n
    data = jr.read(save(tmp_path, (f"{n:02}.png" for n in range(30)), images))
    assert data.image_shape[:2] == shape and data.images[:][:, 9, 3, 0].tolist() == list(
        range(100, 130)
    )


def test_one_pixel_does_not_move_the_range():
    images = pixels(dtype="f4")
    assert jr.Dataset(images).usual_span == (images.min(), images.max())
    images[7, 0, 0, 0] = 70
    assert jr.Dataset(images).usual_span == pytest.approx((0, 1), abs=0.01)


def test_an_encoder_refuses_pixels_in_other_units(tmp_path):
    short = {"settings": ["simclr"], "seeds": [1], "train.steps": 2, "audit.every": 0}
    jr.run(tmp_path, data=IMAGES, config=short, stages=["train"])
    encoder = jr.load_encoder(tmp_path / "settings/simclr/seed1")
    assert encoder(IMAGES / 2).std() > 0 and len(encoder(np.zeros_like(IMAGES))) == COUNT
    for call in (encoder, lambda x: jr.evaluate(encoder, jr.Dataset(x, KIND))):
        with pytest.raises(jr.InputError, match="same units"):
            call(IMAGES / 255)
