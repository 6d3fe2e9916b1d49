"""Presets, which are scales, and the published settings, which are what is trained."""

from ml_collections import ConfigDict

from jepa_readability.study.config import Keys, nest

_STEPS_PER_EPOCH = 500
_PUBLISHED_EPOCHS = (4, 9, 19, 29, 49, 74, 99, 149, 199, 299, 399, 499)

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

_GRAININESS: dict[str, Keys] = {
    "default": {},
    "grainy": {"views.spots": 100},
    "smooth": {"views.spots": 10_000},
    "mixed": {"views.spots": 100, "views.spots_max": 10_000},
    "floored": {"views.spots": 200, "views.spots_max": 10_000},
}


def _family(objective: str, condition: str, variants: dict[str, Keys]) -> dict[str, Keys]:
    base = {"objective": objective, "views.condition": condition}
    return {f"{objective}_{condition}_{k}".rstrip("_"): base | v for k, v in variants.items()}


def _projectors(objective: str) -> dict[str, Keys]:
    return {"": {}} | {f"proj{w}": {f"{objective}.projector_width": w} for w in (48, 96)}


SETTINGS: dict[str, Keys] = {
    **_family("ijepa", "shared", _GRAININESS),
    **_family("ijepa", "shared", {"deeper": {"ijepa.predictor_depth": 6}}),
    **_family("ijepa", "shared", {"wider": {"ijepa.predictor_width": 96}}),
    **_family("ijepa", "redrawn", {"default": {}}),
    **_family("ijepa", "constant", {"default": {}}),
    **_family("ijepa", "singleview", {k: v for k, v in _GRAININESS.items() if k != "floored"}),
    **_family(
        "ijepa",
        "singleview",
        {
            f"mixed_{size}{n}": _GRAININESS["mixed"] | {f"ijepa.predictor_{size}": n}
            for size, values in (("width", (12, 24, 96, 192)), ("depth", (1, 6)))
            for n in values
        },
    ),
    **_family("simclr", "shared", _projectors("simclr")),
    **_family("simclr", "constant", {"": {}}),
    **_family("simclr", "redrawn", {"": {}}),
    **_family("byol", "shared", _projectors("byol")),
    **_family("byol", "constant", {"": {}}),
    **_family("mae", "singleview", {"": {}}),
}

UNPUBLISHED: dict[str, Keys] = {
    **_family("lejepa", "shared", {"": {}}),
    **_family("dino", "shared", {"": {}}),
}

REFERENCES = ("untrained", "raw")
CONSTANT = "constant"  # The reference that sees no image. It joins the others for per-image probes.

# Not published: a run that the collapse audit must flag.
CONTROLS: dict[str, Keys] = {"ijepa_collapse_control": {"objective": "ijepa_collapsing"}}

_SMALL_WORLD: Keys = {
    "world.face": 5.0,
    "world.cells": 32,
    "world.axis_range": 1.0,
    "encoder.width": 64,
    "encoder.depth": 2,
    "encoder.heads": 2,
    "masks.sampler": "unbiased",
    "train.batch": 32,
}

# A world in which I-JEPA learns within a minute. Few showers make a patch predictable, inputs a few
# times Kakati's keep position from swamping them, and masks of one size compile quickly.
_TOUR: Keys = {
    "world.face": 3.75,
    "world.cells": 24,
    "world.axis_range": 0.75,
    "world.spread": 0.2,
    "world.particles_min": 1,
    "world.particles_max": 2,
    "world.unit_energy": 10.0,
    "encoder.width": 64,
    "encoder.depth": 1,
    "encoder.heads": 2,
    "masks.sampler": "unbiased",
    "masks.targets": 2,
    "masks.target_area": (0.15, 0.15),
    "masks.target_aspect": (1.0, 1.0),
    "masks.context_area": (1.0, 1.0),
    "masks.context_min": 4,
    "train.batch": 16,
    "train.steps": 4000,
    "train.learning_rate": (4e-4, 2e-3, 2e-4),
    "train.ema_decay": (0.998, 1.0),
    "plan.microbatch": 8,
    "plan.steps_per_dispatch": 100,
    "probe.events": 6000,
    "probe.noise": (0.0,),
    "audit.every": 500,
    "audit.events": 256,
}

_QUICK: Keys = {"train.steps": 300, "probe.events": 3600, "audit.every": 150, "audit.events": 64}
_PAPER: Keys = {
    "seeds": (1, 3, 4, 5, 6, 7),
    "measure.probes": ("linear", "attention", "movement"),
    "measure.steps": tuple(epoch * _STEPS_PER_EPOCH for epoch in _PUBLISHED_EPOCHS),
}
_WIDTHS = ("ijepa_shared_default", "ijepa_shared_wider")
_STUDY: Keys = {"settings": (*_WIDTHS, "simclr_shared"), "seeds": (1, 2)}

PRESETS: dict[str, ConfigDict] = {
    "tour": nest(_STUDY | _TOUR | {"settings": (*_WIDTHS, *CONTROLS)}),
    "quick": nest(_STUDY | _SMALL_WORLD | _QUICK),
    "desk": nest(_STUDY | _SMALL_WORLD | {"train.steps": 8000, "audit.every": 250}),
    "paper": nest(_STUDY | _PAPER),
}

# The settings that Kakati's main figures compare.
METHODS = (
    "ijepa_shared_default",
    "ijepa_shared_deeper",
    "ijepa_shared_wider",
    "simclr_shared",
    "byol_shared",
    "mae_singleview",
)
