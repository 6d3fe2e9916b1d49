"""The one exception that means "the user can fix this", and warnings and notes."""

import contextlib
import contextvars
import logging
import numbers
import warnings
from collections.abc import Iterator, Sequence

LOGGER = logging.getLogger("jepa_readability")
_collected: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("said", default=None)


class InputError(ValueError):
    """A mistake in an argument, a config or a file. The message names the cause and the remedy.

    Examples:
      >>> jr.score(np.ones((5, 4)), {"y": np.arange(5)})
      Traceback (most recent call last):
      jepa_readability.runtime.errors.InputError: `embeddings` has 5 rows; a probe needs 30.
    """


class InputWarning(UserWarning):
    """Something in the input that stops nothing, and that the user should know.

    Examples:
      >>> import warnings
      >>> images = np.random.default_rng(0).random((120, 8, 8))
      >>> with warnings.catch_warnings(record=True, action="always") as said:
      ...     data = jr.Dataset(images, {"same": np.ones(120)})
      >>> print(said[0].message)
      The factor same of `factors` is constant, and is left out.
    """


def warn(*messages: str) -> None:
    """Issues each as an `InputWarning`. It is about the input, so it names no line of code."""
    for message in messages:
        warnings.warn_explicit(message, InputWarning, "jepa_readability", 0)
    if (collected := _collected.get()) is not None:
        collected.extend(messages)


@contextlib.contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """Also lists the warnings that are issued inside, so that an object can show them later."""
    collected: list[str] = []
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)


def note(message: str) -> None:
    """Logs how the work is done. The commands show it, and a library call only if asked to."""
    LOGGER.info(message)


def require(condition: object, message: str) -> None:
    """Raises `InputError(message)` unless `condition` holds."""
    if not condition:
        raise InputError(message)


def require_range(name: str, value: float, low: float, high: float) -> None:
    """Raises `InputError` unless `low <= value <= high`, which NaN never is."""
    require(isinstance(value, numbers.Real), f"{name} must be a number, not {type_name(value)}.")
    require(low <= value <= high, f"{name} must be between {low:,} and {high:,}, not {value}.")


def require_whole(name: str, value: int, low: int, high: int) -> None:
    """Raises `InputError` unless `value` is an integer from `low` to `high`."""
    require(isinstance(value, numbers.Integral), f"{name} must be a whole number, not {value!r}.")
    require_range(name, value, low, high)


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    """Raises `InputError` unless `value` is one of `choices`."""
    known = isinstance(value, str) and value in choices
    require(known, f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def type_name(value: object) -> str:
    """For a message about an argument of the wrong type."""
    return f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__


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
