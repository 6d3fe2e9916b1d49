"""Every key of a factor study with its default, and how layers of overrides become one config."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from jepa_readability.data.pixels import Augmentation
from jepa_readability.models import Encoder
from jepa_readability.objectives import BYOL, DINO, IJEPA, MAE, LeJEPA, Masking, SimCLR
from jepa_readability.probes.evaluators import EVALUATORS
from jepa_readability.runtime.errors import require
from jepa_readability.runtime.plan import default_plan
from jepa_readability.simulator import Viewing, World
from jepa_readability.study.config import Keys, checked, flatten, literal
from jepa_readability.study.presets import HEAD_DEPTHS, HEAD_WIDTHS
from jepa_readability.training import OptimizerConfig, Recording

OBJECTIVES = {
    "ijepa": IJEPA,
    "simclr": SimCLR,
    "byol": BYOL,
    "mae": MAE,
    "lejepa": LeJEPA,
    "dino": DINO,
}
_NAME_LISTS = ("factors", "classes", "numbers", "match", "studied", "redrawn")
_SCALES = ("mean", "std")
# An empty default can't show the type of its items.
_EXAMPLES = flatten({"data": dict.fromkeys(_NAME_LISTS, ("",)) | dict.fromkeys(_SCALES, (0.0,))})
_WARMUP_SHARE = 0.08
_NOT_KEYS = ("parent", "name", "encoder", "masking")

# A folder that is older than a key is taken to have its default. Where that is not how the older
# releases behaved, give the key here with the value that is.
EARLIER: Keys = {}


def _fields(cls: type) -> Keys:
    return {f.name: f.default for f in dataclasses.fields(cls) if f.name not in _NOT_KEYS}


def defaults() -> Keys:
    """Kakati's values, and this machine's plan."""
    plan = default_plan()
    return flatten(
        {
            "world": dataclasses.asdict(World()),
            "data": {"path": "", "images": "", **dict.fromkeys(_NAME_LISTS + _SCALES, ())},
            "views": _fields(Viewing),
            "augment": _fields(Augmentation),
            "encoder": _fields(Encoder),
            "objective": "ijepa",
            **{name: _fields(objective) for name, objective in OBJECTIVES.items()},
            "masks": _fields(Masking),
            "train": {"batch": 128, **_fields(OptimizerConfig)},
            "plan": dataclasses.asdict(plan),
            "record": _fields(Recording),
            "measure": {
                "steps": (),
                "probes": ("linear",),
                "copies": ("default",),
                "spots": (1000,),
                "references": ("untrained", "raw"),
            },
            "probe": {k: v for p in EVALUATORS.values() for k, v in p(plan=plan).config.items()},
            "audit": {"every": 1000, "events": 128},
        }
    )


def implied() -> Keys:
    """The value of each key in a stored config that lacks it."""
    return defaults() | EARLIER


def resolve(built_in: Keys, chosen: Mapping[str, Any]) -> Keys:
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


def _checked(key: str, value: Any, base: Keys) -> Any:
    if not key.startswith("custom."):
        return checked(key, value, base | _EXAMPLES)
    return field_value(key, value)


def field_value(key: str, value: Any) -> Any:
    """For a field of the user's own class, whose type only its text can show."""
    value = literal(value)
    parts = tuple(value) if isinstance(value, list | tuple) else (value,)
    plain = all(isinstance(part, str | int | float | None) for part in parts)
    require(plain, f"{key} must be a number, a text or a list of those, not {value!r}.")
    return parts if isinstance(value, list) else value
