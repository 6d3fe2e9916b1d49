"""Names an option in a message as the caller would type it.

The same refusal reaches a Python caller as `missing=-1`, a caller of `run` as
`overrides={'data.missing': -1}`, and a command's user as a flag. Each message calls `option`, and
the interface that the user came through sets the spelling.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

# From an argument's name or a dotted config key, and a value or None, to text.
Spelling = Callable[[str, object], str]

LISTING = "list"  # With a command as its value: where its settings and keys are listed.
# Where the arguments of `score` and `evaluate` are not simply the last part of a config key.
_ARGUMENTS = {"data.group": "groups", "events": "max_rows", "plant": "plants"}
_spelling: contextvars.ContextVar[Spelling | None] = contextvars.ContextVar(
    "spelling", default=None
)


def option(name: str, value: object = None) -> str:
    """The text for an argument or a config key, with its value if one is given."""
    spell = _spelling.get() or _as_argument
    return spell(name, value)


@contextlib.contextmanager
def spelt(spelling: Spelling) -> Iterator[None]:
    """Sets the spelling, unless an outer interface has set one."""
    token = _spelling.set(_spelling.get() or spelling)
    try:
        yield
    finally:
        _spelling.reset(token)


@contextlib.contextmanager
def arguments_of(function: str) -> Iterator[None]:
    """For a call that is made in the user's place, and whose options they must pass themselves."""
    token = _spelling.set(lambda name, value: f"`{function}`'s {_as_argument(name, value)}")
    try:
        yield
    finally:
        _spelling.reset(token)


def as_override(name: str, value: object) -> str:
    """The spelling of the functions that take config keys in `overrides`."""
    if "." in name and value is not None:
        return f"`overrides={{{name!r}: {value!r}}}`"
    return _as_keyword(name, value)


def _as_argument(name: str, value: object) -> str:
    return _as_keyword(_ARGUMENTS.get(name, name.rpartition(".")[2]), value)


def _as_keyword(name: str, value: object) -> str:
    if name == LISTING:
        return "the reference pages of the manual"
    return f"`{name}`" if value is None else f"`{name}={value!r}`"
