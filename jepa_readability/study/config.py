"""Every config key with its default, and how layers of overrides become one config."""

import ast
import contextlib
import dataclasses
import difflib
import math
from collections.abc import Collection, Mapping
from typing import Any

from jepa_readability.errors import InputError, require
from jepa_readability.models import Encoder
from jepa_readability.objectives import BYOL, IJEPA, MAE, Masking, SimCLR
from jepa_readability.probes.attention import Budget
from jepa_readability.probes.linear import NOISE
from jepa_readability.simulator import Viewing, World
from jepa_readability.study.catalogue import HEAD_DEPTHS, HEAD_WIDTHS, Config
from jepa_readability.training import Plan, Recipe, Recording, default_plan

OBJECTIVES = {"ijepa": IJEPA, "simclr": SimCLR, "byol": BYOL, "mae": MAE}
_WARMUP_SHARE = 0.08
_NOT_KEYS = ("parent", "name", "encoder", "masking")

# A folder that is older than a key is taken to have its default. Where that is not how the older
# releases behaved, give the key here with the value that is.
EARLIER: Config = {}


def flatten(nested: Any, prefix: str = "") -> Config:
    """A dictionary or `ConfigDict` with dotted keys in place of its nesting."""
    flat: Config = {}
    for key, value in nested.items():
        if hasattr(value, "items"):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def section(config: Config, name: str) -> Config:
    """The keys directly under `name`, without that prefix."""
    return {k.rpartition(".")[2]: v for k, v in config.items() if k.rpartition(".")[0] == name}


def _fields(cls: type) -> Config:
    return {f.name: f.default for f in dataclasses.fields(cls) if f.name not in _NOT_KEYS}


def defaults() -> Config:
    """The paper's values, and this machine's plan."""
    plan: Plan = default_plan()
    return flatten(
        {
            "world": dataclasses.asdict(World()),
            "views": _fields(Viewing),
            "encoder": _fields(Encoder),
            "objective": "ijepa",
            **{name: _fields(objective) for name, objective in OBJECTIVES.items()},
            "masks": _fields(Masking),
            "train": {"batch": 128, **_fields(Recipe)},
            "plan": dataclasses.asdict(plan),
            "record": _fields(Recording),
            "measure": {
                "steps": (),
                "probes": ("linear",),
                "copies": ("default",),
                "spots": (1000,),
                "references": ("untrained", "raw"),
            },
            "probe": {"events": 12_000, "noise": NOISE, **_fields(Budget)},
            "audit": {"every": 1000, "events": 128},
        }
    )


def implied() -> Config:
    """The value of each key in a stored config that lacks it."""
    return defaults() | EARLIER


def unknown(kind: str, name: str, known: Collection[str]) -> InputError:
    """The error for a misspelt name, with the nearest known ones."""
    near = difflib.get_close_matches(name, known)
    near = near or [k for k in known if name in k][:5]
    hint = f"Did you mean {' or '.join(near)}?" if near else "See `run --list`."
    return InputError(f"Unknown {kind} {name!r}. {hint}")


def resolve(built_in: Config, chosen: Mapping[str, Any]) -> Config:
    """The defaults, under a preset's and setting's `built_in` values, under the user's own.

    Head sizes follow the encoder's, and the warm-up follows the steps, unless the user chose them.
    """
    base = defaults()
    chosen = {key: _checked(key, value, base) for key, value in chosen.items()}
    config = base | built_in | chosen
    unit = math.lcm(4, max(config["encoder.heads"], 1))
    wider, deeper = (config[k] / base[k] for k in ("encoder.width", "encoder.depth"))
    derived = {key: max(round(config[key] * wider / unit), 1) * unit for key in HEAD_WIDTHS}
    derived |= {key: max(round(config[key] * deeper), 1) for key in HEAD_DEPTHS}
    derived["train.warmup_steps"] = round(_WARMUP_SHARE * config["train.steps"])
    return config | derived | chosen


def _checked(key: str, value: Any, base: Config) -> Any:
    if key.startswith("custom."):  # Fields of the user's own objective.
        value = literal(value)
        parts = tuple(value) if isinstance(value, list | tuple) else (value,)
        plain = all(isinstance(part, str | int | float | None) for part in parts)
        require(plain, f"{key} must be a number, a text or a list of those, not {value!r}.")
        return parts if isinstance(value, list) else value
    if key not in base:
        raise unknown("config key", key, base)
    return coerce(key, value, base[key])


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
        spelt = str(value).lower()
        require(
            spelt in ("true", "false", "1", "0"), f"{name} must be true or false, not {value!r}."
        )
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
