"""From a preset, a config file and flags to the settings and seeds of a study."""

import dataclasses
import functools
import itertools
import os
import re
import runpy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from jepa_readability.data.source import MAX_SEED
from jepa_readability.models.adapter import BUILT_IN
from jepa_readability.probes.per_image import ImageProbe
from jepa_readability.runtime.config import Keys, coerce, flatten, nest, require_known, set_up
from jepa_readability.runtime.errors import (
    InputError,
    blaming,
    require,
    require_choice,
    require_range,
    warn,
)
from jepa_readability.runtime.files import local_path
from jepa_readability.runtime.user_code import anchored, is_custom
from jepa_readability.study.custom import OBJECTIVES
from jepa_readability.study.factors import CLASS_KEYS, FactorSetting
from jepa_readability.study.kinds import setting_class
from jepa_readability.study.presets import (
    CEILING,
    CONSTANT,
    PLAIN_NAMES,
    PRESETS,
    REFERENCES,
    SUPERVISED,
    UNMASKED,
)
from jepa_readability.study.setting import Setting

_MAX_SETTINGS = 1000
_SHORT = {"encoder": "encoder.module", "data": "data.path"}

S = TypeVar("S", bound=Setting, covariant=True)
ConfigSource = str | os.PathLike | Mapping[str, Any] | None
# A flag of these asks for something that would not happen. Other keys also set a scale, which
# commands for several objectives and probes share.
_REFUSED = (*OBJECTIVES, "measure", "data", "augment", "world", "plant", "simulator")
# Keys that a reference shares with its setting.
_SHARED = (
    "world.",
    "encoder.",
    "probe.",
    "measure.spots",
    "measure.probe",
    "data.",
    "plant.",
    "simulator.",
)
# Keys that leave a reference as it is.
_IDLE: dict[str, tuple[str, ...]] = {"raw": ("encoder.", "data.mean", "data.std")}
_IDLE[CEILING] = (*_IDLE["raw"], "probe.pooling", "probe.neighbours")
_IDLE[CONSTANT] = (*_IDLE[CEILING], "plant.amplitude")


@dataclasses.dataclass(frozen=True)
class Sweep(Generic[S]):
    preset: str | None
    settings: Sequence[S]  # The references come last.
    seeds: tuple[int, ...]
    given: tuple[str, ...] = ()  # The config keys that the user set, anywhere.
    flags: tuple[str, ...] = ()  # Those of them that some setting must read.
    # By setting, those that are meant for it in particular.
    own: Mapping[str, Collection[str]] = dataclasses.field(default_factory=dict)

    def share(self, index: int = 0, count: int = 1) -> list[tuple[S, list[int]]]:
        """One of `count` even shares of the runs, with a setting's seeds next to each other."""
        require_range("The number of shards", count, 1, 10**6)
        require_range("The shard's index", index, 0, count - 1)
        mine = []
        for trains in (True, False):
            settings = [setting for setting in self.settings if setting.trains == trains]
            runs = [(s, seed) for s in settings for seed in (self.seeds if s.seeded else (0,))]
            mine += [run for i, run in enumerate(runs) if i * count // len(runs) == index]
        groups = itertools.groupby(mine, key=lambda run: run[0])
        return [(setting, [seed for _, seed in runs]) for setting, runs in groups]


def read_config(source: ConfigSource) -> Keys:
    """The top level of a mapping, or of what a Python file's `get_config()` returns."""
    if not isinstance(source, str | os.PathLike):
        return dict(source.items()) if source else {}
    path = local_path(source).absolute()
    require(path.is_file(), f"There is no config file {path}.")
    require(path.suffix == ".py", f"A config is a Python file with get_config(), unlike {path}.")
    with blaming(f"{path} failed"):
        config = runpy.run_path(str(path)).get("get_config", lambda: None)()
    require(hasattr(config, "items"), f"{path} must define get_config(), to return a ConfigDict.")
    return dict(config.items())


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
    earlier: bool = False,
    grid: Mapping[str, Sequence] | None = None,
) -> Sweep[FactorSetting]:
    """Arguments beat the config, which beats the setting, which beats the preset."""
    file, flags = read_config(config), _located(flatten(overrides or {}), Path())
    set_up(file, flags)
    keys = flatten(file) | flags
    on_data = any(x and re.search(r"(^|\.)data(\.path)?$", key) for key, x in keys.items())
    usual = "images" if on_data and not earlier else "quick"
    preset = file.get("preset", usual) if preset is None else preset
    require_choice("The preset", preset, tuple(PRESETS))
    masks = BUILT_IN not in (keys.get("encoder"), keys.get("encoder.module"))
    file = {
        "settings": PRESETS[preset].settings if masks else UNMASKED,
        "seeds": PRESETS[preset].seeds,
    } | file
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
    points = [_located(point, folder) for point in _grid_points(axes | dict(grid or {}))]
    require_range("The number of settings", len(names) * len(points), 1, _MAX_SETTINGS)

    chosen: dict[str, Keys] = {}
    references: dict[str, Keys] = {}
    given, kinds, meant = dict(flags), set(), {}
    for name, point in itertools.product(names, points):
        changes = _located(flatten(own.get(name, {})), folder)
        own_data = (shared | changes | point | flags).get("data.path")
        kinds.add(cls := setting_class("images" if own_data else "showers"))
        # A config's own setting may share a plain name, such as `simclr`, and not its meaning.
        known = name in cls.named and not (
            name in PLAIN_NAMES and (earlier or "objective" in changes)
        )
        base = changes.pop("base", name if known or name not in own else None)
        if base is not None and base not in cls.named:
            offered = [*cls.named, *(name for name in own if name != base)]
            require_known("setting", base, offered, "See `run --list`.")
        keys = shared | changes | point | flags
        resolved = cls.resolve(preset, cls.named.get(base, {}), keys, earlier)
        given |= keys
        for variant in cls.variants(resolved):
            label = _label(name, {key: resolved.get(key, "") for key in point} | variant)
            same = chosen.setdefault(label, resolved | variant) == resolved | variant
            require(same, f"Two settings would be named {label}. Rename a class.")
            meant[label] = [*point, *(k for k in changes if k.partition(".")[0] in OBJECTIVES)]
        own_keys = (changes | point).keys() - flags
        resolve = functools.partial(cls.resolve, preset, {}, earlier=earlier)
        needed = _references(cls, resolved, own_keys, resolve, shared | flags)
        for label, reference in needed.items():
            first = references.setdefault(label, reference)
            require(
                all(first.get(key) == reference.get(key) for key in _SHORT.values()),
                f"Two references would be named {label}. Rename a class or a file.",
            )

    stray = [key for key in shared | flags if key.startswith("custom.")]
    require(
        not stray or any(is_custom(keys["objective"]) for keys in chosen.values()),
        f"{', '.join(stray)} would set a field of your own objective, but no setting names one.",
    )
    require(len(kinds) == 1, "A study is of showers or of your data, not both.")
    chosen |= {k: references[k] for k in sorted(references, key=_order) if k not in chosen}
    built = [cls(name, nest(keys)) for name, keys in chosen.items()]
    # A file's keys may be for settings that this command leaves out.
    filed = [key for key in shared if settings is None and key.partition(".")[0] in OBJECTIVES]
    return Sweep(preset, built, seeds, tuple(given), (*flags, *filed), meant)


def _order(reference: str) -> tuple:
    name, _, changes = reference.partition("+")
    return changes, name != "untrained", name != "raw"


def _located(keys: Keys, folder: Path) -> Keys:
    """`keys` under their full names, with each relative file taken from `folder`."""

    def locate(key: str, value: Any) -> Any:
        if key == "measure.probes":
            return tuple(locate("objective", name) for name in coerce(key, value, ("",)))
        file = key == "data.path" and value and isinstance(value, str | os.PathLike)
        code = key in CLASS_KEYS and is_custom(value)
        return anchored(str(value), folder) if file or code else value

    return {_SHORT.get(key, key): locate(_SHORT.get(key, key), v) for key, v in keys.items()}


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


def _references(
    cls: type[FactorSetting], keys: Keys, own: Collection[str], resolve: Callable, common: Keys
) -> dict[str, Keys]:
    """A setting's references, named by how its `own` keys change their data, encoder or probe."""
    if keys["objective"] in REFERENCES:
        return {}
    views = ("data.match", "data.studied", "data.redrawn")
    changes = {k: keys[k] for k in keys if k in own and k.startswith(_SHARED) and k not in views}
    if changes:
        # Fields of an encoder that only some settings name mean nothing to the others.
        fields = "encoder." if "encoder.module" in changes else "custom."
        rest = {key: value for key, value in common.items() if not key.startswith(fields)}
        plain = resolve(rest)
        changes = {key: value for key, value in changes.items() if value != plain.get(key)}
    names = keys["measure.references"]
    if names and any(isinstance(p, ImageProbe) for p in cls("", nest(keys)).evaluators):
        names += (CONSTANT,)
    references = {}
    for name in names:
        # Only `untrained` depends on the encoder or on the pixels' scale, apart from raw patches.
        idle = [
            k
            for k in changes
            if k.startswith(_IDLE.get(name, ())) and (name, k) != ("raw", "encoder.patch")
        ]
        kept = {key: value for key, value in changes.items() if key not in idle}
        base = resolve(rest | kept) if idle else keys
        if name == SUPERVISED:  # It trains, so it takes no key from the setting's own method.
            base = resolve(common | kept | {"objective": name})
        references[_label(name, kept)] = base | {"objective": name}
    return references


def check_idle_keys(sweep: Sweep[FactorSetting], earlier: bool = False) -> None:
    """Refuses flags that ask for what no setting does, and names other idle keys in a note."""
    read = set().union(*(setting.read_keys() for setting in sweep.settings))
    idle = {key: "No setting or probe here reads" for key in sweep.given if key not in read}
    if trained := [setting for setting in sweep.settings if setting.trains]:
        steps = max((step for s in trained for step in s.config.measure.steps), default=0)
        longest = max(s.config.train.steps for s in trained)
        if "measure.steps" in sweep.given and steps > longest:
            idle["measure.steps"] = f"Training ends at step {longest}, before step {steps} of"
        only_ema = all(set(s.config.measure.copies) == {"ema"} for s in trained)
        if only_ema and not any("encoder" in s.objective.ema for s in trained):
            idle["measure.copies"] = "No encoder here has the EMA copy named in"
    for setting in () if earlier else trained:  # A study that has begun must be able to end.
        for key in set(sweep.own.get(setting.name, ())) - setting.read_keys():
            raise InputError(
                f"{setting.name} trains {setting.config.objective}, on which {key} has no effect. "
                "Give it another `base`, or leave the key out."
            )
    for key, cause in idle.items():
        refused = not earlier and key in sweep.flags and key.partition(".")[0] in _REFUSED
        require(not refused, f"{cause} {key}. Change it, or leave it out.")
    for cause in dict.fromkeys(idle.values()):
        warn(f"{cause} {', '.join(key for key in idle if idle[key] == cause)}.")
