"""Objectives from the user's own files, which a config names as `FILE.py:Class`."""

import ast
import dataclasses
import functools
import hashlib
import re
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jepa_readability.models import Encoder
from jepa_readability.objectives import Objective
from jepa_readability.runtime.errors import InputError, require
from jepa_readability.runtime.files import local_path, write_bytes
from jepa_readability.study.config import flatten
from jepa_readability.study.defaults import OBJECTIVES, defaults

SOURCE = "objective_source"


def is_custom(name: object) -> bool:
    return isinstance(name, str) and ".py:" in name


def anchored(name: object, folder: Path) -> object:
    """`name`, with a relative file taken from `folder`."""
    if not is_custom(name):
        return name
    file, _, cls = str(name).rpartition(":")
    return f"{folder / local_path(file)}:{cls}"


def _file(name: str) -> Path:
    file, _, cls = name.rpartition(":")
    path = local_path(file)
    require(path.is_file(), f"There is no file {path}, which the objective {cls} should be in.")
    return path


def _digest(source: bytes) -> str:
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()[:16]


def fingerprint(name: str) -> dict[str, str]:
    """What identifies the objective wherever its file lies: its name, and a hash of its source."""
    path, cls = _file(name), name.rpartition(":")[2]
    return {"objective": f"{path.name}:{cls}", SOURCE: _digest(path.read_bytes())}


def kept_source(home: Path, config: Mapping[str, Any]) -> Path:
    """Where a setting's folder keeps the source that `config` was made with."""
    return home / f"objective-{config.get(SOURCE)}.py"


def keep_source(name: str, home: Path, config: Mapping[str, Any]) -> None:
    source = _file(name).read_bytes()
    if _digest(source) == config[SOURCE]:
        write_bytes(kept_source(home, config), source)


def is_kept(name: str, home: Path, config: Mapping[str, Any]) -> bool:
    """Whether the file is the kept source, but for comments, docstrings and layout."""
    copy = kept_source(home, config)
    if not copy.exists() or _digest(kept := copy.read_bytes()) != config[SOURCE]:
        return False
    load(name)  # Names a syntax error.
    return _code(kept) == _code(_file(name).read_bytes())


def _code(source: bytes) -> str:
    """Never stored, since it differs between releases of Python."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = node.body[ast.get_docstring(node) is not None :]
    return ast.dump(tree)


def load(name: str) -> type[Objective]:
    return _load(name, fingerprint(name)[SOURCE])


def _default(cls: type, key: str) -> Any:
    """The default that the user's classes give a field, or None."""
    field = {field.name: field for field in dataclasses.fields(cls)}.get(key)
    if field and field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    own = (c for c in cls.__mro__ if not any(issubclass(o, c) for o in OBJECTIVES.values()))
    return next((vars(c)[key] for c in own if key in vars(c)), None)


def declared(name: str) -> dict[str, Any]:
    """The config keys for which a subclass of a built-in objective has defaults of its own."""
    cls = load(name)
    families = tuple(f"{key}." for key, base in OBJECTIVES.items() if issubclass(cls, base))
    keys = {k: _default(cls, k.partition(".")[2]) for k in defaults() if k.startswith(families)}
    if "ijepa." in families and (masking := _default(cls, "masking")) is not None:
        keys |= flatten(dataclasses.asdict(masking), "masks.")
    return {key: value for key, value in keys.items() if value is not None}


def _check_encoder(cls: type) -> None:
    """The config's encoder is the one that is probed, and would silently replace any other."""
    default = _default(cls, "encoder")
    hint = next((f.type for f in dataclasses.fields(cls) if f.name == "encoder"), None)
    # Under `from __future__ import annotations`, a hint is text.
    if isinstance(hint, str):
        fits = any(word in ("Encoder", "Module", "Any") for word in re.findall(r"\w+", hint))
    else:
        fits = hint is Any or not isinstance(hint, type) or issubclass(Encoder, hint)
    require(
        fits and (default is None or (type(default) is Encoder and default == Encoder())),
        f"{cls.__name__} declares an encoder of its own, but a study trains only the built-in one. "
        "Write `encoder: Encoder`, and size it with the encoder.* keys. `probe` reads any encoder.",
    )


def build(name: str, encoder: Encoder, fields: dict) -> Objective:
    cls = load(name)
    _check_encoder(cls)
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
