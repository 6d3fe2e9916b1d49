"""Reading what earlier releases stored, as this one would have stored it."""

from collections.abc import Iterable
from pathlib import Path

from jepa_readability.runtime.config import Keys

# A folder that is older than a config key is taken to have its default. Where the earlier releases
# behaved otherwise, give the value here, by kind of study.
EARLIER: dict[str, Keys] = {}

# What a folder's `format.json` says once it was begun under today's defaults.
DEFAULTS = 2
# In a study that doesn't say so, these keys keep the values that its command then gave them, and
# the `UNDERIVED` ones keep their preset's.
EARLIER_DEFAULTS: Keys = {"data.strict": False, "data.split": "none", "probe.pooling": "mean"}
UNDERIVED = ("train.ema_decay", "train.clip")
# Digests that earlier releases didn't store. A config takes them when it is next run.
LATER_DIGESTS = ("data.labels", "objective_imports", "encoder_imports", "data_imports")
REVISION = 3  # Of the estimators, which rows of scores record. From 3, attention goes by epochs.

GRAPH_FILES = ("corpus.json", "references.json", "graph.json")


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


def is_outdated(row: dict) -> bool:
    """Whether a row's estimator has been corrected since.

    The first linear probe rounded faint factors away. The first probes of whole images let equal
    rows straddle a split, and kNN gave every neighbour the same weight.
    """
    first_linear = row.get("probe") == "linear" and "metric" not in row
    return "revision" not in row and (first_linear or row.get("metric") in ("r2", "accuracy"))
