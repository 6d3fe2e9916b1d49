"""The values in JSON Lines or in JSON, each with its line, which `json.load` would forget."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from jepa_readability.runtime.errors import InputError, require

# Where files were joined, each may start with a byte-order mark.
_BETWEEN = re.compile(r"[\s,\ufeff]*")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        for key, value in pairs:
            require(value == members[key], f"the key {key!r} has two values. Keep one of the two.")
    return members


# Whole numbers stay text, which is how they are used, and so may have any number of digits.
_DECODER = json.JSONDecoder(parse_int=str, object_pairs_hook=_object)


def read_values(file: TextIO) -> Iterator[tuple[int, Any]]:
    """Each top-level value, or each element if it is an array. JSON Lines are streamed."""
    first = next(filter(None, map(str.strip, file)), "")
    file.seek(0)
    by_line = first.startswith("{") and first.endswith("}")
    for number, text in enumerate(file if by_line else [file.read()], 1):
        yield from _values(file.name, text, number)


def _values(name: str, text: str, first_line: int) -> Iterator[tuple[int, Any]]:
    line, counted, end, in_array = first_line, 0, 0, False
    try:
        while (start := _BETWEEN.match(text, end).end()) < len(text) or in_array:  # type: ignore[union-attr]
            line, counted = line + text.count("\n", counted, start), start
            if text.startswith("]" if in_array else "[", start):
                end, in_array = start + 1, not in_array
            else:
                value, end = _DECODER.raw_decode(text, start)
                yield line, value
    except json.JSONDecodeError as error:
        line = first_line + text.rstrip().count("\n", 0, error.pos)
        raise InputError(
            f"{name}, line {line}: not valid JSON ({error.msg}). Mend that record."
        ) from error
    except RecursionError as error:
        raise InputError(f"{name}, line {line}: nested too deeply. Flatten that record.") from error
    except InputError as error:
        raise InputError(f"{name}, line {line}: {error}") from error
