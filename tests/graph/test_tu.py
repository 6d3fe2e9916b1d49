import shutil
import zipfile

import jax
import numpy as np
import pytest

from jepa_readability.graph.patches import tu
from jepa_readability.graph.patches.tu import read_tu
from jepa_readability.runtime.errors import InputError
from tests.graph.tu_sets import write_set

# A path of three nodes, a lone node, and an edge beside an isolated node.
PARTS = {
    "A": [(2, 1), (1, 2), (2, 3), (3, 2), (5, 7), (7, 5)],
    "graph_indicator": [1, 1, 1, 2, 3, 3, 3],
    "graph_labels": [-1, 400, -1],
    "node_labels": [0, 1, 2, 3, 4, 5, 6],
    "edge_labels": [7, 7, 8, 8, 9, 9],
    "node_attributes": [(i, -0.5) for i in range(7)],
}


@pytest.fixture
def clean(tmp_path):
    return write_set(tmp_path / "clean" / "TOY", PARTS)


def assert_same(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


def test_a_folder(clean, capsys):
    graphs = read_tu(clean)
    assert (graphs.name, graphs.classes.tolist()) == ("TOY", [-1, 400, -1])
    assert graphs.edges.tolist() == [[0, 1], [1, 0], [1, 2], [2, 1], [4, 6], [6, 4]]
    assert (graphs.node_counts().tolist(), graphs.edge_counts().tolist()) == ([3, 1, 3], [4, 0, 2])
    assert graphs.node_features.attributes[6].tolist() == [6, -0.5]
    assert graphs.edge_features.labels.ravel().tolist() == PARTS["edge_labels"]
    assert graphs.edge_features.attributes.shape == (6, 0)
    assert not capsys.readouterr().err
    assert_same(read_tu(clean.parent), graphs)


def test_an_archive_is_read_in_place(clean, tmp_path):
    with zipfile.ZipFile(tmp_path / "other.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in clean.iterdir():
            archive.writestr(f"TOY//{path.name}", path.read_bytes())
            archive.writestr(f"__MACOSX/TOY/._{path.name}", b"\xff")
    before = sorted(tmp_path.rglob("*"))
    assert_same(read_tu(tmp_path / "other.zip"), read_tu(clean))
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    "save",
    [
        lambda path, rows: path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes() + b"\n \n"),
        lambda path, rows: path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n")),
        lambda path, rows: np.savetxt(path, rows),
        lambda path, rows: np.savetxt(path, rows, "%g", "\t"),
    ],
)
def test_files_as_they_are_saved(clean, save):
    expected = read_tu(clean)
    for part, rows in PARTS.items():
        save(clean / f"TOY_{part}.txt", rows)
    assert_same(read_tu(clean), expected)


def test_edges_are_made_simple_and_undirected_with_a_warning(clean, tmp_path, capsys):
    parts = {"A": [(1, 2), (4, 4), (3, 2), (1, 2), (5, 7)], "edge_labels": [7, 0, 8, 7, 9]}
    assert_same(read_tu(write_set(tmp_path / "once", PARTS | parts)), read_tu(clean))
    counts = (
        "loops left out: 1; repeats of an earlier line left out: 1; missing reverse edges added: 3"
    )
    assert counts in capsys.readouterr().err


def test_empty_graphs_are_left_out_and_counted(clean, tmp_path, capsys):
    parts = {"graph_indicator": [2, 2, 2, 3, 5, 5, 5], "graph_labels": [7, -1, 400, 7, -1, 7]}
    graphs = read_tu(write_set(tmp_path / "gaps", PARTS | parts))
    assert_same(graphs, read_tu(clean)._replace(empty=3))
    assert "3 of 6 graphs have no node" in capsys.readouterr().err


def test_nodes_in_any_order(clean, tmp_path):
    old = np.array([4, 0, 3, 1, 5, 2, 6])  # Each graph's own nodes keep their order.
    parts = {part: np.array(PARTS[part])[old] for part in PARTS if len(PARTS[part]) == 7}
    parts["A"] = np.argsort(old)[np.array(PARTS["A"]) - 1] + 1
    assert_same(read_tu(write_set(tmp_path / "mixed", PARTS | parts)), read_tu(clean))


@pytest.mark.parametrize(
    ("part", "line", "text", "message"),
    [
        ("A", 3, "2, 8", r"A.txt, line 3 \(2, 8\): number the nodes from 1 to 7"),
        ("A", 1, "0, 1", r"A.txt, line 1 \(0, 1\): number the nodes from 1"),
        ("A", 4, "3, 4", "A.txt, line 4 .* in two graphs"),
        ("A", 5, "5", "A.txt, line 5 .* as many numbers as on line 1"),
        ("A", 1, "from, to", "A.txt, line 1 .* only finite numbers"),
        ("graph_indicator", 7, "4", "indicator.txt, line 7 .* from 1 to 3, .*graph_labels.txt"),
        ("graph_labels", 2, "0.5", "graph_labels.txt, line 2 .* whole number"),
        ("node_labels", 3, "", "node_labels.txt, line 3: it is blank"),
        ("node_labels", 7, "", "node_labels.txt, line 7: it has 6 lines, .*indicator.txt has 7"),
        ("edge_labels", 6, "9\n9", "edge_labels.txt, line 7: it has 7 lines, and TOY_A.txt has 6"),
        ("node_attributes", 2, "nan, 1", "attributes.txt, line 2 .* finite"),
    ],
)
def test_a_fault_is_named_by_file_and_line(clean, part, line, text, message):
    path = clean / f"TOY_{part}.txt"
    lines = path.read_text().splitlines()
    lines[line - 1] = text
    path.write_text("\n".join(lines))
    with pytest.raises(InputError, match=message):
        read_tu(clean)


def test_what_is_not_one_whole_set(clean, tmp_path, monkeypatch):
    def refuses(path, message):
        with pytest.raises(InputError, match=message):
            read_tu(path)

    refuses(tmp_path / "absent", "no folder or file")
    refuses(clean / "TOY_A.txt", "as a zip archive")
    refuses(write_set(tmp_path / "empty", {}), "has no NAME_A.txt")
    refuses(write_set(tmp_path / "wide", PARTS | {"A": [(1, 2, 3)]}), "line 1: it has 3 numbers")
    refuses(write_set(tmp_path / "blank", PARTS | {"A": []}), "A.txt, line 1: the file is empty")
    shutil.copytree(clean, clean.with_name("again"))
    refuses(clean.parent, "several sets")
    monkeypatch.setattr(tu, "MOST_NODES", 2)
    refuses(clean, "line 1 .* over 2 nodes")
    monkeypatch.setattr(tu, "MOST_BYTES", 5)
    refuses(clean, "A.txt is over")
    (clean / "TOY_graph_labels.txt").unlink()
    refuses(clean, "TOY_graph_labels.txt is missing")
