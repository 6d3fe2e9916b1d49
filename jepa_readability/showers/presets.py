"""The world of each preset, and the settings that Kakati published."""

from jepa_readability.runtime.config import Keys
from jepa_readability.study.presets import CONTROL, GAP, REFERENCES, SETTINGS, SUPERVISED, family

_SMALL: Keys = {"world.face": 5.0, "world.cells": 32, "world.axis_range": 1.0}
_TINY: Keys = {
    "world.face": 3.75,
    "world.cells": 24,
    "world.axis_range": 0.75,
    "world.unit_energy": 10.0,  # Inputs a few times Kakati's keep position from swamping them.
}
WORLDS: dict[str, Keys] = {
    # Here I-JEPA learns within a minute, since few showers make a patch predictable.
    "tour": {
        **_TINY,
        "world.spread": 0.2,
        "world.particles_min": 1,
        "world.particles_max": 2,
        "probe.noise": (0.0,),
    },
    # More layers show more of a shower's shape, so there is more to lose.
    "gap": {
        **_TINY,
        "world.layers": 8,
        "measure.probes": ("linear",),  # It parts the predictors better than attention does.
        "measure.references": (),
        "probe.steps": 20_000,
        "probe.patience": 4000,
        "probe.seeds": (0,),
        "probe.noise": (0.0, 0.01, 0.1),
    },
    "quick": _SMALL,
    "desk": _SMALL,
    "paper": {"measure.probes": ("linear", "attention", "movement")},
}

_MIXED: Keys = {"views.spots": 100, "views.spots_max": 10_000}
_GRAININESS = {"grainy": {"views.spots": 100}, "smooth": {"views.spots": 10_000}, "mixed": _MIXED}
_PREDICTORS = {
    f"mixed_{size}{n}": _MIXED | {f"ijepa.predictor_{size}": n}
    for size, values in (("width", (12, 24, 96, 192)), ("depth", (1, 6)))
    for n in values
}
SHOWER_SETTINGS = {
    **SETTINGS,
    **family("ijepa", "shared", _GRAININESS | {"floored": _MIXED | {"views.spots": 200}}),
    **family("ijepa", "singleview", _GRAININESS | _PREDICTORS),
}
_OTHERS = ("lejepa_shared", "dino_shared", *GAP, CONTROL, SUPERVISED, *REFERENCES)
PUBLISHED = tuple(name for name in SHOWER_SETTINGS if name not in _OTHERS)

# The settings that Kakati's main figures compare.
METHODS = (
    "ijepa_shared_default",
    "ijepa_shared_deeper",
    "ijepa_shared_wider",
    "simclr_shared",
    "byol_shared",
    "mae_singleview",
)
