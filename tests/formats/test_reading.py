import tracemalloc
import zipfile

import h5py
import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import torch

from jepa_readability import InputError
from jepa_readability.formats import read_columns, read_matrix
from jepa_readability.graph.papers.text import read_features

X = np.random.default_rng(0).standard_normal((30, 12), np.float32)
Y = np.arange(30) % 3


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shards").mkdir()


def same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("name", ["a.pt", "a.pth", "a.pth.tar"])
@pytest.mark.parametrize("zipped", [True, False])
def test_a_tensor_with_gradients(name, zipped):
    torch.save(torch.tensor(X, requires_grad=True), name, _use_new_zipfile_serialization=zipped)
    same(read_matrix(name), X)


def test_bfloat16_keeps_its_type():
    torch.save(torch.tensor(X).bfloat16().requires_grad_().T, "a.pt")
    same(read_matrix("a.pt"), X.astype(ml_dtypes.bfloat16).T)


def test_a_tensor_saved_on_a_gpu(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
        torch.save(torch.tensor(X), "a.pt")
    with zipfile.ZipFile("a.pt") as archive:
        assert b"cuda:3" in archive.read("a/data.pkl")
    same(read_matrix("a.pt"), X)


def test_nested_dicts_with_one_plausible_matrix(warned):
    tokens = torch.ones(30, 5, dtype=torch.long)
    inner = {"z": torch.tensor(X), "ids": tokens, "y": Y.tolist(), "names": list("abc" * 10)}
    torch.save({"epoch": 3, "val": inner}, "a.pt")
    same(read_matrix("a.pt"), X)
    assert "Using val/z (30 × 12) of a.pt" in " ".join(warned)
    columns = read_columns("a.pt:val/y,val/names")
    same(columns["val/y"], Y)
    same(columns["val/names"], np.array(list("abc" * 10)))


@pytest.mark.parametrize(
    "saved, message",
    [
        ({"x": X}, r"pickled numpy.*torch\.as_tensor"),
        (torch.eye(3).to_sparse(), "Save a dense tensor"),
        (torch.eye(3).to(torch.float8_e4m3fn), "16 bits or more"),
        ([torch.eye(3)] * 2, r"more than one plausible matrix. It holds 0, 1\."),
        ({"epoch": 1}, "no plausible matrix"),
    ],
)
def test_pytorch_files_that_are_refused(saved, message):
    torch.save(saved, "a.pt")
    with pytest.raises(InputError, match=message):
        read_matrix("a.pt")


def test_hdf5_groups_strings_and_compounds():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("train/last/z", data=X, compression="gzip")
        file["test/z"] = -X
        file["names"] = ["é", "b"] * 15
        file["table"] = np.rec.fromarrays([Y, Y / 2], names="kind,size")
    same(read_matrix("a.h5:train/last/z"), X)
    same(read_matrix("a.h5:/test/z"), -X)
    with pytest.raises(InputError, match=r"test/z, train/last/z\. Choose with `x='a\.h5:KEY'`"):
        read_matrix("a.h5", "x")
    columns = read_columns("a.h5:names,table/size")
    assert columns["names"].tolist() == ["é", "b"] * 15
    same(columns["table/size"], Y / 2)


def test_hdf5_rows_of_variable_length():
    with h5py.File("a.h5", "w") as file:
        rows = file.create_dataset("z", (30,), h5py.vlen_dtype(np.float32))
        for index, row in enumerate(X):
            rows[index] = row
    same(read_matrix("a.h5"), X)
    with h5py.File("a.h5", "r+") as file:
        file["z"][6] = X[6, :5]
    with pytest.raises(InputError, match="row 7 of z: 5 numbers"):
        read_matrix("a.h5")


@pytest.mark.parametrize("name", ["a.pt", "a.h5", "a.parquet"])
def test_a_truncated_file_is_named(tmp_path, name):
    torch.save(torch.tensor(X), "a.pt")
    pd.DataFrame({"z": list(X)}).to_parquet("a.parquet")
    with h5py.File("a.h5", "w") as file:
        file["z"] = X
    whole = (tmp_path / name).read_bytes()
    for length in range(1, len(whole), 301):
        (tmp_path / name).write_bytes(whole[:length])
        with pytest.raises(InputError, match=f"{name}.*cut off") as caught:
            read_matrix(name)
        assert "\n" not in str(caught.value)


SAVERS = {
    "npy": np.save,
    "npz": lambda name, x: np.savez(name, z=x),
    "pt": lambda name, x: torch.save({"z": torch.tensor(x)}, name),
    "parquet": lambda name, x: pd.DataFrame({"z": list(x)}).to_parquet(name),
    "csv": lambda name, x: pd.DataFrame(x).to_csv(name),
}


@pytest.mark.parametrize("suffix", SAVERS)
def test_shards_join_in_natural_order(tmp_path, warned, suffix):
    for index, part in enumerate(np.split(X, [*range(2, 24, 2), 29])):  # The last has one row.
        SAVERS[suffix](f"shards/part{index}.{suffix}", part)
    for stray in ("_SUCCESS", f"._part0.{suffix}", "README.md"):
        (tmp_path / "shards" / stray).write_text("no shard")
    same(read_matrix("shards"), X)
    assert f"from part0.{suffix} to part12.{suffix}" in " ".join(warned)


def test_a_folder_with_two_series():
    for rank in range(3):
        np.save(f"shards/rank{rank}_features", X[10 * rank :][:10])
        np.save(f"shards/rank{rank}_labels", Y[10 * rank :][:10])
    same(read_matrix("shards"), X)
    same(read_columns("shards", beside="shards")["rank_labels"], Y)


def test_hashes_do_not_tell_series_apart():
    for index, digest in enumerate(["f3a9c1d2e4b5a6c7", "0b1c2d3e4f5a6b7c"]):
        np.save(f"shards/train-0000{index}-of-00002-{digest}", np.split(X, 2)[index])
    same(read_matrix("shards"), X)


def test_shards_of_two_precisions_lose_nothing():
    np.save("shards/0", X[:9].astype(np.float16))
    np.save("shards/1", X[9:])
    same(read_matrix("shards"), np.concatenate([X[:9].astype(np.float16), X[9:]]))


@pytest.mark.parametrize(
    "shards, message",
    [
        ({"0": {"z": X}, "1": {"z": X[:, :5]}}, r"1\.npz, z has shape \(30, 5\)"),
        ({"0": {"z": X}, "1": {"y": Y}}, r"1\.npz lacks z"),
        ({"0-of-3": {"z": X}, "1-of-3": {"z": X}}, "has 2 shards.*one of 3"),
        ({"train": {"z": X}, "test": {"z": X}}, "test/z, train/z"),
        ({}, "holds no file"),
    ],
)
def test_shards_that_do_not_fit(shards, message):
    for name, arrays in shards.items():
        np.savez(f"shards/{name}", **arrays)
    with pytest.raises(InputError, match=message):
        read_matrix("shards")


def test_shards_are_never_all_held_twice():
    part = np.ones((2000, 128), np.float32)
    for index in range(10):
        np.savez(f"shards/{index}", z=part)
    tracemalloc.start()
    whole = read_matrix("shards")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert whole.nbytes == 10 * part.nbytes < peak < 1.3 * whole.nbytes


def test_columns_leave_out_the_embeddings_and_other_lengths(warned):
    np.savez("a.npz", z=X, kind=Y, place=X[:, :2], names=["a", "b"], metadata=np.array({}))
    assert list(read_columns("a.npz", 30, beside="a.npz:z")) == ["kind", "place"]
    assert "Not used from a.npz: names" in " ".join(warned)
    with pytest.raises(InputError, match=r"names in a\.npz has 2 rows, not 30"):
        read_columns("a.npz:kind,names")


def test_a_graphs_features_may_be_a_folder_of_mixed_formats():
    np.save("shards/paper", X[:2])
    torch.save(torch.tensor(X[2:5]), "shards/claim.pt")
    features = read_features("shards", {"paper": "ab", "claim": "abc"})
    np.testing.assert_equal(features, {"paper": X[:2], "claim": X[2:5]})


def test_an_unnamed_column_takes_its_files_name():
    np.save("kind", Y)
    same(read_columns("kind.npy")["kind"], Y)


def test_colons_in_paths_and_keys():
    np.savez("12:30.npz", **{"z:0": X, "z:1": -X})
    same(read_matrix("12:30.npz:z:1"), -X)


@pytest.mark.parametrize("name", ["a.bin", "a.csv", "a"])
def test_numpy_files_may_have_any_name(tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        np.save(file, X)
    same(read_matrix(name), X)


def test_a_file_for_each_image(warned):
    for index, row in enumerate(X):
        np.save(f"shards/image{index}", row)
    same(read_matrix("shards"), X)
    assert "The first has shape (12,), and the whole (30, 12)" in " ".join(warned)


def test_batches_of_a_float_factor_are_not_stacked():
    for index, part in enumerate(np.split(X, 3)):
        np.save(f"shards/age{index}", part[:, 0])
    same(read_columns("shards", 30)["shards"], X[:, 0])
    np.save("shards/z", X)
    same(read_columns("shards:age")["age"], X[:, 0])


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("rows", [30, None])
def test_shards_of_one_column(header, rows):
    pets = np.array(["cat", "dog", "eel"])[Y]
    for index, part in enumerate(np.split(pets, 2)):
        pd.DataFrame({"pet": part}).to_csv(f"shards/{index}.csv", index=False, header=header)
    (found,) = read_columns("shards", rows).values()
    same(found, pets)


def test_lists_of_tensors():
    torch.save({"z": list(torch.tensor(X)), "y": list(torch.tensor(Y))}, "a.pt")
    same(read_matrix("a.pt"), X)
    same(read_columns("a.pt:y")["y"], Y)
    torch.save(list(torch.tensor(X).split(8)), "batches.pt")
    with pytest.raises(InputError, match=r"torch\.cat"):
        read_matrix("batches.pt")
