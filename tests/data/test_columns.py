"""A split, a factor's type and its missing values are known by what the columns hold."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import jepa_readability as jr
from jepa_readability.formats import read_matrix

RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 16))
TESTS = np.arange(600) % 4 == 0
WORDS = np.where(TESTS, "test", "train")


def rows_tested(result):
    return result.predictions.query("setting == 'constant'").row.tolist()


@pytest.mark.parametrize(
    "columns",
    [
        {"data_split": WORDS},
        {"qzx": np.where(TESTS, " Test", "TRAIN")},
        {"qzx": np.where(TESTS, "holdout", "train").astype("S")},
        {"split": np.where(TESTS, "eval", "train")},
        {"split": np.where(np.arange(600) == 1, "", WORDS)},
        {"part": np.where(TESTS, "val2017", "train2017")},
        {"is_train": ~TESTS},
        {"is_test": TESTS * 1},
        {"split": WORDS, "is_train": ~TESTS},
    ],
)
def test_a_split_is_known_by_its_values(tmp_path, columns):
    result = jr.score(X, {"y": X[:, 0], **columns})
    assert rows_tested(result) == np.flatnonzero(TESTS).tolist() and set(result.table.target) == {
        "y"
    }
    np.savez(file := tmp_path / "a.npz", x=X, y=X[:, 0] + X[:, 1] ** 3, **columns)
    expected = jr.score(
        X, X[:, 0] + X[:, 1] ** 3, split=np.where(columns.get("split", WORDS) == "", "", WORDS)
    )
    assert jr.probe(embeddings=file, factors=f"{file}:y").score[0] == expected.table.score[0]


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"split": np.where(np.arange(600) == 1, "extra", WORDS)}, "holds extra"),
        ({"partition": np.arange(600) % 3}, "holds 0, 1"),
        ({"a": WORDS, "b": WORDS[::-1]}, "which differ"),
    ],
)
def test_a_split_in_doubt_is_refused_and_not_replaced(columns, cause):
    with pytest.raises(jr.InputError, match=cause):
        jr.score(X, {"y": X[:, 0], **columns})
    assert len(set(rows_tested(jr.score(X, {"y": X[:, 0], **columns}, split="none")))) == 600


def test_a_factor_that_is_named_like_a_split_is_still_probed():
    assert set(jr.score(X, {"valid": X[:, 0] > 0}).table.target) == {"valid"}
    factors = {"cell_split": X[:, 0] > 0, "y": X[:, 1]}
    assert set(jr.score(X, factors, split="none").table.target) == set(factors)


def test_several_marks_and_a_mask_are_known():
    marked = np.where(np.arange(600) % 10, X[:, 0], 997 + np.arange(600) % 3)
    with pytest.raises(jr.InputError, match="is 997 in 20 of its rows"):
        jr.score(X, marked)
    assert jr.score(X, np.ma.masked_greater(marked, 99)).table.score[0] > 0.999


def test_a_train_may_be_a_vehicle():
    assert len(rows_tested(jr.score(X, np.where(X[:, 0] > 0, "train", "bus")))) == 600


def test_an_image_that_the_metadata_lack_is_left_out_and_counted(tmp_path):
    names = [f"{number:02}.png" for number in range(60)]
    for name in names:
        Image.fromarray(RNG.integers(256, size=(8, 8), dtype="u1")).save(tmp_path / name)
    table = pd.DataFrame({"file_name": names, "y": X[:60, 0], "split": WORDS[:60]})
    table.drop(5).to_csv(tmp_path / "metadata.csv", index=False)
    data = jr.read(tmp_path)
    assert sorted(data.splits.test) == np.flatnonzero(TESTS[:60]).tolist()
    assert 5 not in np.concatenate(data.splits) and "as in no split, 1 of the rows" in str(data)


@pytest.mark.parametrize(("low", "high"), [(18, 35), (0, 14), (0, 59)])
def test_whole_numbers_that_the_features_follow_are_a_quantity(low, high, warned):
    y = RNG.integers(low, high + 1, 600)
    first = jr.score(X + np.outer(y, np.eye(16)[0]), y).table.iloc[0]
    assert first.metric == "r2" and first.score > 0.9 and "read as a number" in warned[0]


def test_codes_whose_rows_lie_together_are_classes(warned):
    y = RNG.permutation(600) % 30
    first = jr.score(X + 2 * RNG.normal(size=(30, 16))[y], {"species": y + 100}).table.iloc[0]
    assert first.metric == "accuracy" and first.score > 0.95 and "read as classes" in warned[0]


@pytest.mark.parametrize(("shift", "mark"), [(0, -9999), (10, 9999), (10, 65535)])
def test_a_far_value_that_repeats_is_refused_until_the_user_says(shift, mark):
    y = np.where(np.arange(600) % 50, X[:, 0] + shift, mark)
    with pytest.raises(jr.InputError, match=f"is {mark} in 12 of its rows.*`missing='{mark}'`"):
        jr.score(X, y)
    assert jr.score(X, y, missing=mark).table.score[0] > 0.999
    assert jr.score(X, np.exp(3 * X[:, 0])).table.missing[0] == 0


@pytest.mark.parametrize(
    "names", [["NA", "EU", "AS"], [-1, 1, 2], ["NA", "Europe", "Asia"], [-1, 0, 2]]
)
def test_a_mark_that_may_be_a_class_is_refused_until_the_user_says(names):
    y = RNG.integers(3, size=600)
    x = X + 9 * np.eye(16)[y]
    with pytest.raises(jr.InputError, match=r"looks like a class.*`missing='none'`"):
        jr.score(x, np.array(names)[y])
    first = jr.score(x, np.array(names)[y], missing="none").table.iloc[0]
    assert (first.score, first.missing) == (1, 0)


def test_a_last_id_that_reads_as_a_total_is_kept(tmp_path):
    table = pd.DataFrame(X[:40], [*(f"T{n}" for n in range(39)), "ALL"]).add_prefix("dim_")
    table.to_csv(tmp_path / "a.csv", index_label="id")
    np.testing.assert_allclose(read_matrix(tmp_path / "a.csv"), X[:40], atol=1e-6)
    table.iloc[-1] = table.iloc[:-1].mean()
    table.to_csv(tmp_path / "a.csv", index_label="id")
    assert len(read_matrix(tmp_path / "a.csv")) == 39
