"""Objectives, encoders, simulators and probes in a user's file, named as `FILE.py:Class`."""

import ast
import functools
import hashlib
import itertools
import runpy
import site
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jepa_readability.runtime.errors import blaming, require
from jepa_readability.runtime.files import local_path, write_bytes

_PACKAGE = __name__.partition(".")[0]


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


def imported_files(name: str) -> list[Path]:
    """The user's own modules that the file imports, directly or not. Installed ones don't count."""
    file = _file(name)
    installed = tuple(
        {*site.getsitepackages(), site.getusersitepackages(), sys.base_prefix + "/lib"}
    )
    roots = [file.parent, *(Path(path) for path in sys.path if not path.startswith(installed))]
    found = [file.resolve()]
    for path in found:
        for level, parts in _imports(path):
            homes = [path.parents[level - 1]] if level else roots if parts[0] != _PACKAGE else []
            for home, end in itertools.product(homes, range(1, len(parts) + 1)):
                stem = home.joinpath(*parts[:end])
                modules = (x.resolve() for x in (stem / "__init__.py", stem.with_suffix(".py")))
                found += [x for x in modules if x.is_file() and x not in found]
    return found[1:]


def _imports(file: Path) -> Iterator[tuple[int, list[str]]]:
    """Each import's leading dots, and the parts of its name."""
    with blaming(f"{file} failed"):
        tree = ast.parse(file.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                dotted = f"{getattr(node, 'module', None) or ''}.{alias.name}"
                yield getattr(node, "level", 0), dotted.strip(".").split(".")


def imports_digest(name: str) -> str:
    """A hash of `imported_files`, or nothing if there are none."""
    sources = [path.read_bytes() for path in imported_files(name)]
    return _digest(b"\0".join(sources)) if sources else ""


def short_name(name: str) -> str:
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
    _defined(name)  # Names a syntax error.
    return _code(kept) == _code(_file(name).read_bytes())


def _code(source: bytes) -> str:
    """Never stored, since it differs between releases of Python."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = node.body[ast.get_docstring(node) is not None :]
    return ast.dump(tree)


def _defined(name: str) -> Any:
    file, _, wanted = name.rpartition(":")
    return _run(local_path(file).absolute(), fingerprint(name) + imports_digest(name)).get(wanted)


def load_function(name: str) -> Callable:
    require(callable(function := _defined(name)), f"{name} is no function.")
    return function


def load_class(name: str, base: type = object) -> Any:
    """The class, which must extend `base`."""
    (file, _, wanted), cls = name.rpartition(":"), _defined(name)
    kind = "a class" if base is object else f"a subclass of `{base.__name__}`"
    require(
        isinstance(cls, type) and issubclass(cls, base), f"{file} must define {wanted} as {kind}."
    )
    return cls


@functools.cache
def _run(file: Path, _source: str) -> dict[str, Any]:
    # In a notebook, a neighbour may have changed since it was imported.
    for path in imported_files(f"{file}:"):
        if path.parent == file.parent.resolve():
            sys.modules.pop(path.stem, None)
    sys.path.append(str(file.parent))  # So that it can import its neighbours, as a script can.
    try:
        with blaming(f"{file} failed"):
            return runpy.run_path(str(file))
    finally:
        sys.path.remove(str(file.parent))
