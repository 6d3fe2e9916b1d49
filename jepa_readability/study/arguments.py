"""The arguments of `run` that stand for config keys, or bring objects in their place."""

import os
from collections.abc import Mapping
from typing import Any

from jepa_readability.data.plants import Plant, as_plants, kind_of_plant, parse_plant
from jepa_readability.runtime.config import Keys, flatten, set_up
from jepa_readability.runtime.errors import require
from jepa_readability.runtime.options import option
from jepa_readability.study.custom import keys_of_module
from jepa_readability.study.inputs import Opener, as_data_object
from jepa_readability.study.kinds import showers


def study_arguments(
    overrides: Mapping[str, Any] | None, data: Any, plant: Any, world: Any, encoder: Any
) -> tuple[Keys, Keys, Opener]:
    """The config keys, the grid of a plant's amplitudes, and the opener that holds the objects."""
    set_up(overrides)
    keys = flatten(overrides or {})
    grid: Keys = {}
    data_object = None
    plants: list[Plant] = []

    if data is not None:
        twice = keys.keys() & {"data", "data.path"}
        require(
            not twice,
            f"{option('data')} is short for {option('data.path')}. Give only one of them.",
        )
        if isinstance(data, str | os.PathLike):
            keys["data.path"] = os.fspath(data)
        else:
            data_object = as_data_object(data)

    if plant is not None:
        require_no_keys_of("plant", keys)
        if isinstance(plant, str):
            keys["plant.kind"], amplitudes = parse_plant(plant)
        else:
            plants = as_plants(plant)
            keys["plant.kind"] = kind_of_plant(plants[0])
            amplitudes = tuple(float(each.amplitude) for each in reversed(plants))
        if len(amplitudes) > 1:
            grid["plant.amplitude"] = amplitudes
        else:
            keys["plant.amplitude"] = amplitudes[0]

    if world is not None:
        require(
            data is None, f"`world` is for showers. Leave it out, or leave out {option('data')}."
        )
        require_no_keys_of("world", keys)
        keys |= showers().world_keys(world, for_training=True)

    if encoder is not None:
        require_no_keys_of("encoder", keys)
        keys |= {"encoder.module": encoder} if isinstance(encoder, str) else keys_of_module(encoder)
    return keys, grid, Opener(data_object, plants)


def require_no_keys_of(argument: str, keys: Keys) -> None:
    """An argument that stands for a whole section of the config leaves no room for its keys."""
    is_free = all(key.partition(".")[0] != argument for key in keys)
    require(is_free, f"Give {option(argument)} or {option(f'{argument}.KEY')}, not both.")
