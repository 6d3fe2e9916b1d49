"""Reading what earlier releases stored, as this one would have stored it."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jepa_readability.runtime.files import read_json, write_bytes

if TYPE_CHECKING:  # It imports JAX, which `status` does without.
    from jepa_readability.runtime.config import Keys

# A folder that is older than a config key is taken to have its default. Where the earlier releases
# behaved otherwise, give the value here, by kind of study.
EARLIER: dict[str, Keys] = {}

# Digests that earlier releases didn't store. A config takes them when it is next run.
_LATER_DIGESTS = ("data.labels", "objective_imports", "encoder_imports", "data_imports")
# Of the estimators, which rows of scores record. From 3, attention goes by epochs. From 4, ridge
# unmasks ordered classes, and it and kNN learn from validation rows that the user didn't choose.
REVISION = 4

GRAPH_FILES = ("corpus.json", "references.json", "graph.json")


class Rules(NamedTuple):
    """How a command becomes configs. A folder keeps those that began it, and so resumes.

    Attributes:
      number: what the folder's `format.json` has as `defaults`.
      data_preset: the default preset on the user's data.
      keys: defaults in place of today's.
      preset_keys: the same, for one preset.
      preset_seeds: a preset's seeds, in place of today's.
      safeguards: whether the EMA and the clipping follow the run's length and objective.
      plain_names: whether a config's own setting, if named like `simclr`, starts from that one.
      refuses_idle_keys: if not, a key that has no effect only gets a warning.
    """

    number: int = 3
    data_preset: str = "images"
    keys: Keys = {}  # noqa: RUF012
    preset_keys: dict[str, Keys] = {}  # noqa: RUF012
    preset_seeds: dict[str, tuple[int, ...]] = {}  # noqa: RUF012
    safeguards: bool = True
    plain_names: bool = True
    refuses_idle_keys: bool = True


CURRENT_RULES = Rules()
# These knew groups by name alone. A run must keep the training rows that it began with.
_BY_NAME = {
    "data.inspect": False,
    "data.ids": r"(patient|subject|participant|person|speaker|donor|individual|slide|video"
    r"|lesion|user)s?(_?(ids?|no|number|name))?"
    r"|(group|case|study|series|scene|session|event|instance|animal|mouse|recording)_?ids?",
}
_SECOND_RULES = Rules(
    number=2,
    keys=_BY_NAME,
    preset_keys={"gap": {"measure.probes": ("linear", "attention"), "audit.every": 500}},
    preset_seeds={"gap": (1, 2)},
)
FIRST_RULES = _SECOND_RULES._replace(
    number=1,
    data_preset="quick",
    keys={"data.strict": False, "data.split": "none", "probe.pooling": "mean"} | _BY_NAME,
    safeguards=False,
    plain_names=False,
    refuses_idle_keys=False,
)
RULES = FIRST_RULES, _SECOND_RULES, CURRENT_RULES


def kind(folder: Path, configs: Iterable[Keys]) -> str | None:
    """The kind of a study whose `format.json` doesn't name it."""
    marks = {"inputs": "graph", "patches.count": "patches", "data.shape": "images"}
    if keys := [set(config) for config in configs]:
        return next((marks[key] for key in marks if key in set().union(*keys)), "showers")
    return "graph" if any((folder / name).exists() for name in GRAPH_FILES) else None


def config(stored: Keys) -> Keys:
    """Studies of images stored two keys that only showers read."""
    unread = ("views.spots", "views.spots_max") if "data.shape" in stored else ()
    return {key: value for key, value in stored.items() if key not in unread}


def with_later_digests(stored: Keys, current: Keys) -> Keys:
    """`stored`, which takes the `current` value of any digest that it is too old to have."""
    return stored | {k: current[k] for k in _LATER_DIGESTS if k in current and k not in stored}


def completed(stored: Keys, implied: Keys) -> Keys:
    """`stored`, with the `implied` keys that its sections have gained since it was written."""
    sections = {key.partition(".")[0] for key in stored}
    if "encoder.module" in stored:  # The implied keys are the built-in encoder's.
        sections.remove("encoder")
    gained = {k: v for k, v in implied.items() if k.partition(".")[0] in sections}
    return stored | {k: v for k, v in gained.items() if k not in stored}


def measurement(row: dict) -> dict:
    """A row of scores. Release 0.1.0 named no metric, and normalised tokens only to add noise."""
    metric = row["target"] if row["probe"] == "movement" else "d"
    normalised = {f"normalised_{k}": row.get(k) for k in ("score", "low", "high") if row["noise"]}
    return {"metric": metric, "outdated": is_outdated(row)} | normalised | row


def holds_outdated(path: Path) -> bool:
    """Whether a file of scores must be measured again."""
    rows = read_json(path, "Restore it, or delete it and `run` measures it again.")
    return isinstance(rows, list) and any(isinstance(x, dict) and is_outdated(x) for x in rows)


def set_aside(path: Path) -> None:
    """Keeps a copy of a file of outdated scores, before it is written over."""
    if path.exists() and holds_outdated(path):
        write_bytes(path.parent / "outdated" / path.name, path.read_bytes())


def is_outdated(row: dict) -> bool:
    """Whether a row's estimator has been corrected since.

    The first linear probe rounded faint factors away. The first probes of whole images let equal
    rows straddle a split, and kNN gave every neighbour the same weight. Until revision 4, ridge
    masked a class that lies between others.
    """
    first_linear = row.get("probe") == "linear" and "metric" not in row
    is_of_images = row.get("metric") in ("r2", "accuracy", "balanced_accuracy", "auc")
    if "revision" not in row:
        return first_linear or is_of_images
    return is_of_images and row["revision"] < 4 and row.get("probe") in ("ridge", "linear", "knn")
