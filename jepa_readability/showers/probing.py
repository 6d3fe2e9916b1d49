"""Showers as the images that `probe` and `evaluate` score: a world, a run's, or an events file."""

import dataclasses
import os
from typing import Any, NamedTuple

from jepa_readability.data.source import ProbeSet
from jepa_readability.encoders.saved import SavedEncoder
from jepa_readability.models import Encoder
from jepa_readability.runtime.config import Keys, flatten, nest, section
from jepa_readability.runtime.errors import require, type_name
from jepa_readability.runtime.options import option
from jepa_readability.showers.setting import EVENT_KEYS, WORLD, ShowerSetting
from jepa_readability.showers.source import Showers, probe_set_of, read_events
from jepa_readability.simulator import Viewing, World
from jepa_readability.study.choices import Choices, require_same
from jepa_readability.study.resolving import resolve

PROBES = ShowerSetting.probes


def world_keys(world: Any, for_training: bool) -> Keys:
    """The config keys that describe a caller's `World`."""
    require(isinstance(world, World), f"`world` must be a World, not {type_name(world)}.")
    keys = flatten(dataclasses.asdict(world), "world.")
    return keys if for_training else {key: keys[key] for key in EVENT_KEYS}


def in_world(world: World) -> tuple[Showers, Encoder]:
    """The showers of this world, and Kakati's encoder with a patch that divides their side."""
    patch = max(side for side in range(1, Encoder.patch + 1) if world.cells % side == 0)
    return Showers(world, Viewing()), Encoder(patch=patch)


class ChosenShowers(NamedTuple):
    """The setting has the world and the untrained encoder. `keys` are those that had an effect."""

    source: Showers
    setting: ShowerSetting
    keys: set[str]


def choose_showers(
    choices: Choices,
    preset: str | None,
    events_file: str | os.PathLike | None,
    run: SavedEncoder | None,
    needs_images: bool,
) -> ChosenShowers:
    """A run and an events file each bring values, which a choice may repeat but can't change."""
    from_run = _world_of_run(run, choices, preset) if run else {}
    setting = _setting(preset, from_run, choices)
    spots = setting.config.measure.spots
    require(len(spots) == 1, f"`probe` takes one number of {option('spots')}.")
    if not events_file:
        return ChosenShowers(
            setting.clean_source, setting, {*from_run, *EVENT_KEYS, "measure.spots"}
        )

    stored, from_file = _stored_events(events_file, choices, preset, setting, needs_images)
    if needs_images:
        shape, expected = stored.inputs.shape[1:], setting.image_shape
        remedy = "Simulate in the run's world." if run else f"Check {option('preset')}."
        require(shape == expected, f"The images are {shape}, not {expected}. {remedy}")
    source = Showers(World(), Viewing(), stored=stored)
    return ChosenShowers(source, setting, {*from_run, *from_file})


def _setting(preset: str | None, fixed: Keys, choices: Choices) -> ShowerSetting:
    keys = {key: value for key, value in choices.values.items() if key != "objective"}
    return ShowerSetting("showers", nest(resolve(ShowerSetting, preset or "paper", fixed, keys)))


def _world_of_run(run: SavedEncoder, choices: Choices, preset: str | None) -> Keys:
    world = {key: value for key, value in run.config.items() if key in WORLD}
    require(world, f"This encoder was not trained on showers. Name its {option('data')}.")
    remedy = f"For another world, `simulate` it and give {option('events_file')}."
    choices.require_same(world, "the run", remedy)
    sizes = flatten(section(run.config, "encoder"), "encoder.")
    _require_preset_agrees(preset, choices, world | sizes, "the run")
    return world


def _require_preset_agrees(preset: str | None, choices: Choices, held: Keys, source: str) -> None:
    """Refuses a preset that would change what `source` holds."""
    if preset is None:
        return
    config = flatten(_setting(preset, {}, choices).config)
    for key, value in held.items():
        fault = f"{option('preset', preset)} can't change {source}"
        require_same(key, config.get(key), value, fault, "Leave it out.")


def _stored_events(
    path: str | os.PathLike,
    choices: Choices,
    preset: str | None,
    setting: ShowerSetting,
    needs_images: bool,
) -> tuple[ProbeSet, Keys]:
    """The events, and the config values that they show. Images are read only if they must be."""
    is_sized = bool(choices.values.keys() & {"world.cells", "world.layers"})
    arrays, known = read_events(path, images=needs_images or is_sized)
    if "world.face" not in known:
        require(
            preset or "world.face" in choices.values,
            f"{path} lacks `face`, the width of the block, which places each particle among the "
            f"tokens. Save it too, or give the {option('preset')} or {option('world.face')} of "
            "these events.",
        )
        known["world.face"] = setting.config.world.face
        require(known["world.face"] > 0, "world.face must be positive.")
    choices.require_same(known, str(path), "Leave it out, or simulate other events.")
    if not needs_images:
        _require_preset_agrees(preset, choices, {"world.face": known["world.face"]}, str(path))
    return probe_set_of(arrays, known["world.face"]), known
