"""Objectives, encoders, simulators and probes in a user's file, named as `FILE.py:Class`."""

import ast
import contextlib
import dataclasses
import functools
import hashlib
import re
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn

from jepa_readability.models import Encoder
from jepa_readability.models.adapter import Adapter
from jepa_readability.objectives import Objective
from jepa_readability.runtime.errors import InputError, require
from jepa_readability.runtime.files import local_path, write_bytes
from jepa_readability.study.config import Keys, flatten, require_known
from jepa_readability.study.defaults import OBJECTIVES, defaults, field_value


def is_custom(name: object) -> bool:
    return isinstance(name, str) and ".py:" in name


def anchored(name: str, folder: Path) -> str:
    """`name`, with a relative file taken from `folder`."""
    file, colon, cls = name.rpartition(":") if is_custom(name) else (name, "", "")
    return f"{folder.absolute() / local_path(file)}{colon}{cls}"


def _file(name: str) -> Path:
    file, _, cls = name.rpartition(":")
    path = local_path(file)
    require(path.is_file(), f"There is no file {path}, which {cls} should be in.")
    return path


def _digest(source: bytes) -> str:
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()[:16]


def fingerprint(name: str) -> str:
    """A hash of the source."""
    return _digest(_file(name).read_bytes())


def short(name: str) -> str:
    """What identifies a class wherever its file lies."""
    return f"{_file(name).name}:{name.rpartition(':')[2]}"


def kept_source(role: str, home: Path, config: Mapping[str, Any]) -> Path:
    """Where a setting's folder keeps the objective, encoder or data that `config` was made with."""
    return home / f"{role}-{config.get(f'{role}_source')}.py"


def keep_source(role: str, name: str, home: Path, config: Mapping[str, Any]) -> None:
    source = _file(name).read_bytes()
    if _digest(source) == config[f"{role}_source"]:
        write_bytes(kept_source(role, home, config), source)


def is_kept(role: str, name: str, home: Path, config: Mapping[str, Any]) -> bool:
    """Whether the file is the kept source, but for comments, docstrings and layout."""
    copy = kept_source(role, home, config)
    if not copy.exists() or _digest(kept := copy.read_bytes()) != config[f"{role}_source"]:
        return False
    load(name, object)  # Names a syntax error.
    return _code(kept) == _code(_file(name).read_bytes())


def _code(source: bytes) -> str:
    """Never stored, since it differs between releases of Python."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = node.body[ast.get_docstring(node) is not None :]
    return ast.dump(tree)


def load(name: str, base: type = Objective) -> Any:
    """The class, which must extend `base`."""
    file, _, wanted = name.rpartition(":")
    cls = _run(local_path(file).absolute(), fingerprint(name)).get(wanted)
    kind = "a class" if base is object else f"a subclass of `{base.__name__}`"
    require(
        isinstance(cls, type) and issubclass(cls, base), f"{file} must define {wanted} as {kind}."
    )
    return cls


@functools.cache
def _run(file: Path, _source: str) -> dict[str, Any]:
    sys.path.append(str(file.parent))  # So that it can import its neighbours, as a script can.
    try:
        return runpy.run_path(str(file))
    except Exception as error:  # The user's own code may raise anything.
        raise InputError(f"{file} failed with {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(file.parent))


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
        f"{cls.__name__} declares an encoder of its own, but it gets the config's. Write "
        "`encoder: nn.Module`, and name yours with --config.encoder=FILE.py:Class.",
    )


def build(name: str, encoder: nn.Module, fields: dict) -> Objective:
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


def encoder_keys(name: str, chosen: Keys) -> Keys:
    """The `encoder.*` keys of a user's encoder: its fields' plain defaults, under `chosen`."""
    fields = [
        f for f in dataclasses.fields(load(name, nn.Module)) if f.name not in ("parent", "name")
    ]
    known = {f"encoder.{field.name}": field.default for field in fields}

    def value(key: str, given: Any) -> Any:
        return given if type(given) is type(known[key]) is str else field_value(key, given)

    keys: Keys = {}
    for key, default in known.items():
        with contextlib.suppress(InputError):  # Such as a function, which no flag can spell.
            keys[key] = value(key, default)
    for key, given in chosen.items():
        require_known("config key", key, known, hint=f"Your encoder has {list(known)}.")
        keys[key] = value(key, given)
    return keys | {"encoder.module": name}


def build_encoder(name: str, keys: Mapping[str, Any], image_shape: tuple[int, ...]) -> Adapter:
    cls = load(name, nn.Module)
    fields = tuple((f.name, keys[f.name]) for f in dataclasses.fields(cls) if f.name in keys)
    return _adapter(cls, fields, tuple(image_shape))


@functools.cache
def _adapter(cls: Any, fields: tuple, image_shape: tuple[int, ...]) -> Adapter:
    try:
        module = cls(**dict(fields))
    except TypeError as error:
        raise InputError(
            f"Can't build {cls.__name__}: {error}. encoder.KEY sets a field."
        ) from error
    return Adapter.around(module, image_shape)
