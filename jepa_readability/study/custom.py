"""Objectives from the user's own files, which a config names as `FILE.py:Class`."""

import dataclasses
import functools
import hashlib
import runpy
from pathlib import Path

from jepa_readability.errors import InputError, require
from jepa_readability.files import local_path
from jepa_readability.models import Encoder
from jepa_readability.objectives import Objective


def is_custom(name: object) -> bool:
    return isinstance(name, str) and ".py:" in name


def anchored(name: object, folder: Path) -> object:
    """`name`, with a relative file taken from `folder`."""
    if not is_custom(name):
        return name
    file, _, cls = str(name).rpartition(":")
    return f"{folder / local_path(file)}:{cls}"


def fingerprint(name: str) -> dict[str, str]:
    """What identifies the objective wherever its file lies: its name, and a hash of its source."""
    file, _, cls = name.rpartition(":")
    path = local_path(file)
    require(path.is_file(), f"There is no file {path}, which the objective {cls} should be in.")
    digest = hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]
    return {"objective": f"{path.name}:{cls}", "objective_source": digest}


def load(name: str) -> type[Objective]:
    return _load(name, fingerprint(name)["objective_source"])


def build(name: str, encoder: Encoder, fields: dict) -> Objective:
    cls = load(name)
    known = [f.name for f in dataclasses.fields(cls) if f.name not in ("parent", "name", "encoder")]
    for key in fields:
        require(key in known, f"Unknown config key custom.{key}. {cls.__name__} has {known}.")
    try:
        return cls(encoder=encoder, **fields)  # type: ignore[call-arg]
    except TypeError as error:
        raise InputError(
            f"Can't build {name}: {error}. It needs a field `encoder`, and custom.KEY sets others."
        ) from error


@functools.cache
def _load(name: str, _source: str) -> type[Objective]:
    file, _, wanted = name.rpartition(":")
    try:
        cls = runpy.run_path(str(local_path(file))).get(wanted)
    except Exception as error:  # The user's own code may raise anything.
        raise InputError(f"{file} failed with {type(error).__name__}: {error}") from error
    if not (isinstance(cls, type) and issubclass(cls, Objective)):
        raise InputError(f"{file} must define {wanted} as a subclass of `objectives.Objective`.")
    return cls
