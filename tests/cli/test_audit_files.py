import json
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch

from jepa_readability import InputError
from jepa_readability.audit import audit, load
from jepa_readability.audit.inputs import make_embeddings
from jepa_readability.cli.main import main

X, OTHER = np.random.default_rng(0).standard_normal((2, 60, 8), np.float32)
PETS = np.array(["cat", "dog", "eel"])[np.arange(60) % 3]
HOT = (OTHER[:, :3] > 0).astype(int)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"features": torch.tensor(X), "label": PETS.tolist()}, "a.pt")
    with h5py.File("a.h5", "w") as file:
        file["val/z"], file["train/z"], file["val/pet"] = X, OTHER, PETS.astype("S")
    pd.DataFrame({"z": list(X), "pet": PETS}).to_parquet("a.parquet")
    pd.DataFrame({"z": X.tolist(), "label": PETS}).to_parquet("doubles.parquet")
    pd.DataFrame(X).assign(label=PETS).to_csv("a.csv")
    pd.DataFrame({"id": range(60), "pet": PETS}).to_csv("pets.csv", index=False)
    for folder in ("projector", "shards"):
        Path(folder).mkdir()
    np.savetxt("projector/tensors.tsv", X, delimiter="\t")
    Path("projector/metadata.tsv").write_text("\n".join(PETS))
    for index, rows in enumerate(np.split(np.arange(60), 12)):
        np.savez(f"shards/{index}", z=X[rows], label=PETS[rows])


@pytest.fixture(scope="module")
def expected():
    return audit(X, None, label=PETS)


@pytest.mark.parametrize(
    "words",
    [
        "a.pt",
        "a.h5:val/z --label=val/pet",
        "a.parquet --label=pet",
        "a.parquet --label=a.parquet:pet",
        "doubles.parquet",
        "a.csv",
        "--query=a.csv --label=pets.csv",
        "projector",
        "projector/tensors.tsv --label=projector/metadata.tsv",
        "shards",
    ],
)
def test_the_same_numbers_give_the_same_result(capsys, warned, expected, words):
    if "doubles" in words:  # Rows are normalised in their own precision, which rounds differently.
        expected = audit(X.astype(float), label=PETS)
    main(["audit", *words.split(), "--json"])
    assert json.loads(capsys.readouterr().out) == expected
    assert ("Not used" in " ".join(warned)) == ("a.h5" in words)  # It alone has a spare array.


def test_a_pair_in_one_table():
    sides = [pd.DataFrame(X).add_prefix("query_"), pd.DataFrame(OTHER).add_prefix("candidate_")]
    pd.concat(sides, axis=1).to_csv("pair.csv")
    np.testing.assert_equal(load("pair.csv"), {"query": X, "candidate": OTHER})


def test_a_pair_in_two_formats():
    arrays = load("a.csv", candidate="a.h5:train/z")
    np.testing.assert_equal(arrays, {"query": X, "candidate": OTHER, "label": PETS})


@pytest.mark.parametrize(
    "source", ["hot.csv", "hot.csv:a,b,c", "hot.parquet", "hot.parquet:tags", "hot.npy"]
)
def test_multi_hot_labels(source):
    pd.DataFrame(HOT, columns=list("abc")).to_csv("hot.csv")
    pd.DataFrame({"id": range(60), "tags": list(HOT.astype(float))}).to_parquet("hot.parquet")
    np.save("hot", HOT)
    np.testing.assert_array_equal(load("a.parquet", label=source)["label"], HOT)


def test_columns_that_only_share_a_roles_name(warned):
    pd.DataFrame({"query": PETS, "group": PETS, "z": list(X)}).to_parquet("texts.parquet")
    np.testing.assert_equal(load("texts.parquet"), {"query": X})
    assert "Not used from texts.parquet: query, group" in " ".join(warned)


def test_several_labels_are_listed():
    pd.DataFrame({"shape": np.arange(60) % 3, "hue": np.arange(60) % 5}).to_csv("two.csv")
    with pytest.raises(InputError, match=r"holds shape, hue\. Choose with `label='two\.csv:KEY'`"):
        load("a.parquet", label="two.csv")


def test_several_matrices_are_listed():
    np.savez("two.npz", first=X, second=OTHER)
    with pytest.raises(InputError, match=r"first, second\. Choose with `query='KEY'`"):
        load("two.npz")
    np.testing.assert_array_equal(load("a.h5")["query"], np.r_[OTHER, X])  # Those are splits.


@pytest.mark.parametrize("shape", [(6, 8, 5, 2), (3, 8, 2, 5, 2)])
def test_feature_maps_keep_their_shape(shape):
    torch.save({"maps": torch.tensor(X.reshape(shape))}, "maps.pt")
    np.testing.assert_array_equal(load("maps.pt")["query"], X.reshape(shape), strict=True)


def test_a_mask_is_taken_if_it_has_a_value_for_each_token(warned):
    tokens, mask = X.reshape(20, 3, 8), np.arange(3) <= np.arange(20)[:, None] % 3
    np.savez("padded", hidden=tokens, mask=mask)
    np.savez("named", hidden=tokens, attention_mask=mask)
    for arrays in (load("padded.npz"), load("named.npz"), load("named.npz", mask="attention_mask")):
        np.testing.assert_equal(arrays, {"query": tokens, "mask": mask})
    np.savez("other", query=X, candidate=OTHER, mask=np.ones((14, 14)))
    assert list(load("other.npz")) == ["query", "candidate"]
    assert "Not used from other.npz: mask" in " ".join(warned)


def test_a_file_of_labels_beside_a_matrix_from_elsewhere():
    np.savez("about", category=PETS, place=OTHER)
    assert load("about.npz", query="a.pt").keys() == {"query", "category"}


@pytest.mark.parametrize("header, key", [(True, "digit"), (False, "4")])
def test_a_label_is_no_dimension(header, key):
    table = pd.DataFrame(X, columns=list("abcdefgh"))
    table.insert(4, "digit", digits := np.arange(60) % 3)
    table.to_csv("t.csv", index=False, header=header)
    for arrays in (
        load("t.csv", label=key),
        load("t.csv", label=f"t.csv:{key}"),
        load(query="t.csv", label=f"t.csv:{key}"),
    ):
        np.testing.assert_equal(arrays, {"query": X, "label": digits})


@pytest.mark.parametrize("label", [X[:, 0], PETS[:50], [[1] * (i % 3) for i in range(60)]])
def test_an_unusable_label_that_nobody_named_is_skipped(warned, label):
    if isinstance(label, list):
        pd.DataFrame({"z": list(X), "label": label}).to_parquet(file := "b.parquet")
    else:
        np.savez(file := "b.npz", z=X, label=label)
    assert list(load(file)) == ["query"]
    assert f"Not used from {file}: label" in " ".join(warned)


def test_an_empty_flag_is_refused(refusal):
    assert "--label is empty" in refusal("audit", "a.pt", "--label=")


def test_a_binary_label_in_the_shape_of_the_tokens(capsys):
    tokens, hot = X.reshape(20, 3, 8), np.arange(3) <= np.arange(20)[:, None] % 3
    assert make_embeddings(tokens, None, {"label": hot}).label_sets is None
    assert "give it the shape (20, 1, 3)" in capsys.readouterr().err
    assert make_embeddings(tokens, None, {"label": hot[:, None]}).label_sets.shape[1] == 3
    assert not capsys.readouterr().err
