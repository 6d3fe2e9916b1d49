"""Small sets in the TU format."""

import numpy as np


def write_set(folder, parts, name="TOY"):
    folder.mkdir(parents=True, exist_ok=True)
    for part, rows in parts.items():
        lines = [", ".join(map(str, np.atleast_1d(row))) for row in rows]
        (folder / f"{name}_{part}.txt").write_text("\n".join(lines) + "\n")
    return folder


def awkward_parts(graphs=24, largest=40):
    """Rings of class 70 and paths of class −3, each with an isolated node, and one lone node."""
    rng, edges, indicator = np.random.default_rng(0), [], [1]
    for graph, size in enumerate([largest, *rng.integers(4, 9, graphs - 2)], 2):
        nodes = len(indicator) + 1 + np.arange(size - 1)
        edges += list(zip(nodes, np.roll(nodes, 1), strict=True))[graph % 2 :]
        indicator += [graph] * size
    return {
        "A": edges + [edge[::-1] for edge in edges],
        "graph_indicator": indicator,
        "graph_labels": [-3, 70] * (graphs // 2),
        "node_attributes": rng.normal(5, 100, (len(indicator), 2)).round(2),
        "edge_labels": rng.integers(-1, 2, len(edges)).tolist() * 2,
    }
