"""Graph classification sets in the TU format (Morris et al., arXiv:2007.08663)."""

import contextlib
import io
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from jepa_readability.runtime.errors import InputError, require, warn
from jepa_readability.runtime.files import local_path

MOST_BYTES = 2**29  # Of each file.
MOST_GRAPHS = 500_000
MOST_NODES = 10_000  # Of each graph.

_REQUIRED = ("A", "graph_indicator", "graph_labels")
_OPTIONAL = ("node_labels", "node_attributes", "edge_labels", "edge_attributes")
# A name that starts with a dot is the metadata that macOS adds.
_FILE = re.compile(rf"([^.].*)_({'|'.join(_REQUIRED + _OPTIONAL)})\.txt")


class Features(NamedTuple):
    """One row per node or edge. What the set lacks has no columns."""

    labels: np.ndarray  # Integers.
    attributes: np.ndarray

    def take(self, rows: np.ndarray) -> "Features":
        return Features(self.labels[rows], self.attributes[rows])


class GraphSet(NamedTuple):
    """Undirected graphs with no loops. Nodes are numbered from 0, graph after graph."""

    name: str
    classes: np.ndarray  # (graphs,)
    graph_of: np.ndarray  # (nodes,)
    edges: np.ndarray  # (edges, 2): each in both directions, and sorted.
    node_features: Features
    edge_features: Features
    empty: int = 0  # How many graphs were left out for having no node.

    def node_counts(self) -> np.ndarray:
        return np.bincount(self.graph_of)

    def edge_counts(self) -> np.ndarray:
        """Of each graph, counting both directions."""
        return np.bincount(self.graph_of[self.edges[:, 0]], minlength=len(self.classes))


class _Table(NamedTuple):
    file: str
    values: np.ndarray  # Row i is line i + 1.

    def refuse(self, bad: np.ndarray, cause: str) -> None:
        """Names the first line that has a `bad` value."""
        if len(rows := np.nonzero(bad)[0]):
            shown = ", ".join(f"{value:.15g}" for value in self.values[rows[0], :4])
            raise InputError(f"{self.file}, line {rows[0] + 1} ({shown}): {cause}")

    def integers(self, columns: int | None = None) -> np.ndarray:
        width = self.values.shape[1]
        require(
            columns in (None, width),
            f"{self.file}, line 1: it has {width} numbers. Write {columns} on each line.",
        )
        whole = (self.values % 1 == 0) & (np.abs(self.values) < 1e15)
        self.refuse(~whole, "write a whole number of at most 15 digits.")
        return self.values.astype(np.int64)

    def require_rows_of(self, other: "_Table") -> None:
        ours, theirs = len(self.values), len(other.values)
        require(
            ours == theirs,
            f"{self.file}, line {min(ours, theirs) + 1}: it has {ours:,} lines, and {other.file} "
            f"has {theirs:,}. Give it one line for each of those.",
        )


def read_tu(path: str | os.PathLike) -> GraphSet:
    """The one set in a folder, or in a zip archive, which is not extracted."""
    with _open(local_path(path)) as files:
        name, paths = _choose(path, files)
        tables = {part: _read(file, *files[file]) for part, file in paths.items()}
    links, indicator, labels = (tables[part] for part in _REQUIRED)
    classes, graph_of = labels.integers(1)[:, 0], indicator.integers(1)[:, 0] - 1
    edges, graphs, nodes = links.integers(2) - 1, len(classes), len(graph_of)

    require(graphs <= MOST_GRAPHS, f"{labels.file} has over {MOST_GRAPHS:,} graphs. Use fewer.")
    indicator.refuse(
        (graph_of < 0) | (graph_of >= graphs),
        f"number the graphs from 1 to {graphs:,}, the number of lines in {labels.file}.",
    )
    sizes = np.bincount(graph_of, minlength=graphs)
    if empty := int(np.sum(sizes == 0)):
        warn(f"{empty:,} of {graphs:,} graphs have no node in {indicator.file}, and are left out.")
    labels.refuse(sizes > MOST_NODES, f"this graph has over {MOST_NODES:,} nodes. Leave it out.")
    links.refuse(
        (edges < 0) | (edges >= nodes),
        f"number the nodes from 1 to {nodes:,}, the number of lines in {indicator.file}.",
    )
    links.refuse(
        np.diff(graph_of[edges]) != 0,
        f"{indicator.file} puts these nodes in two graphs. Number the nodes over the whole set.",
    )

    classes, graph_of = classes[sizes > 0], (np.cumsum(sizes > 0) - 1)[graph_of]
    order = np.argsort(graph_of, kind="stable")
    edges, lines = _undirected(links.file, np.argsort(order)[edges], nodes)
    of_nodes, of_edges = _features(tables, "node", indicator), _features(tables, "edge", links)
    return GraphSet(
        name, classes, graph_of[order], edges, of_nodes.take(order), of_edges.take(lines), empty
    )


@contextlib.contextmanager
def _open(path: Path) -> Iterator[dict[str, tuple[int, Callable[[], bytes]]]]:
    """By path, each file's size and a way to read it."""
    require(path.exists(), f"There is no folder or file {path}.")
    if path.is_dir():
        # Archives unpack to NAME/, and PyTorch Geometric keeps them in NAME/raw/.
        depths = (sorted(path.glob("*/" * depth + "*_*.txt")) for depth in range(3))
        nearest = next((ps for ps in depths if any(_FILE.fullmatch(p.name) for p in ps)), [])
        yield {p.as_posix(): (p.stat().st_size, p.read_bytes) for p in nearest}
        return
    try:
        with zipfile.ZipFile(path) as archive:
            yield {
                f"{path}/{entry.filename}": (entry.file_size, lambda e=entry: archive.read(e))  # type: ignore[misc]
                for entry in archive.infolist()
            }
    # A RuntimeError stands for a password, or for an unknown compression.
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(
            f"Can't read {path} as a zip archive ({error}). Name the set's folder, or a whole .zip."
        ) from error


def _choose(path: object, files: Mapping[str, object]) -> tuple[str, dict[str, str]]:
    """The set's name, and its files by part."""
    sets: dict[PurePosixPath, dict[str, str]] = {}
    for file in files:
        if match := _FILE.fullmatch(PurePosixPath(file).name):
            sets.setdefault(PurePosixPath(file).with_name(match[1]), {})[match[2]] = file
    require(sets, f"{path} has no NAME_A.txt. Name the folder or .zip of a set in the TU format.")
    several = ", ".join(map(str, list(sets)[:3]))
    require(len(sets) == 1, f"{path} holds several sets ({several}). Give each its own folder.")
    ((stem, parts),) = sets.items()
    for part in _REQUIRED:
        require(part in parts, f"{stem}_{part}.txt is missing. Graph classification needs it.")
    return stem.name, parts


def _read(path: str, size: int, read: Callable[[], bytes]) -> _Table:
    file = PurePosixPath(path).name
    require(size <= MOST_BYTES, f"{file} is over {MOST_BYTES // 2**20} MiB. Use fewer graphs.")
    try:
        text = io.TextIOWrapper(io.BytesIO(read()), "utf-8-sig").read().rstrip()
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
    require(text, f"{file}, line 1: the file is empty. Restore it.")
    comma = "," if "," in text.partition("\n")[0] else None
    with contextlib.suppress(ValueError):
        values = np.loadtxt(io.StringIO(text), delimiter=comma, comments=None, ndmin=2)
        # NumPy skips blank lines, but here a line's number says what it describes.
        if len(values) == text.count("\n") + 1:
            table = _Table(file, values)
            table.refuse(~np.isfinite(values), "write a finite number.")
            return table
    raise InputError(f"{file}, {_first_fault(text, comma)}")


def _first_fault(text: str, comma: str | None) -> str:
    width = len(text.partition("\n")[0].split(comma))
    number = re.compile(r"\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\s*", re.ASCII)
    for at, line in enumerate(io.StringIO(text), 1):
        cells, shown = line.split(comma), repr(line.strip()[:40])
        if not line.strip():
            return f"line {at}: it is blank. Fill it in, or delete it."
        if not all(map(number.fullmatch, cells)):
            return f"line {at} ({shown}): write only finite numbers, with commas between them."
        if len(cells) != width:
            return f"line {at} ({shown}): write as many numbers as on line 1, which has {width}."
    return "some line is unreadable. Write only numbers, with commas between them."


def _features(tables: Mapping[str, _Table], kind: str, owner: _Table) -> Features:
    absent = _Table("", np.zeros((len(owner.values), 0)))
    labels, attributes = (tables.get(f"{kind}_{part}", absent) for part in Features._fields)
    labels.require_rows_of(owner)
    attributes.require_rows_of(owner)
    return Features(labels.integers(), attributes.values)


def _undirected(file: str, edges: np.ndarray, nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Each edge once in each direction, and the row of `edges` that it comes from."""
    rows = np.flatnonzero(edges[:, 0] != edges[:, 1])
    require(len(rows), f"{file} has no edge between two nodes. Restore it.")
    both = np.concatenate([edges[rows], edges[rows, ::-1]])
    first = np.unique(both[:, 0] * nodes + both[:, 1], return_index=True)[1]
    listed = int((first < len(rows)).sum())
    changes = {
        "self-loops left out": len(edges) - len(rows),
        "repeats of an earlier line left out": len(rows) - listed,
        "missing reverse edges added": len(first) - listed,
    }
    if any(changes.values()):
        counts = "; ".join(f"{change}: {n:,}" for change, n in changes.items() if n)
        warn(f"{file} is read as simple undirected graphs ({counts}).")
    return both[first], rows[first % len(rows)]
