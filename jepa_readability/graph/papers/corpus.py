"""Papers as text, and reading them from a user's file."""

import ast
import dataclasses
import functools
import hashlib
import io
import itertools
import json
import os
import re
import tokenize
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jepa_readability.formats.names import INDEX_NAME, column_key
from jepa_readability.graph.papers.records import read_records
from jepa_readability.runtime.errors import InputError, list_names, require, require_choice, warn
from jepa_readability.runtime.files import local_path
from jepa_readability.runtime.options import option

ASPECTS = ("claim", "method", "result")
SPLITS = ("train", "select", "held_out")
FEWEST_PAPERS, MOST_PAPERS = 30, 500_000
MOST_NODES = 1000  # Of one paper.

# Our name for each column, then the authors' and other usual ones.
COLUMNS = {
    "id": ("id", "openalex_id"),
    "title": ("title", "summary_title"),
    "summary": ("summary", "executive_summary"),
    "field": ("field", "field_subfield"),
    "method": ("method", "methodological_details", "methods"),
    "result": ("result", "key_results", "results"),
    "claims": ("claims", "claim"),
    "cites": ("cites", "references", "referenced_works"),
    # In place of the summary and the aspects: two lists of one length.
    "sentences": ("sentences",),
    "labels": ("labels",),
}
_TEXTS = ("id", "title", "summary", "field", "method", "result")
_PARTS = ("summary", "method", "result", "claims", "none")
_SECTIONS = {
    **dict.fromkeys(
        ("background", "introduction", "objective", "objectives", "purpose"), "summary"
    ),
    **dict.fromkeys(("method", "methods"), "method"),
    **dict.fromkeys(("result", "results"), "result"),
    **dict.fromkeys(("conclusion", "conclusions"), "claims"),
    "other": "none",
}
_REQUIRED = ("id", "method", "result", "claims")
_CLAIM_LISTS = ("supporting_evidence", "contradicting_evidence", "implications")
_CLAIM_KEYS = ("description", *_CLAIM_LISTS)
_NULLS = {"", "null", "none", "nan", "na", "n/a", "#n/a", "<na>", "\\n"}
# "[18F]FDG uptake fell" is a sentence, but these can only start a list or an object.
_STRUCTURED = re.compile(r"""\[\s*(["'{\]]|null\b|None\b)|\{\s*["']""")


class Claim(NamedTuple):
    text: str
    supports: tuple[str, ...] = ()
    challenges: tuple[str, ...] = ()
    implications: tuple[str, ...] = ()


class Paper(NamedTuple):
    id: str
    overview: str  # The title and the summary.
    field: str
    method: str
    result: str
    claims: tuple[Claim, ...]

    def text(self, aspect: str) -> str:
        return " ".join(c.text for c in self.claims) if aspect == "claim" else getattr(self, aspect)


@dataclasses.dataclass(frozen=True)
class Corpus:
    """The papers that have all three aspects, and counts of those left out."""

    name: str
    papers: tuple[Paper, ...]
    left_out: int = 0
    lacking: Mapping[str, int] = dataclasses.field(default_factory=dict)
    cites: tuple[Any, ...] = ()  # Each paper's cell of cited ids, as it was read.

    def describe(self) -> str:
        line = f"{self.name}: {len(self.papers):,} papers"
        lacking = ", ".join(f"{n:,} without a {aspect}" for aspect, n in self.lacking.items())
        return f"{line}, and {self.left_out:,} left out ({lacking})" if self.left_out else line

    def texts(self) -> dict[str, list[str]]:
        """The nodes' texts by type, in the corpus's order. A claim's supports come first."""
        claims = [claim for paper in self.papers for claim in paper.claims]
        texts = {
            "paper": [paper.overview for paper in self.papers],
            "claim": [claim.text for claim in claims],
            "method": [paper.method for paper in self.papers],
            "result": [paper.result for paper in self.papers],
            "evidence": [text for claim in claims for text in claim.supports + claim.challenges],
            "implication": [text for claim in claims for text in claim.implications],
        }
        return {kind: nodes for kind, nodes in texts.items() if nodes}

    @functools.cached_property
    def splits(self) -> dict[str, np.ndarray]:
        """Indices of 70%, 10% and 20% of the papers, shuffled by id and not by the file's order."""
        order = np.argsort([hashlib.sha256(paper.id.encode()).hexdigest() for paper in self.papers])
        parts = np.split(order, [len(order) * 7 // 10, len(order) * 8 // 10])
        return dict(zip(SPLITS, parts, strict=True))


def read_corpus(
    path: str | os.PathLike,
    *,
    columns: Mapping[str, str] | None = None,
    sections: Mapping[str, str] | None = None,
) -> Corpus:
    """Reads one paper per record. `columns` maps our names to the file's, where they differ.

    `sections` maps the labels of an abstract's sentences to the parts of a paper.
    """
    for part in (sections or {}).values():
        require_choice(f"A label in {option('sections')}", part, _PARTS)
    parts = _SECTIONS | {column_key(label): part for label, part in (sections or {}).items()}
    file, names = local_path(path), dict(COLUMNS)
    for ours, theirs in (columns or {}).items():
        require_choice(f"A name in {option('columns')}", ours, tuple(COLUMNS))
        names[ours] = (column_key(theirs),)

    papers: list[Paper] = []
    cites = []
    places: dict[str, str] = {}
    seen: dict[str, None] = {}
    lacking: Counter[str] = Counter()
    known = set(itertools.chain(*names.values()))
    unused: dict[str, None] = {}  # Keys of claims.
    for place, record in read_records(file, known, names["id"]):
        try:
            require(isinstance(record, dict), "a paper must be an object with named fields.")
            cells = _by_key(record, known)
            if cells.keys() & names["sentences"] and not cells.keys() & names["method"]:
                cells |= _by_section(cells, names, parts)
            if not seen and not cells.keys() & names["id"]:
                _check_columns(cells, names, ["id"])
            seen |= dict.fromkeys(cells)
            paper = _paper({ours: _first(cells, theirs) for ours, theirs in names.items()}, unused)
            first = places.get(paper.id)
            require(not first, f"the id {paper.id!r} is also on {first}. Keep one of the two.")
        except InputError as error:
            raise InputError(f"{file}, {place}: {error}") from error
        places[paper.id] = place
        require(len(places) <= MOST_PAPERS, f"{file} has over {MOST_PAPERS:,} papers. Sample it.")
        missing = [aspect for aspect in ASPECTS if not paper.text(aspect)]
        lacking.update(missing)
        if not missing:
            papers.append(paper)
            cites.append(_first(cells, names["cites"]))

    require(places, f"{file} holds no papers.")
    _check_columns(seen, names, [*_REQUIRED, *(columns or {})])
    require(
        len(papers) >= FEWEST_PAPERS,
        f"{file} has {len(papers)} papers with a claim, a method and a result, of {len(places)} "
        f"in all. The study needs at least {FEWEST_PAPERS}.",
    )
    _note_unused(file, [key for key in seen if key not in known], list(unused))
    _note_spellings(file, {paper.field for paper in papers})
    return Corpus(file.name, tuple(papers), len(places) - len(papers), dict(lacking), tuple(cites))


def _by_section(
    cells: Mapping[str, Any], names: Mapping[str, tuple], parts: Mapping[str, str]
) -> dict:
    """The cells that an abstract's labelled sentences stand for. Each conclusion is a claim."""
    _check_columns(cells, names, ["labels"])
    sentences, labels = (_items(_first(cells, names[key]), key) for key in ("sentences", "labels"))
    require(len(sentences) == len(labels), f"{len(sentences)} sentences have {len(labels)} labels.")
    found: dict[str, list] = {part: [] for part in _PARTS}
    for sentence, label in zip(sentences, labels, strict=True):
        require(
            column_key(label) in parts,
            f"the label {label!r} is unknown. Give {option('sections', {'LABEL': 'PART'})}, with "
            "one of "
            f"{', '.join(_PARTS)}.",
        )
        found[parts[column_key(label)]].append(sentence)
    own = {names[part][0]: texts for part, texts in found.items() if part != "none"}
    own = {key: texts for key, texts in own.items() if _is_null(cells.get(key))}
    digest = hashlib.sha256(repr(sentences).encode()).hexdigest()[:16]
    return (
        own if cells.keys() & names["id"] or names["id"] != COLUMNS["id"] else own | {"id": digest}
    )


def _note_unused(file: Path, columns: list[str], claim_keys: list[str]) -> None:
    if columns := [key for key in columns if not INDEX_NAME.fullmatch(key)]:
        warn(
            f"Not used from {file}: {list_names(columns)}. "
            f"{option('columns', {'OURS': 'THEIRS'})} gives one a role."
        )
    if claim_keys:
        warn(
            f"Not used from the claims of {file}: {list_names(claim_keys)}. A claim's keys are "
            f"{', '.join(_CLAIM_KEYS)}."
        )


def _note_spellings(file: Path, fields: set[str]) -> None:
    """They may be one field, or two such as C and C++, so they are only pointed out."""
    keys = {field: column_key(unicodedata.normalize("NFKC", field)) for field in sorted(fields)}
    counts = Counter(keys.values())
    if alike := [field for field, key in keys.items() if counts[key] > 1]:
        warn(
            f"Fields in {file} differ only in case or punctuation, and each gets its own hard "
            f"pools: {list_names(alike)}. Give a field one spelling."
        )


def _by_key(record: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Names that differ only in case or punctuation are one, and can't hold two values."""
    cells: dict[str, Any] = {}
    for name, value in record.items():
        key = column_key(name)
        if key not in known or _is_null(cells.get(key)):
            cells[key] = value
        elif not _is_null(value):
            require(
                value == cells[key],
                f"{name!r} is there twice, spelt differently. Keep one of the two.",
            )
    return cells


def _check_columns(cells: Mapping, names: Mapping[str, tuple], needed: list[str]) -> None:
    for ours in needed:
        require(
            cells.keys() & names[ours],
            f"no column is named {' or '.join(names[ours])}; there are {list(cells)[:20]}. "
            f"Name yours with {option('columns', {ours: 'NAME'})}.",
        )


def _first(cells: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    return next((cells[name] for name in names if not _is_null(cells.get(name))), None)


def _is_null(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip().lower() in _NULLS
    return value is None or value != value


def _paper(cells: Mapping[str, Any], unused: dict[str, None]) -> Paper:
    text = {name: " ".join(texts_of(cells[name], name)) for name in _TEXTS}
    require(text["id"], "the paper has no id. Give it one.")
    listed = (_claim(item, unused) for item in _items(cells["claims"], "claims"))
    claims = tuple(claim for claim in listed if claim.text)
    nodes = 3 + sum(1 + sum(map(len, claim[1:])) for claim in claims)
    require(nodes <= MOST_NODES, f"{nodes:,} nodes; a paper may have {MOST_NODES:,}. Shorten it.")
    overview = " ".join(filter(None, (text["title"], text["summary"])))
    return Paper(text["id"], overview, text["field"], text["method"], text["result"], claims)


def _claim(item: Any, unused: dict[str, None]) -> Claim:
    """Adds to `unused` the keys that the claim has no place for."""
    if not isinstance(item, dict):
        return Claim("" if _is_null(item) else " ".join(texts_of(item, "a claim")))
    parts = _by_key(item, _CLAIM_KEYS)
    unused |= dict.fromkeys(str(name) for name in item if column_key(name) not in _CLAIM_KEYS)
    require("description" in parts, f"a claim has {list(parts)}, but needs a `description`.")
    # Evidence such as "None" or "N/A" stays: it is what the audit of placeholders looks for.
    lists = [texts_of(parts.get(name), name) for name in _CLAIM_LISTS]
    return Claim(" ".join(texts_of(parts["description"], "description")), *lists)


def texts_of(value: Any, name: str) -> tuple[str, ...]:
    """The non-empty texts of one value, or of a list."""
    texts = []
    for item in _items(value, name):
        require(isinstance(item, str | int | float), f"{name} must be text, or a list of texts.")
        # A table with gaps turns the id 7 into 7.0.
        text = str(int(item) if isinstance(item, float) and item.is_integer() else item)
        # JSON can spell half a surrogate pair, which no tokeniser or file accepts.
        text = text.encode(errors="replace").decode()
        texts.append(" ".join(unicodedata.normalize("NFC", text).split()))
    return tuple(filter(None, texts))


def _items(value: Any, name: str) -> list:
    if isinstance(value, str) and _STRUCTURED.match(value.strip()):
        value = _parse(value.strip(), name)
    items = value if isinstance(value, list) else [value]
    return [item for item in items if item is not None and item == item]


def _parse(text: str, name: str) -> Any:
    """A list that was saved in one cell, as JSON or as pandas prints it."""
    try:
        return json.loads(text, strict=False, parse_int=str)
    except (ValueError, RecursionError) as error:
        problem = InputError(f"{name} starts as a list but is broken ({error}). Save it as JSON.")
    try:
        kinds = [t.type for t in tokenize.generate_tokens(io.StringIO(text).readline)]
        value = ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError):
        if name != "claims":
            return text  # Such as a translated title: ["Burn-out" in nurses].
        raise problem from None
    # NumPy prints ['a' 'b'], which Python would read as one text.
    strings = [kind == tokenize.STRING for kind in kinds if kind != tokenize.NL]
    if any(a and b for a, b in itertools.pairwise(strings)):
        raise problem
    return value
