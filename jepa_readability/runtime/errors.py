"""The one exception that means "the user can fix this", and warnings."""

import warnings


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
