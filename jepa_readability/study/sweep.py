"""From a preset, a config file and flags to the settings and seeds of a study."""

import dataclasses
import itertools
import os
import runpy
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from jepa_readability.data.source import MAX_SEED
from jepa_readability.models.adapter import DEFAULT_HEADS
from jepa_readability.probes.per_image import ImageProbe
from jepa_readability.runtime.errors import InputError, require, require_choice, require_range, warn
from jepa_readability.runtime.files import local_path
from jepa_readability.study import custom, images
from jepa_readability.study.config import Keys, coerce, flatten, nest, require_known, set_up
from jepa_readability.study.defaults import OBJECTIVES, resolve
from jepa_readability.study.factors import FactorSetting
from jepa_readability.study.presets import (
    CONSTANT,
    CONTROLS,
    PRESETS,
    REFERENCES,
    SETTINGS,
    UNPUBLISHED,
)
from jepa_readability.study.setting import Setting
from jepa_readability.study.showers import ShowerSetting

_BUILT_IN = SETTINGS | UNPUBLISHED | CONTROLS | {name: {"objective": name} for name in REFERENCES}
_MAX_SETTINGS = 1000
_SHORT = {"encoder": "encoder.module", "data": "data.path"}

S = TypeVar("S", bound=Setting, covariant=True)
ConfigSource = str | os.PathLike | Mapping[str, Any] | None
# A flag of these asks for something that would not happen. Other keys also set a scale, which
# commands for several objectives and probes share.
_REFUSED = (
    *(f"{name}." for name in OBJECTIVES),
    "measure.",
    "data.",
    "augment.",
    "world.",
)


@dataclasses.dataclass(frozen=True)
class Sweep(Generic[S]):
    preset: str | None
    settings: Sequence[S]  # The references come last.
    seeds: tuple[int, ...]
    given: tuple[str, ...] = ()  # The config keys that the user set, anywhere.
    flags: tuple[str, ...] = ()  # Those of them that are overrides.

    def share(self, index: int = 0, count: int = 1) -> list[tuple[S, list[int]]]:
        """One of `count` even shares of the runs, with a setting's seeds next to each other."""
        require_range("The number of shards", count, 1, 10**6)
        require_range("The shard's index", index, 0, count - 1)
        mine = []
        for trains in (True, False):
            runs = [
                (setting, seed)
                for setting in self.settings
                if setting.trains == trains
                # References with no weights are measured once, as seed 0.
                for seed in (
                    (0,) if setting.config.get("objective") in ("raw", CONSTANT) else self.seeds
                )
            ]
            mine += [run for i, run in enumerate(runs) if i * count // len(runs) == index]
        groups = itertools.groupby(mine, key=lambda run: run[0])
        return [(setting, [seed for _, seed in runs]) for setting, runs in groups]


def read_config(source: ConfigSource) -> Keys:
    """The top level of a mapping, or of what a Python file's `get_config()` returns."""
    if not isinstance(source, str | os.PathLike):
        return dict(source.items()) if source else {}
    path = local_path(source).absolute()
    require(path.is_file(), f"There is no config file {path}.")
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        config = get_config() if get_config else None
    except Exception as error:  # The user's own code may raise anything.
        raise InputError(f"{path} failed with {type(error).__name__}: {error}") from error
    require(hasattr(config, "items"), f"{path} must define get_config(), to return a ConfigDict.")
    return dict(config.items())  # type: ignore[union-attr]


def read_seeds(given: Iterable[int]) -> tuple[int, ...]:
    seeds = tuple(dict.fromkeys(coerce("A seed", given, (0,))))
    require(seeds, "Name at least one seed.")
    for seed in seeds:
        require_range("A seed", seed, 0, MAX_SEED)
    return seeds


def make_sweep(
    preset: str | None = None,
    settings: Iterable[str] | None = None,
    seeds: Iterable[int] | None = None,
    config: ConfigSource = None,
    overrides: Mapping[str, Any] | None = None,
) -> Sweep[FactorSetting]:
    """Arguments beat the config, which beats the setting, which beats the preset."""
    file, flags = read_config(config), _located(flatten(overrides or {}), Path())
    set_up(file, flags)
    preset = file.get("preset", "quick") if preset is None else preset
    require_choice("The preset", preset, tuple(PRESETS))
    scale = flatten(PRESETS[preset])
    file = {key: scale.pop(key) for key in ("settings", "seeds")} | file
    seeds, listed = read_seeds(file["seeds"] if seeds is None else seeds), file["settings"]
    own = dict(listed.items()) if hasattr(listed, "items") else {}
    for name, part in (*own.items(), ("grid", file.get("grid", {}))):
        require(hasattr(part, "items"), f"{name} must be a dict of config keys, not {part!r}.")
    names = coerce("A setting", (list(own) or listed) if settings is None else settings, ("",))
    require(names, "Name at least one setting.")
    folder = local_path(config).parent if isinstance(config, str | os.PathLike) else Path()
    special = ("preset", "seeds", "settings", "grid")
    shared = _located(flatten({k: v for k, v in file.items() if k not in special}), folder)
    axes = {k: v for k, v in flatten(file.get("grid", {})).items() if _SHORT.get(k, k) not in flags}
    grid = [_located(point, folder) for point in _grid_points(axes)]
    require_range("The number of settings", len(names) * len(grid), 1, _MAX_SETTINGS)

    chosen: dict[str, Keys] = {}
    references: dict[str, Keys] = {}
    given = dict(flags)
    for name, point in itertools.product(names, grid):
        changes = _located(flatten(own.get(name, {})), folder)
        base = changes.pop("base", name if name in _BUILT_IN or name not in own else None)
        if base is not None and base not in _BUILT_IN:
            require_known("setting", base, [*_BUILT_IN, *(name for name in own if name != base)])
        keys = shared | changes | point | flags
        resolved = _resolve(scale, _BUILT_IN.get(base, {}), keys)
        given |= keys
        for variant in images.variants(resolved):
            label = _label(name, {key: resolved.get(key, "") for key in point} | variant)
            same = chosen.setdefault(label, resolved | variant) == resolved | variant
            require(same, f"Two settings would be named {label}. Rename a class.")
        own_keys = (changes | point).keys() - flags
        for label, reference in _references(resolved, own_keys, scale, shared | flags).items():
            earlier = references.setdefault(label, reference)
            require(
                all(earlier.get(key) == reference.get(key) for key in _SHORT.values()),
                f"Two references would be named {label}. Rename a class or a file.",
            )

    stray = [key for key in shared | flags if key.startswith("custom.")]
    require(
        not stray or any(custom.is_custom(keys["objective"]) for keys in chosen.values()),
        f"{', '.join(stray)} would set a field of your own objective, but no setting names one.",
    )
    chosen |= {
        name: references[name] for name in sorted(references, key=_order) if name not in chosen
    }
    built = [_setting(name, keys) for name, keys in chosen.items()]
    require(len({s.kind for s in built}) == 1, "A study is of showers or of your data, not both.")
    return Sweep(preset, built, seeds, tuple(given), tuple(flags))


def _order(reference: str) -> tuple:
    name, _, changes = reference.partition("+")
    return changes, name != "untrained", name != "raw"


def _setting(name: str, keys: Keys) -> FactorSetting:
    return (images.ImageSetting if keys["data.path"] else ShowerSetting)(name, nest(keys))


def _located(keys: Keys, folder: Path) -> Keys:
    """`keys` under their full names, with each relative file taken from `folder`."""

    def locate(key: str, value: Any) -> Any:
        if key == "measure.probes":
            return tuple(locate("objective", name) for name in coerce(key, value, ("",)))
        file = key == "data.path" and value and isinstance(value, str | os.PathLike)
        code = key in ("objective", "encoder.module") and custom.is_custom(value)
        return custom.anchored(str(value), folder) if file or code else value

    return {_SHORT.get(key, key): locate(_SHORT.get(key, key), v) for key, v in keys.items()}


def _resolve(preset: Keys, setting: Keys, keys: Keys) -> Keys:
    """One setting's config. The user's data, and their objective's defaults, beat the preset."""
    keys = dict(keys)
    if module := keys.pop("encoder.module", None):
        require(custom.is_custom(module), f"encoder must be FILE.py:Class, not {module!r}.")
        chosen = {key: keys.pop(key) for key in list(keys) if key.startswith("encoder.")}
        fields = custom.encoder_keys(module, chosen)
        # Predictors take its number of heads, and its examples may depend on each other.
        heads = coerce("encoder.heads", fields.get("encoder.heads", DEFAULT_HEADS), 0)
        preset = preset | {"encoder.heads": heads, "plan.microbatch": 0}
    config = resolve(preset | setting, keys)
    if config["data.path"]:
        preset = preset | images.fitted(config, keys)
    if custom.is_custom(name := config["objective"]):
        keys = {k: v for k, v in custom.declared(name).items() if k not in setting} | keys
    config = resolve(preset | setting, keys)
    if not module:
        return config
    config = {key: value for key, value in config.items() if not key.startswith("encoder.")}
    return config | fields


def _grid_points(grid: Keys) -> list[Keys]:
    for key, values in grid.items():
        require(
            isinstance(values, list | tuple | range) and values, f"grid.{key} must list values."
        )
    points = itertools.islice(itertools.product(*grid.values()), _MAX_SETTINGS + 1)
    return [dict(zip(grid, point, strict=True)) for point in points]


def _label(name: str, changes: Keys) -> str:
    def text(value: Any) -> str:
        if isinstance(value, tuple):
            return ",".join(map(text, value))
        return Path(str(value).rpartition(":")[2]).name  # Of a file, its class or else its name.

    return "+".join([name, *(f"{key}={text(value)}" for key, value in changes.items())])


def _references(keys: Keys, own: Collection[str], preset: Keys, common: Keys) -> dict[str, Keys]:
    """A setting's references, named by how its `own` keys change their data, encoder or probe."""
    if keys["objective"] in REFERENCES:
        return {}
    matters = ("world.", "encoder.", "probe.", "measure.spots", "measure.probe", "data.")
    views = ("data.match", "data.studied", "data.redrawn")
    changes = {
        k: v for k, v in keys.items() if k in own and k.startswith(matters) and k not in views
    }
    if changes:
        # Fields of an encoder that only some settings name mean nothing to the others.
        fields = "encoder." if "encoder.module" in changes else "custom."
        plain = _resolve(preset, {}, {k: v for k, v in common.items() if not k.startswith(fields)})
        changes = {key: value for key, value in changes.items() if value != plain.get(key)}
    names = keys["measure.references"]
    if names and any(isinstance(p, ImageProbe) for p in _setting("", keys).evaluators):
        names += (CONSTANT,)
    return {_label(name, changes): keys | {"objective": name} for name in names}


def check_idle_keys(sweep: Sweep[FactorSetting]) -> None:
    """Refuses flags that ask for what no setting does, and names other idle keys in a note."""
    read = set().union(*(setting.read_keys() for setting in sweep.settings))
    idle = {key: "No setting or probe here reads" for key in sweep.given if key not in read}
    if trained := [setting for setting in sweep.settings if setting.trains]:
        steps, longest = (
            max((step for s in trained for step in s.config.measure.steps), default=0),
            max(s.config.train.steps for s in trained),
        )
        if "measure.steps" in sweep.given and steps > longest:
            idle["measure.steps"] = f"Training ends at step {longest}, before step {steps} of"
        only_ema = all(set(s.config.measure.copies) == {"ema"} for s in trained)
        if only_ema and not any("encoder" in s.objective.ema for s in trained):
            idle["measure.copies"] = "No encoder here has the EMA copy named in"
    for key, cause in idle.items():
        refused = key in sweep.flags and key.startswith(_REFUSED)
        require(not refused, f"{cause} {key}. Change it, or leave it out.")
    for cause in dict.fromkeys(idle.values()):
        warn(f"{cause} {', '.join(key for key in idle if idle[key] == cause)}.")
