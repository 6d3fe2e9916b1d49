"""The one exception that means "the user can fix this", and warnings."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence


class InputError(ValueError):
    """A mistake in a flag, a config or a file. The message names the cause and the remedy."""


class InputWarning(UserWarning):
    """Something in the input that stops nothing, and that the user should know."""


def warn(*messages: str) -> None:
    """Issues each as an `InputWarning`. It is about the input, so it names no line of code."""
    for message in messages:
        warnings.warn_explicit(message, InputWarning, "jepa_readability", 0)


def require(condition: object, message: str) -> None:
    """Raises `InputError(message)` unless `condition` holds."""
    if not condition:
        raise InputError(message)


def require_range(name: str, value: float, low: float, high: float) -> None:
    """Raises `InputError` unless `low <= value <= high`, which NaN never is."""
    require(low <= value <= high, f"{name} must be between {low:,} and {high:,}, not {value}.")


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    """Raises `InputError` unless `value` is one of `choices`."""
    require(value in choices, f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def cause(error: BaseException) -> str:
    """Another library's error, in part of a line."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


@contextlib.contextmanager
def blaming(fault: str, remedy: str = "") -> Iterator[None]:
    """Makes an `InputError` of any failure in a user's code or a library that raises many kinds."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{fault} ({cause(error)}). {remedy}".strip()) from error


def list_names(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    shown = ", ".join(name if name.isprintable() else repr(name) for name in names[:20])
    return (shown or "nothing") + (f" and {len(names) - 20:,} more" if len(names) > 20 else "")
