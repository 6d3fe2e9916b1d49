"""Writes the examples that `probe` scored, and makes the same folds of them again."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jepa_readability.data.factors import is_class
from jepa_readability.data.roles import Annotations
from jepa_readability.data.source import ProbeSet
from jepa_readability.data.splits import Division
from jepa_readability.data.statistics import Splits
from jepa_readability.encoders.layers import Layer, Pooled
from jepa_readability.encoders.tokens import UNPOOLED
from jepa_readability.formats.saved_rows import Record
from jepa_readability.probes.features import Outcome
from jepa_readability.runtime.errors import list_names, require
from jepa_readability.runtime.options import option


class Probed(NamedTuple):
    """One encoder's deepest layer, and what the probe made of it."""

    layer: Layer
    outcomes: Sequence[Outcome]

    def features(self) -> Pooled:
        """Those that some fit chose, with the most often chosen first."""
        chosen = Counter(pooling for outcome in self.outcomes for pooling in outcome.poolings)
        if any(x.ndim > 2 for x in self.layer.features.values()):  # A probe of tokens.
            return {UNPOOLED: self.layer.vectors}
        return {pooling: self.layer.features[pooling] for pooling, _ in chosen.most_common()}


def save(path: Path, probed: Mapping[str, Probed], examples: ProbeSet) -> None:
    """In the order of the user's data. `probed` are by the keys of their matrices."""
    taken = [name for name in examples.factors if name in probed or name.startswith("probe/")]
    require(not taken, f"{option('save')} needs the name {list_names(taken)}. Rename that factor.")
    rows = examples.user_rows
    sizes = [split.stop - split.start for split in examples.splits]
    arrays = {
        "row": rows,
        "group": rows if examples.groups is None else examples.groups,
        "copy": rows if examples.copies is None else examples.copies,
        "side": np.repeat(np.arange(3), sizes),
    }
    if examples.parts is not None:
        arrays["part"] = examples.parts

    visible, poolings = dict(examples.factors), {}
    for key, each in probed.items():
        features = each.features()
        first, *others = features
        # In the order that they were offered, which settles ties.
        poolings[key] = [x for x in each.layer.features if x in features] or [first]
        visible[key] = features[first]
        arrays |= {f"{key}/{pooling}": features[pooling] for pooling in others}

    factors = {
        name: examples.classes.get(name, np.arange(y.max() + 1)).tolist() if is_class(y) else None
        for name, y in examples.factors.items()
    }
    order = np.argsort(rows)
    record = Record(poolings, factors, not examples.folds, {k: x[order] for k, x in arrays.items()})
    record.write(path, {key: x[order] for key, x in visible.items()})


def saved_examples(record: Record, annotations: Annotations) -> ProbeSet:
    arrays = record.arrays
    splits = Splits(*(np.flatnonzero(arrays["side"] == side) for side in range(3)))
    division = Division(splits, arrays["group"], arrays["copy"], 0, True, record.own_validation)
    examples = ProbeSet.of_rows(None, annotations.factors, division, annotations.classes)
    return examples.crossed(arrays["part"][examples.rows]) if "part" in arrays else examples


def saved_layer(record: Record, key: str, matrix: np.ndarray, rows: np.ndarray) -> Layer:
    """These rows of the `matrix` that has this key, under each pooling that was kept."""
    features = {x: record.arrays.get(f"{key}/{x}", matrix)[rows] for x in record.poolings[key]}
    return Layer(1, "", features, matrix[rows])
