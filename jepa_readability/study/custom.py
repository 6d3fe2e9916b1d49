"""The objectives by name, and the config keys of a user's own objective or encoder."""

import contextlib
import dataclasses
import inspect
import re
from pathlib import Path
from typing import Any

import flax.linen as nn

from jepa_readability.models import Encoder
from jepa_readability.models.adapter import BUILT_IN
from jepa_readability.models.cnn import CNN
from jepa_readability.objectives import BYOL, DINO, IJEPA, MAE, LeJEPA, Objective, SimCLR
from jepa_readability.objectives.ijepa import CollapsingIJEPA
from jepa_readability.objectives.supervised import Supervised
from jepa_readability.runtime.config import Keys, flatten, literal, require_known
from jepa_readability.runtime.errors import InputError, blaming, require, type_name
from jepa_readability.runtime.user_code import is_custom, load_class
from jepa_readability.study.presets import NOT_TRAINED, SUPERVISED

OBJECTIVES = {
    "ijepa": IJEPA,
    "simclr": SimCLR,
    "byol": BYOL,
    "mae": MAE,
    "lejepa": LeJEPA,
    "dino": DINO,
}
TRAINABLE: dict[str, Any] = OBJECTIVES | {
    "ijepa_collapsing": CollapsingIJEPA,
    SUPERVISED: Supervised,
}


def fields_of(cls: type, *without: str) -> Keys:
    """The defaults of a dataclass or a Flax module."""
    fields = dataclasses.fields(cls)
    return {f.name: f.default for f in fields if f.name not in ("parent", "name", *without)}


def family_of(cls: type | None) -> str | None:
    """The built-in objective that this one is or extends, and whose config keys it takes."""
    return next((name for name, base in OBJECTIVES.items() if cls and issubclass(cls, base)), None)


def objective_class(name: str) -> type[Objective] | None:
    """None for a reference that isn't trained."""
    if name in NOT_TRAINED:
        return None
    require(
        name in TRAINABLE or is_custom(name),
        f"objective must be one of {', '.join(TRAINABLE)}, or FILE.py:Class, not {name!r}.",
    )
    return TRAINABLE.get(name) or load_class(name, Objective)


def field_value(key: str, value: Any) -> Any:
    """For a field of the user's own class, whose type only its text can show."""
    value = literal(value)
    parts = tuple(value) if isinstance(value, list | tuple) else (value,)
    plain = all(isinstance(part, str | int | float | None) for part in parts)
    require(plain, f"{key} must be a number, a text or a list of those, not {value!r}.")
    return parts if isinstance(value, list) else value


def _default(cls: type, key: str) -> Any:
    """The default that the user's classes give a field, or None."""
    field = {field.name: field for field in dataclasses.fields(cls)}.get(key)
    if field and field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    own = (c for c in cls.__mro__ if not any(issubclass(o, c) for o in OBJECTIVES.values()))
    return next((vars(c)[key] for c in own if key in vars(c)), None)


def declared(cls: type, defaults: Keys) -> Keys:
    """The config keys for which a subclass of a built-in objective has defaults of its own."""
    families = tuple(f"{key}." for key, base in OBJECTIVES.items() if issubclass(cls, base))
    keys = {k: _default(cls, k.partition(".")[2]) for k in defaults if k.startswith(families)}
    if "ijepa." in families and (masking := _default(cls, "masking")) is not None:
        keys |= flatten(dataclasses.asdict(masking), "masks.")
    return {key: value for key, value in keys.items() if value is not None}


def _check_encoder(cls: type) -> None:
    """The config's encoder is the one that is probed, and would silently replace any other."""
    default = _default(cls, "encoder")
    hint = next((f.type for f in dataclasses.fields(cls) if f.name == "encoder"), None)
    # Under `from __future__ import annotations`, a hint is text.
    if isinstance(hint, str):
        fits = any(word in ("Encoder", "Module", "Any") for word in re.findall(r"\w+", hint))
    else:
        fits = hint is Any or not isinstance(hint, type) or issubclass(Encoder, hint)
    require(
        fits and (default is None or (type(default) is Encoder and default == Encoder())),
        f"{cls.__name__} declares an encoder of its own, but it gets the config's. Write "
        "`encoder: nn.Module`, and name yours in the config, as encoder=FILE.py:Class.",
    )


def own_objective(name: str, encoder: nn.Module, fields: dict) -> Objective:
    cls = load_class(name, Objective)
    _check_encoder(cls)
    known = list(fields_of(cls, "encoder"))
    for key in fields:
        require(key in known, f"Unknown config key custom.{key}. {cls.__name__} has {known}.")
    with blaming(f"Can't build {name}", "It needs a field `encoder`, and custom.KEY sets others."):
        return cls(encoder=encoder, **fields)


def encoder_keys(name: str, cls: type, chosen: Keys) -> Keys:
    """The `encoder.*` keys of a user's encoder: its fields' plain defaults, under `chosen`."""
    known = {f"encoder.{key}": x for key, x in fields_of(cls).items()}

    def value(key: str, given: Any) -> Any:
        return given if type(given) is type(known[key]) is str else field_value(key, given)

    keys: Keys = {}
    for key, default in known.items():
        with contextlib.suppress(InputError):  # Such as a function, which no flag can spell.
            keys[key] = value(key, default)
    for key, given in chosen.items():
        require_known("config key", key, known, f"Your encoder has {list(known)}.")
        keys[key] = value(key, given)
    return keys | {"encoder.module": name}


def keys_of_module(module: Any) -> Keys:
    """The config keys that build a caller's Flax module again."""
    require(
        isinstance(module, nn.Module) and module.scope is None,
        f"The encoder to train must be a Flax module without weights, not {type_name(module)}.",
    )
    cls = type(module)
    fields = {key: getattr(module, key) for key in fields_of(cls)}
    if cls is Encoder:
        return flatten(fields, "encoder.")
    changed = {key: value for key, value in fields.items() if value != fields_of(cls)[key]}
    name = BUILT_IN if cls is CNN else f"{_file_of(cls)}:{cls.__name__}"
    return flatten(changed, "encoder.") | {"encoder.module": name}


def _file_of(cls: type) -> Path:
    module = inspect.getmodule(cls)
    file = getattr(module, "__file__", None)
    require(
        file and cls.__module__ != "__main__" and getattr(module, cls.__name__, None) is cls,
        f"A folder keeps the source of its encoder, so define {cls.__name__} at the top of a file "
        "of its own, and import it. Or train it in your own loop, and pass it to `evaluate`.",
    )
    return Path(str(file))
