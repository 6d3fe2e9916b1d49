"""Presets, which are scales, and named settings, which are what is trained."""

from collections.abc import Mapping
from typing import NamedTuple

from jepa_readability.report.scores import CEILING, CONSTANT
from jepa_readability.runtime.config import Keys

REFERENCES = ("untrained", "raw")
SUPERVISED = "supervised"  # A planted factor's top line: an encoder that is trained on it.
NOT_TRAINED = (*REFERENCES, CONSTANT, CEILING)

# Sizes of heads are given for Kakati's encoder, and scale with the encoder in use.
HEAD_WIDTHS = (
    "ijepa.predictor_width",
    "simclr.projector_width",
    "byol.projector_width",
    "byol.predictor_width",
    "mae.decoder_width",
    "lejepa.projector_width",
    "dino.head_width",
)
HEAD_DEPTHS = ("ijepa.predictor_depth", "mae.decoder_depth")


def family(objective: str, condition: str, variants: dict[str, Keys]) -> dict[str, Keys]:
    base = {"objective": objective, "views.condition": condition}
    return {f"{objective}_{condition}_{k}".rstrip("_"): base | v for k, v in variants.items()}


def _projectors(objective: str) -> dict[str, Keys]:
    return {"": {}} | {f"proj{w}": {f"{objective}.projector_width": w} for w in (48, 96)}


_NARROW: Keys = {"ijepa.predictor_width": 12}
_WIDE: Keys = {"ijepa.predictor_width": 96, "ijepa.predictor_depth": 9}
CONTROL = "ijepa_collapse_control"  # A run that the collapse audit must flag.
SETTINGS: dict[str, Keys] = {
    **family("ijepa", "shared", {"default": {}, "deeper": {"ijepa.predictor_depth": 6}}),
    **family("ijepa", "shared", {"wider": {"ijepa.predictor_width": 96}}),
    **family("ijepa", "redrawn", {"default": {}}),
    **family("ijepa", "constant", {"default": {}}),
    **family("ijepa", "singleview", {"default": {}, "narrow": _NARROW, "wide": _WIDE}),
    **family("simclr", "shared", _projectors("simclr")),
    **family("simclr", "constant", {"": {}}),
    **family("simclr", "redrawn", {"": {}}),
    **family("byol", "shared", _projectors("byol")),
    **family("byol", "constant", {"": {}}),
    **family("mae", "singleview", {"": {}}),
    **family("lejepa", "shared", {"": {}}),
    **family("dino", "shared", {"": {}}),
    CONTROL: {"objective": "ijepa_collapsing"},
    **{name: {"objective": name} for name in (*REFERENCES, SUPERVISED)},
}


GAP = ("ijepa_singleview_narrow", "ijepa_singleview_wide")
_WIDTHS = ("ijepa_shared_default", "ijepa_shared_wider")
_SMALL: Keys = {
    "encoder.width": 64,
    "encoder.depth": 2,
    "encoder.heads": 2,
    "masks.sampler": "unbiased",
    "train.batch": 32,
}
# Masks of one size compile quickly.
_CHEAP: Keys = {
    "masks.targets": 2,
    "masks.target_area": (0.15, 0.15),
    "masks.target_aspect": (1.0, 1.0),
    "masks.context_area": (1.0, 1.0),
    "masks.context_min": 4,
    "train.batch": 16,
    "plan.microbatch": 8,
    "audit.every": 500,
}
_TOUR: Keys = {
    "encoder.depth": 1,
    "train.steps": 4000,
    "train.learning_rate": (4e-4, 2e-3, 2e-4),
    "train.ema_decay": (0.998, 1.0),
    "plan.steps_per_dispatch": 100,
    "probe.events": 6000,
    "audit.events": 256,
}
# The sum of rate × weight decay is about 23, so that nothing is left of the initial weights.
_GAP: Keys = {
    "train.steps": 24_000,
    "train.learning_rate": (4e-4, 2e-3, 2e-6),
    "train.weight_decay": (0.3, 3.0),
    "plan.steps_per_dispatch": 200,
    "audit.every": 2000,
}
_QUICK: Keys = {"train.steps": 300, "probe.events": 3600, "audit.every": 150, "audit.events": 64}
STEPS_PER_EPOCH = 500
_EPOCHS = (4, 9, 19, 29, 49, 74, 99, 149, 199, 299, 399, 499)
_PAPER: Keys = {"measure.steps": tuple(STEPS_PER_EPOCH * epoch for epoch in _EPOCHS)}


_IMAGES: Keys = _SMALL | {
    "data.size": 64,
    "encoder.embed_gain": 2.0,
    "augment.crop": 0.4,
    "augment.flip": True,
    "augment.brightness": 0.6,
    "augment.contrast": 0.4,
    "augment.saturation": 0.4,
    "augment.hue": 0.1,
    "augment.greyscale": 0.2,
    "augment.blur": 0.1,
    "masks.targets": 2,  # On 4 × 4 tokens, four would leave too little context.
    "masks.target_area": (0.1, 0.2),
    "train.batch": 64,
    "train.steps": 4000,
    "train.learning_rate": (2e-4, 3e-3, 1e-5),
    "train.weight_decay": (0.04, 0.1),
    "train.ema_decay": (0.99, 1.0),
    "plan.microbatch": 0,
    "audit.every": 250,
}
_IMAGES_LARGE: Keys = _IMAGES | {
    "data.size": 128,
    "encoder.width": 192,
    "encoder.depth": 12,
    "encoder.heads": 3,
    "augment.crop": 0.2,
    "augment.blur": 0.5,
    "masks.targets": 4,
    "masks.target_area": (0.15, 0.2),
    "train.batch": 256,
    "train.steps": 50_000,
    "train.learning_rate": (2e-4, 1e-3, 1e-6),
    "train.weight_decay": (0.04, 0.4),
    "train.ema_decay": (0.996, 1.0),
    "probe.events": 60_000,
    "audit.every": 1000,
}
# What each method's authors do, and Kakati left out. I-JEPA and MAE change no colours.
_UNCOLOURED: Keys = {
    f"augment.{key}": 0.0
    for key in ("brightness", "contrast", "saturation", "hue", "greyscale", "blur")
}
_AUTHORS: dict[str, Keys] = {
    "ijepa": _UNCOLOURED | {"augment.crop": 0.9, "augment.flip": False},
    "mae": _UNCOLOURED,
    "simclr": {"simclr.batch_norm": True},
    "byol": {"byol.batch_norm": True, "train.ema_cosine": True, "measure.copies": ("online",)},
    "dino": {
        "dino.local_crops": 2,
        "dino.frozen_steps": 100,
        "train.ema_cosine": True,
        "train.clip": 3.0,
    },
}
PLAIN_NAMES = {
    "ijepa": "ijepa_shared_default",
    "ijepa_wider": "ijepa_shared_wider",
    "mae": "mae_singleview",
    **{name: f"{name}_shared" for name in ("simclr", "byol", "dino", "lejepa")},
}
_ON_IMAGES = ("ijepa", "ijepa_wider", "simclr")
UNMASKED = ("simclr_shared", "byol_shared", "lejepa_shared")  # The default settings of a CNN.


class Preset(NamedTuple):
    keys: Keys
    grid: int  # The tokens along a side of an image.
    settings: tuple[str, ...] = (*_WIDTHS, "simclr_shared")
    seeds: tuple[int, ...] = (1, 2)
    methods: Mapping[str, Keys] = {}  # Further keys for each built-in objective.


PRESETS = {
    "tour": Preset(_SMALL | _CHEAP | _TOUR, 6, (*_WIDTHS, CONTROL)),
    "gap": Preset(_SMALL | _CHEAP | _GAP, 6, GAP, (1,)),
    "quick": Preset(_SMALL | _QUICK, 8),
    "desk": Preset(_SMALL | {"train.steps": 8000, "audit.every": 250}, 8),
    "paper": Preset(_PAPER, 16, seeds=(1, 3, 4, 5, 6, 7)),
    "images": Preset(_IMAGES, 4, _ON_IMAGES, methods=_AUTHORS),
    "images_large": Preset(_IMAGES_LARGE, 8, _ON_IMAGES, (1, 2, 3), _AUTHORS),
}
