"""Files that could be read wrongly without anyone noticing."""

import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pytest

from jepa_readability import InputError, probe
from jepa_readability.audit import audit, load
from jepa_readability.formats import read_columns, read_matrix
from jepa_readability.runtime.files import write_text

X = np.random.default_rng(0).normal(3, 1, (300, 12)).round(4).astype(np.float32)
NAMES = [f"dim_{i}" for i in range(12)]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("features_0 features_2 features_3 labels_0 labels_1 labels_2", "not numbered alike"),
        ("features_0 features_1 features_3", "no shard 2"),
        ("features_2 features_3", "no shard 0"),
        ("features_0a1b2c3d features_ffee0a1b", "give no order"),
    ],
)
def test_shards_that_cannot_be_paired_are_refused(tmp_path, names, cause):
    (folder := tmp_path / "shards").mkdir()
    for name in names.split():
        np.save(folder / name, X if "features" in name else np.arange(300) % 2)
    np.save(tmp_path / "y.npy", np.arange(600) % 2)
    with pytest.raises(InputError, match=cause):
        load(folder, label=tmp_path / "y.npy")


@pytest.mark.parametrize("word", ["layer", "z_epoch_", "seed"])
def test_a_number_that_counts_something_else_makes_no_shards(tmp_path, word):
    np.save(tmp_path / f"{word}1", X)
    np.save(tmp_path / f"{word}2", X[:, :1] @ X[:1])
    with pytest.raises(InputError, match=f"{word}1, {word}2"):
        load(tmp_path)
    assert audit(**load(f"{tmp_path}:{word}2"))["collapse"] == ["dimensional"]


@pytest.mark.parametrize("shape", [(64, 7, 7), (7, 7, 64), (64, 7, 9)])
def test_one_map_in_each_file_is_no_batch(tmp_path, shape):
    for i in range(40):
        np.save(tmp_path / f"{i}", np.ones(shape))
    with pytest.raises(InputError, match="one image's map"):
        load(tmp_path)


@pytest.mark.parametrize("flip", [1, -1])
def test_a_mask_that_is_true_on_padding_is_refused(tmp_path, flip):
    real = (np.arange(6) <= np.arange(50)[:, None] % 6)[:, ::flip]
    np.savez(tmp_path / "a.npz", x=X.reshape(50, 6, 12) * real[..., None], mask=~real)
    with pytest.raises(InputError, match=r"true on padding.*`mask='mask'`"):
        load(tmp_path / "a.npz")
    np.savez(tmp_path / "a.npz", x=X.reshape(50, 6, 12) * real[..., None], mask=real)
    assert audit(**load(tmp_path / "a.npz"))["rows"] == real.sum()


@pytest.mark.parametrize("change", ["total", "sums", "mean", "units", "two headers", "parquet"])
def test_rows_that_are_no_data_are_left_out(tmp_path, change):
    frame, file = pd.DataFrame(X, [f"r{i}" for i in range(300)], NAMES), tmp_path / "a.csv"
    if change in ("total", "sums", "parquet", "mean"):
        frame.loc["Mean" if change == "mean" else "Total"] = (
            X.mean(0) if change == "mean" else X.sum(0)
        )
    first, *rest = frame.to_csv(index=change != "sums").splitlines(True)
    heads = {"units": [first, ",mV" * 12 + "\n"], "two headers": [",embedding" * 12 + "\n", first]}
    file.write_text("".join([*heads.get(change, [first]), *rest]))
    if change == "parquet":
        frame.to_parquet(file := tmp_path / "a.parquet")
    np.testing.assert_array_equal(read_matrix(file), X)


@pytest.mark.parametrize(("name", "head", "end"), [("a.txt", "", ""), ("a.vec", "300 12\n", " ")])
def test_word_vectors(tmp_path, name, head, end):
    words = ["the", ",", '"', "#", "1990", "nan", "a;b", *(f"w{i}" for i in range(292)), "total"]
    lines = (f"{word} {' '.join(map(str, row))}{end}\n" for word, row in zip(words, X, strict=True))
    (tmp_path / name).write_text(head + "".join(lines))
    np.testing.assert_array_equal(read_matrix(tmp_path / name), X)


def test_hdf5_links_are_followed_and_lost_sources_refused(tmp_path):
    with h5py.File(tmp_path / "source.h5", "w") as file:
        file["x"] = X
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[:] = h5py.VirtualSource("source.h5", "x", X.shape)
    with h5py.File(tmp_path / "links.h5", "w") as file:
        file["outer"], file["soft"] = h5py.ExternalLink("source.h5", "x"), h5py.SoftLink("/outer")
        file["loop"] = h5py.SoftLink("/")
    with h5py.File(tmp_path / "virtual.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    sources = [f"{tmp_path}/{name}" for name in ("links.h5:outer", "links.h5:soft", "virtual.h5")]
    for source in sources:
        np.testing.assert_array_equal(read_matrix(source), X)
    (tmp_path / "source.h5").unlink()
    for source in sources:
        with pytest.raises(InputError, match="is gone"):
            read_matrix(source)


def test_hdf5_filters_are_loaded_or_named(tmp_path, monkeypatch):
    write = "import h5py, hdf5plugin; h5py.File('a.h5', 'w')"
    write += ".create_dataset('x', data=[[1., 2]] * 99, **hdf5plugin.Blosc())"
    subprocess.run([sys.executable, "-c", write], cwd=tmp_path, check=True)
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"blosc.*hdf5plugin"):
        patch.setitem(sys.modules, "hdf5plugin", None)
        read_matrix(tmp_path / "a.h5")
    assert read_matrix(tmp_path / "a.h5").tolist() == [[1, 2]] * 99


@pytest.mark.parametrize("shape", [(30_000_000, 64), (1000, 10_000), (10**7, 1000, 1000)])
def test_an_array_past_the_limits_is_refused_from_its_shape(tmp_path, monkeypatch, shape):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", shape, "f4", chunks=True)
    monkeypatch.delattr(h5py.Dataset, "__getitem__")
    with pytest.raises(InputError, match=r"limit|over 20,000,000 rows"):
        load(tmp_path / "a.h5")


def test_one_long_text_does_not_widen_every_row(tmp_path):
    pd.DataFrame({"note": ["x" * 20_000, *"ab" * 149, "c"], "y": X[:, 0]}).to_parquet(
        tmp_path / "a.parquet"
    )
    assert read_columns(f"{tmp_path}/a.parquet:note")["note"].nbytes <= 300 * 1024


def test_a_killed_writer_leaves_nothing_once_another_has_run(tmp_path):
    code = "import os, pathlib; from jepa_readability.runtime.files import replacing\n"
    code += f"with replacing(pathlib.Path({str(tmp_path / 'a.npz')!r})): os._exit(9)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 9 and any(tmp_path.iterdir())
    write_text(tmp_path / "a.npz", "whole")
    assert [path.name for path in tmp_path.iterdir()] == ["a.npz"]


def test_images_that_were_saved_twice_are_refused(tmp_path):
    with (tmp_path / "a.npz").open("wb") as file:
        for _ in range(2):
            np.savez(file, images=X.reshape(100, 6, 6), y=np.arange(100) % 2)
    with pytest.raises(InputError, match="several saves"):
        probe("raw", data=tmp_path / "a.npz")


def test_bands_before_the_sides_are_channels(tmp_path):
    shapes = []

    def encode(images):
        shapes.append(images.shape[1:])
        return images.mean((1, 2))

    for shape in ((13, 32, 32), (32, 32, 13), (13, 20, 32)):
        np.savez(
            tmp_path / "a.npz", images=np.random.default_rng(0).random((60, *shape)), y=X[:60, 0]
        )
        if shape[1] == 20:
            with pytest.raises(InputError, match=r"data.channel_axis"):
                probe(encode, data=tmp_path / "a.npz")
        probe(
            encode,
            data=tmp_path / "a.npz",
            overrides={"data.channel_axis": 1} if shape[1] == 20 else {},
        )
    assert shapes == [(32, 32, 13), (32, 32, 13), (20, 32, 13)]


@pytest.mark.parametrize("mark", [-9999, -3.4e38, np.nan])
def test_pixels_with_no_data_are_refused_or_filled(tmp_path, mark):
    rng = np.random.default_rng(0)
    images = (rng.random((300, 1, 1)) + rng.random((300, 8, 8))) / 2
    holed = np.where(rng.random(images.shape) < 0.01, mark, images)
    np.savez(tmp_path / "a.npz", images=holed, y=images.mean((1, 2)))
    with pytest.raises(InputError, match=r"'data\.nodata': "):
        probe("raw", data=tmp_path / "a.npz")
    assert probe("raw", data=tmp_path / "a.npz", overrides={"data.nodata": mark}).score[0] > 0.99
