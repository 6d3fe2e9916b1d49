from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jepa_readability import InputError
from jepa_readability.data.factors import FactorChoice
from jepa_readability.formats import read_columns, read_matrix

X = np.random.default_rng(0).standard_normal((30, 12), np.float32)
Y = np.arange(30) % 3
PETS = np.array(["cat", "dog", "eel"])[Y]
IDS = [f"image {index}.png" for index in range(30)]
PLAIN = pd.DataFrame(X)
DIMS = PLAIN.add_prefix("dim_")
FRAMES = {
    "numbered": PLAIN,
    "prefixed": DIMS,
    "lettered": PLAIN.set_axis(list("abcdefghijkl"), axis=1),
    "text ids": pd.concat([pd.Series(IDS, name="path"), PLAIN], axis=1),
    "numbers as ids": pd.concat([pd.Series(np.arange(30) * 7 % 31, name="key"), DIMS], axis=1),
    "labelled": DIMS.assign(pet=PETS, kind=Y),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize("index", [True, False])
def test_a_column_per_dimension(frame, index):
    for header in (True, False):
        for name, sep, point in [("a.csv", ",", "."), ("a.tsv", "\t", "."), ("a.csv", ";", ",")]:
            FRAMES[frame].to_csv(name, sep=sep, decimal=point, header=header, index=index)
            same(read_matrix(name), X)
    FRAMES[frame].rename(columns=str).to_parquet("a.parquet", index=index)
    same(read_matrix("a.parquet"), X)


def test_numbered_columns_follow_their_numbers(warned):
    DIMS[sorted(DIMS)].assign(score=X[:, 0]).to_parquet("a.parquet")
    same(read_matrix("a.parquet"), X)
    assert "Using dim (30 × 12)" in " ".join(warned)


@pytest.mark.parametrize("delimiter", [",", " "])
@pytest.mark.parametrize("header", ["", "Saved after epoch 3"])
def test_savetxt_with_ids_and_labels_as_floats(delimiter, header):
    np.savetxt("a.csv", np.c_[np.arange(30), X, Y], delimiter=delimiter, header=header)
    same(read_matrix("a.csv"), X)
    same(read_columns("a.csv:13")["13"], Y.astype(float))


def test_an_index_that_was_saved_twice():
    PLAIN.to_csv("a.csv")
    pd.read_csv("a.csv").to_csv("a.csv")
    same(read_matrix("a.csv"), X)


@pytest.mark.parametrize("index", [True, False])
def test_quantised_embeddings(index):
    whole = (30 * X[:, :3]).astype(int)
    pd.DataFrame(whole).to_csv("a.csv", index=index)
    same(read_matrix("a.csv"), whole)


def test_many_columns_and_a_late_fraction():
    wide = np.tile(X, (5, 7))
    wide[:100, 70] = 0
    np.savetxt("a.csv", wide, "%.9g", ",")
    pd.DataFrame(wide).add_prefix("z").to_parquet("a.parquet", row_group_size=40)
    same(read_matrix("a.csv"), wide)
    same(read_matrix("a.parquet"), wide)


def test_float64_is_not_rounded():
    fine = 1 + 1e-10 * X.astype(float)
    pd.DataFrame(fine).to_csv("a.csv")
    same(read_matrix("a.csv"), fine)


@pytest.mark.parametrize("matrix", [np.zeros((30, 12)), np.c_[np.zeros(30), X, np.ones(30)]])
def test_constant_dimensions_are_kept(matrix):
    np.savetxt("a.csv", matrix, "%.17g", ",")
    np.testing.assert_array_equal(read_matrix("a.csv"), matrix)


def test_a_column_of_vectors():
    frame = pd.DataFrame({"text": IDS, "z": list(X), "score": X[:, 0], "loss": X[:, 1]})
    frame.to_parquet("a.parquet", row_group_size=7)
    same(read_matrix("a.parquet"), X)
    frame.assign(z=X.tolist()).to_csv("a.csv")
    same(read_matrix("a.csv"), X)
    frame.to_csv("a.csv")  # As NumPy prints arrays: over several lines, to eight decimals.
    np.testing.assert_allclose(read_matrix("a.csv"), X, atol=1e-7)


def test_columns_of_tokens():
    tokens = X.reshape(30, 3, 4)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(tokens)
    pq.write_table(pa.table({"tensor": tensors, "lists": tokens.tolist()}), "a.parquet")
    same(read_matrix("a.parquet:tensor"), tokens)
    same(read_matrix("a.parquet:lists"), tokens.astype(float))


@pytest.mark.parametrize(
    "row, fault",
    [
        ([1.0], "1 values, where other rows have 2"),
        (None, "0 values"),
        ([1.0, None], "a number is missing"),
    ],
)
@pytest.mark.parametrize("index", [0, 1500])
def test_a_ragged_vector_is_placed(row, fault, index):
    rows = [[0.5, 1.5]] * 2000
    rows[index] = row
    pq.write_table(pa.table({"z": rows}), "a.parquet")
    with pytest.raises(InputError, match=f"a.parquet, row {index + 1}, column 'z': {fault}"):
        read_matrix("a.parquet")


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("line", [2, 9, 30])
@pytest.mark.parametrize(
    "spoil, fault",
    [
        (lambda cells: cells[:5], ": 5 cells, where the table has 12"),
        (lambda cells: [*cells, "1"], ": 13 cells"),
        (lambda cells: [*cells[:-1], ""], ", column '(dim_)?11': a number is missing"),
        (lambda cells: ["#REF!", *cells[1:]], ", column '(dim_)?0': '#REF!' is no number"),
    ],
)
def test_a_bad_line_is_placed(header, line, spoil, fault):
    lines = DIMS.to_csv(index=False, header=header).splitlines()
    lines[line - 1] = ",".join(spoil(lines[line - 1].split(",")))
    Path("a.csv").write_text("\n" + "\n".join(lines))
    with pytest.raises(InputError, match=f"a.csv, line {line + 1}{fault}"):
        read_matrix("a.csv")


@pytest.mark.parametrize("cell", ["", "#REF!", "NA"])
def test_a_bad_first_line_is_no_header(cell):
    text = PLAIN.to_csv(index=False, header=False)
    Path("a.csv").write_text(cell + text[text.index(",") :])
    with pytest.raises(InputError, match="line 1, column '0'"):
        read_matrix("a.csv")


@pytest.mark.parametrize("values", [Y, PETS, X[:, 0].astype(float), Y == 1])
@pytest.mark.parametrize("name", [None, "label", "pet"])
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("index", [True, False])
def test_one_column_of_labels(values, name, header, index):
    pd.Series(values, name=name).to_csv("a.csv", header=header, index=index)
    (found,) = read_columns("a.csv", 30).values()
    same(found, values)


def test_a_missing_label_does_not_make_the_header_one():
    pd.Series(PETS[1:], name="label").to_csv("a.csv", index=False)
    with pytest.raises(InputError, match="29 rows, not 30"):
        read_columns("a.csv", 30)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_factors_beside_their_embeddings(suffix):
    frame = DIMS.assign(id=IDS, pet=pd.Categorical(PETS), size=pd.array([None, *Y[1:]], "Int64"))
    getattr(frame, f"to_{suffix}")(f"a.{suffix}", index=True)
    columns = read_columns(f"a.{suffix}", 30, beside=f"a.{suffix}")
    assert list(columns) == ["pet", "size"]
    same(columns["pet"], PETS)
    same(columns["size"], np.array([np.nan, *Y[1:]]))


def test_the_projectors_labels_may_hold_quotes():
    words = ['"', "a, b", '"so', "null", 'said"']
    Path("metadata.tsv").write_text("\n".join(words))
    assert read_columns("metadata.tsv")["metadata"].tolist() == words


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "Embeddings\n\n" + text,
        lambda text: text.replace("\n", "\n  \n", 2),
        lambda text: text.replace("\n", ",\n"),
        lambda text: text.replace(",", ", "),
        lambda text: text + ("," * 11 + "\n") * 2,
    ],
)
@pytest.mark.parametrize("header", [True, False])
def test_tables_as_spreadsheets_and_editors_leave_them(change, header):
    Path("a.csv").write_bytes(change(DIMS.to_csv(index=False, header=header)).encode())
    same(read_matrix("a.csv"), X)


def test_a_dimension_in_another_notation_is_not_dropped():
    text = PLAIN.assign(last=-abs(X[:, 0])).to_csv(index=False, header=False)
    lines = ("−".join(line.rsplit("-", 1)) for line in text.splitlines())
    Path("a.csv").write_text("\n".join(lines), encoding="utf-8")
    with pytest.raises(InputError, match="line 1, column '12': '−"):
        read_matrix("a.csv")


def test_a_word_among_a_factors_numbers_is_placed():
    Path("a.csv").write_text("size\n1.5\n2.5\n#DIV/0!\n4\n")
    with pytest.raises(InputError, match="'#DIV/0!' in row 3"):
        FactorChoice().read(read_columns("a.csv"), "a.csv")


def test_an_accent_is_one_class_however_it_is_stored():
    Path("a.csv").write_text("label\n\u00e9\ne\u0301\n", encoding="utf-8")
    assert read_columns("a.csv")["label"].tolist() == ["\u00e9"] * 2


def test_other_encodings_are_refused():
    DIMS.to_csv("a.csv", encoding="utf-16")
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_matrix("a.csv")


@pytest.mark.parametrize("name, ids", [("image_id", np.arange(30) * 7 % 31), ("path", IDS)])
def test_any_shared_column_of_distinct_values_is_an_id(name, ids):
    pd.DataFrame({"z": list(X), "kind": Y, name: ids}).to_parquet("a.parquet")
    labels = pd.DataFrame({"kind": Y, name: ids})
    labels.assign(kind=Y[::-1]).to_csv("b.csv", index=False)
    np.testing.assert_array_equal(read_columns("b.csv", beside="a.parquet")["kind"], Y[::-1])
    labels[::-1].to_csv("b.csv", index=False)
    np.testing.assert_array_equal(read_columns("b.csv", beside="a.parquet")["kind"], Y)


def test_ragged_labels_are_skipped_unless_named(warned):
    pd.DataFrame({"kind": Y, "tags": [list(range(y)) for y in Y]}).to_parquet("a.parquet")
    assert list(read_columns("a.parquet", 30)) == ["kind"]
    assert "Not used from a.parquet: tags" in " ".join(warned)
    with pytest.raises(InputError, match="multi-hot"):
        read_columns("a.parquet:tags", 30)
