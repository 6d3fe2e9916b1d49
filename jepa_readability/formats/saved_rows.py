"""The file that `probe` saves: embeddings and factors, with all that scoring them again needs."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import safetensors.numpy

from jepa_readability.formats.arrays import Entries, entry_of, safetensors_entries
from jepa_readability.runtime.errors import blaming, require
from jepa_readability.runtime.files import write_bytes

FORMAT = 2
GROUP, SPLIT = "`subject`", "`split`"  # No factor has such a name.
_ENTRY = "jepa_readability.probe"
_OWN = "probe/"  # Begins the keys of our own arrays.


class Record(NamedTuple):
    """What the file says beside its embeddings and factors.

    Attributes:
      poolings: by the key of each matrix, the poolings that were offered to the probe.
      factors: by name, each class's name by code, or None for a number.
      own_validation: whether the probe had to keep the validation rows apart.
      arrays: each row's `row` in the data, `group`, `copy` and `side`, and under folds its `part`.
        `KEY/POOLING` are the features under another pooling than the matrix's own.
    """

    poolings: Mapping[str, list[str]]
    factors: Mapping[str, list | None]
    own_validation: bool
    arrays: Mapping[str, np.ndarray]

    def write(self, path: Path, visible: Mapping[str, np.ndarray]) -> None:
        """`visible` are the matrices and the factors."""
        about = {"format": FORMAT, **self._asdict()}
        del about["arrays"]
        arrays = {**visible, **{_OWN + key: x for key, x in self.arrays.items()}}
        arrays = {key: np.array(x, order="C") for key, x in arrays.items()}
        write_bytes(path, safetensors.numpy.save(arrays, {_ENTRY: json.dumps(about)}))

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None for any other file."""
        if path.suffix.lower() != ".safetensors" or not path.is_file():
            return None
        entries = safetensors_entries(path)
        with safetensors.safe_open(path, "numpy") as file:
            text = (file.metadata() or {}).get(_ENTRY)
        if text is None:
            return None
        with blaming(f"{path} is damaged", "Save it again."):
            about = json.loads(text)
            is_known = about.pop("format") <= FORMAT
        require(is_known, f"{path} is from a later release. Upgrade to read it.")
        own = {k.removeprefix(_OWN): x.read() for k, x in entries.items() if k.startswith(_OWN)}
        return cls(**about, arrays=own)


def saved_entries(path: Path) -> Entries:
    """Of any `.safetensors` file. In ours, classes have their names, and groups and splits show."""
    entries = safetensors_entries(path)
    if (record := Record.read(path)) is None:
        return entries
    shown = {key: entries[key] for key in (*record.poolings, *record.factors)}
    for name, classes in record.factors.items():
        if classes is not None:
            codes, is_text = shown[name].read(), isinstance(classes[0], str)
            names = np.array([*classes, "" if is_text else np.nan] if codes.min() < 0 else classes)
            shown[name] = entry_of(names[codes])
    sides = {GROUP: record.arrays["group"]}
    if "part" not in record.arrays:
        words = np.array(["train", "val" if record.own_validation else "train", "test"])
        sides[SPLIT] = words[record.arrays["side"]]
    return shown | {key: entry_of(x)._replace(is_place=True) for key, x in sides.items()}
