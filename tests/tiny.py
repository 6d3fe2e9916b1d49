"""The smallest study that still uses every part."""

CONFIG = {
    "world.cells": 16,
    "encoder.width": 8,
    "encoder.depth": 1,
    "masks.targets": 1,
    "masks.context_min": 2,
    "masks.target_area": (0.25, 0.25),
    "masks.target_aspect": (1.0, 1.0),
    "masks.context_area": (1.0, 1.0),
    "views.spots": 30,
    "train.batch": 4,
    "train.steps": 40,
    "plan.precision": "float32",
    "record.log_every": 1,
    "audit.every": 20,
    "audit.events": 16,
    "probe.events": 240,
    "probe.noise": (0.0, 0.1),
    "measure.spots": (30,),
}
SETTING = "ijepa_shared_default"


def flags(**changes):
    return [f"--config.{key}={value}" for key, value in (CONFIG | changes).items()]
