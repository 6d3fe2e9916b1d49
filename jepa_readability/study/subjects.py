"""The encoders, checkpoints or embeddings that one call of `probe` scores, each by its setting."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jepa_readability.formats.reading import Location
from jepa_readability.runtime.config import coerce
from jepa_readability.runtime.errors import require
from jepa_readability.runtime.options import option
from jepa_readability.scoring.encoding import UNNAMED
from jepa_readability.study.encoders import kind_of
from jepa_readability.study.evaluate import by_name, refuse_names_of_references


class Subject(NamedTuple):
    given: Any
    kind: str  # One of `KINDS`.
    step: int | None = None


def subjects_of(argument: str, given: Any, checkpoint: Any) -> dict[str, Subject]:
    """`given` is one thing, a dict or a list of names. A run is taken at each `checkpoint`."""
    if isinstance(given, list | tuple) and given and all(isinstance(x, Location) for x in given):
        named = {os.fspath(name): name for name in given}
        require(len(named) == len(given), f"{option(argument)} names the same one twice.")
        given = named if len(named) > 1 else given[0]
    is_several = isinstance(given, Mapping) and argument != "tokens"
    steps = (
        [None] if checkpoint is None else coerce(f"Each {option('checkpoint')}", checkpoint, (0,))
    )
    require(steps, f"{option('checkpoint')} is empty.")

    subjects: dict[str, Subject] = {}
    for name, thing in (by_name(given) if is_several else {UNNAMED: given}).items():
        kind = kind_of(thing) if argument == "encoder" else argument
        if kind == "run" and len(steps) > 1:
            subjects |= {f"{name} step {x}".strip(): Subject(thing, kind, x) for x in steps}
        else:
            subjects[name] = Subject(thing, kind, steps[0] if kind == "run" else None)
    refuse_names_of_references({name: subject.kind for name, subject in subjects.items()})
    return subjects


def leading_kind(kinds: Sequence[str]) -> str:
    """The one that decides the images, since it can take only those that it was trained on."""
    ranked = ("run", "checkpoint", *(kind for kind in kinds if kind != "raw"), "raw")
    return next(kind for kind in ranked if kind in kinds)
