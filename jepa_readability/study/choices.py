"""The config keys that a caller of `probe` chose. Each either applies or is refused."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

from jepa_readability.runtime.config import Keys, refuse_unused
from jepa_readability.runtime.errors import require
from jepa_readability.runtime.options import option
from jepa_readability.study.resolving import typed_keys

# The arguments of `probe` that are short for a key.
_SHORTHANDS = {
    "data": "data.path",
    "steps": "probe.steps",
    "spots": "measure.spots",
    "events": "probe.events",
    "shots": "probe.shots",
}


class Choices(NamedTuple):
    values: Keys  # In their types.
    names: Mapping[str, str]  # By key, the argument or the key that the caller gave.

    @classmethod
    def of(cls, overrides: Keys, defaults: Keys, **shorthands: Any) -> Self:
        require("encoder.module" not in overrides, f"Name the encoder with {option('encoder')}.")
        values = typed_keys(overrides, defaults)
        names = {key: key for key in values}
        for argument, given in shorthands.items():
            if given is None:
                continue
            key = _SHORTHANDS[argument]
            value = typed_keys({key: given}, defaults)[key]
            require(
                values.setdefault(key, value) == value,
                f"{option(argument)} and {option(key)} disagree. Give only one of them.",
            )
            names[key] = argument
        return cls(values, names)

    def require_same(self, held: Keys, source: str, remedy: str = "Leave it out.") -> None:
        """A choice may repeat one of the values that `source` holds, but can't change it."""
        for key in self.values.keys() & held.keys():
            fault = f"{option(self.names[key])} can't change {source}"
            require_same(key, self.values[key], held[key], fault, remedy)

    def refuse_all_but(self, applied: Collection[str], work: str) -> None:
        refuse_unused(
            [option(name) for key, name in self.names.items() if key not in applied], work
        )


def require_same(key: str, chosen: Any, value: Any, fault: str, remedy: str) -> None:
    # A file may hold a number in float32.
    close = isinstance(chosen, float) and math.isclose(chosen, value, rel_tol=1e-6)
    shown = ",".join(map(str, value)) if isinstance(value, tuple) else value
    require(close or chosen == value, f"{fault}, where {key} is {shown}. {remedy}")
