"""Configs as `ConfigDict`s and as dotted keys, and reading a flag's text as a key's value."""

import ast
import contextlib
import difflib
import math
from collections.abc import Collection, Mapping
from typing import Any

from ml_collections import ConfigDict

from jepa_readability.runtime import devices
from jepa_readability.runtime.errors import InputError, require, type_name
from jepa_readability.runtime.options import LISTING, option

Keys = dict[str, Any]  # Config values by dotted key, as flags name them.


def flatten(nested: Any, prefix: str = "") -> Keys:
    """A dictionary or `ConfigDict` with dotted keys in place of its nesting."""
    flat: Keys = {}
    for key, value in nested.items():
        if hasattr(value, "items"):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def set_up(*chosen: Any) -> None:
    """Sets up the devices, with whatever in the user's own configs must come before JAX starts."""
    for config in chosen:
        is_mapping = config is None or hasattr(config, "items")
        require(is_mapping, f"Config keys must come as a dict, not as {type_name(config)}.")
    devices.set_up()
    for key, value in (item for config in chosen for item in flatten(config or {}).items()):
        if key.endswith("plan.deterministic") and any(coerce(key, value, (False,))):
            devices.make_deterministic()


def nest(keys: Keys) -> ConfigDict:
    """The inverse of `flatten`. The result is locked, so that a misspelt key is an error."""
    config = ConfigDict(sort_keys=False)
    for key, value in keys.items():
        *sections, name = key.split(".")
        part = config
        for section in sections:
            if section not in part:
                part[section] = ConfigDict(sort_keys=False)
            part = part[section]
        part[name] = value
    return config.lock()


def section(keys: Keys, name: str) -> Keys:
    """The keys that start with `name.`, less that prefix."""
    return {k.removeprefix(f"{name}."): v for k, v in keys.items() if k.startswith(f"{name}.")}


def require_known(kind: str, name: str, known: Collection[str], hint: str) -> None:
    """Refuses a misspelt name, and offers the nearest known ones."""
    if name not in known:
        near = [k for k in known if k.endswith(f".{name}")]
        near = near or difflib.get_close_matches(name, known) or [k for k in known if name in k]
        hint = f"Did you mean {' or '.join(near[:5])}?" if near else hint
        raise InputError(f"Unknown {kind} {name!r}. {hint}")


def typed(chosen: Mapping[str, Any], defaults: Keys, command: str = "run") -> Keys:
    """A user's values, each in the type of its key's default. Unknown keys are refused."""
    for key in chosen:
        require_known("config key", key, defaults, f"See {option(LISTING, command)}.")
    return {key: coerce(key, value, defaults[key]) for key, value in chosen.items()}


def refuse_unused(options: Collection[str], work: str) -> None:
    """Refuses options that `work` would ignore."""
    remedy = "Leave them out." if len(options) > 1 else "Leave it out."
    require(not options, f"{', '.join(options)} would have no effect on {work}. {remedy}")


def coerce(name: str, value: Any, example: Any) -> Any:
    """`value`, which may be text from a flag, as the type of `example`."""
    if isinstance(example, tuple):
        if isinstance(value, str):
            value = [part.strip(" '\"") for part in value.strip("()[] ").split(",") if part.strip()]
        items = value if isinstance(value, Collection) else [value]
        return tuple(coerce(name, item, example[0] if example else 0) for item in items)
    if isinstance(example, str):
        require(isinstance(value, str), f"{name} must be text, not {value!r}.")
        return value
    if isinstance(example, bool):
        spelt, words = str(value).lower(), ("true", "false", "1", "0")
        require(spelt in words, f"{name} must be true or false, not {value!r}.")
        return spelt in ("true", "1")
    number = literal(value.item() if hasattr(value, "item") else value)
    whole = isinstance(example, int)
    require(
        type(number) in (int, float) and math.isfinite(number) and not (whole and number % 1),
        f"{name} must be {'a whole' if whole else 'a'} number, not {value!r}.",
    )
    return type(example)(number)


def literal(value: Any) -> Any:
    """What a flag's text spells in Python, or else the text itself."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, SyntaxError):
            return ast.literal_eval(value.strip())
    return value
