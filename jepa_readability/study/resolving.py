"""How layers of choices become one setting's config. It reads no file."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from jepa_readability.models.adapter import BUILT_IN, DEFAULT_HEADS
from jepa_readability.probes.ceiling import WITH_CEILING
from jepa_readability.runtime.config import Keys, coerce, typed
from jepa_readability.runtime.user_code import is_custom
from jepa_readability.study.custom import declared, encoder_keys, family_of, field_value
from jepa_readability.study.derived import derived, safeguards
from jepa_readability.study.factors import LISTS, FactorSetting
from jepa_readability.study.inputs import Inputs
from jepa_readability.study.kinds import setting_class
from jepa_readability.study.presets import CEILING, PRESETS, REFERENCES, SUPERVISED
from jepa_readability.training import migrate


def resolve(
    cls: type[FactorSetting],
    preset: str,
    setting: Keys,
    chosen: Keys,
    inputs: Inputs = Inputs(),  # noqa: B008
    rules: migrate.Rules = migrate.CURRENT_RULES,
) -> Keys:
    """One config, from the named `setting`, the user's `chosen` keys and the `inputs` they name."""
    defaults = cls.defaults()
    user, encoder = _users_keys(chosen, inputs, defaults)
    if inputs.start and not encoder and "encoder.module" not in inputs.start.encoder_keys:
        user = inputs.start.encoder_keys | user
    if is_custom((setting | user).get("objective")):
        assert inputs.objective
        own = {k: v for k, v in declared(inputs.objective, defaults).items() if k not in setting}
        user = typed_keys(own, defaults) | user

    # Each layer beats those after it. The two empty ones follow from the others.
    following: Keys = {}
    suited: Keys = {}
    scale = cls.scale(preset) | rules.preset_keys.get(preset, {})
    config = ChainMap(user, rules.keys, following, setting, suited, scale, defaults)

    suited |= PRESETS[preset].methods.get(config["objective"], {})
    suited |= _for_encoder(encoder, defaults)
    suited |= _for_plant(config["plant.kind"])
    suited |= cls.defaults_for_data(preset, config, user, inputs)
    following |= derived(config, defaults)
    if rules.safeguards and preset != "paper":
        following |= safeguards(config, family_of(inputs.objective))

    resolved = dict(config)
    if resolved["objective"] == SUPERVISED:  # It predicts no view, so there is nothing to audit.
        resolved["audit.every"] = 0
    if not encoder:
        return resolved
    if encoder["encoder.module"] == BUILT_IN and "encoder.stem" not in chosen:
        encoder["encoder.stem"] = max(cls.side(config, inputs) // 32, 1)
    return {k: v for k, v in resolved.items() if not k.startswith("encoder.")} | encoder


def _users_keys(chosen: Keys, inputs: Inputs, defaults: Keys) -> tuple[Keys, Keys]:
    """The keys in their types; and apart, those of another encoder than the built-in one."""
    keys = {key: value for key, value in chosen.items() if key != "encoder.module"}
    if inputs.encoder is None:
        return typed_keys(keys, defaults), {}
    fields = {key: value for key, value in keys.items() if key.startswith("encoder.")}
    others = {key: value for key, value in keys.items() if key not in fields}
    encoder = encoder_keys(chosen["encoder.module"], inputs.encoder, fields)
    return typed_keys(others, defaults), encoder


def _for_encoder(encoder: Keys, defaults: Keys) -> Keys:
    if not encoder:
        return {}
    # Predictors take its number of heads, and its examples may depend on each other.
    heads = coerce("encoder.heads", encoder.get("encoder.heads", DEFAULT_HEADS), 0)
    keys = {"encoder.heads": heads, "plan.microbatch": 0}
    if defaults["plan.kernels"] == "cpu":  # Where convolutions are slow inside a loop.
        keys["plan.steps_per_dispatch"] = 1
    if is_custom(encoder["encoder.module"]):  # It may need images of one size.
        keys["dino.local_crops"] = 0
    return keys


def _for_plant(kind: str) -> Keys:
    if not kind:
        return {}
    top_line = CEILING if kind in WITH_CEILING else SUPERVISED
    return {
        "measure.references": (*REFERENCES, top_line),
        "measure.probes": ("ridge", "knn", "movement"),
    }


def typed_keys(chosen: Mapping[str, Any], defaults: Keys) -> Keys:
    """A user's values, which may be a flag's text, in the types of their defaults."""
    fields = ("custom.", "simulator.")  # Of the user's own classes, which have no defaults here.
    own = {key: field_value(key, x) for key, x in chosen.items() if key.startswith(fields)}
    rest = {key: value for key, value in chosen.items() if key not in own}
    for key in rest.keys() & {"data.nodata", "data.missing"}:  # These may be given as numbers.
        rest[key] = str(rest[key])
    if not rest.keys() <= defaults.keys():
        # A config may serve both kinds of study, so the other's keys are known, though never read.
        defaults = setting_class("showers").defaults()
    return typed(rest, defaults | LISTS) | own
