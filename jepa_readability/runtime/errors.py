"""The one exception that means "the user can fix this", and warnings."""

import sys


class InputError(ValueError):
    """A mistake in a flag, a config or a file. The message names the cause and the remedy."""


def warn(*messages: str) -> None:
    """Tells the user of something that stops nothing, apart from the results."""
    for message in messages:
        print(f"warning: {message}", file=sys.stderr)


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
