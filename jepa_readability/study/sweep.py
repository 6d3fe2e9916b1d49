"""From a preset, a config file and flags to the settings and seeds of a study."""

import dataclasses
import itertools
import os
import re
import runpy
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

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
    require_whole,
    type_name,
    warn,
)
from jepa_readability.runtime.files import local_path
from jepa_readability.runtime.options import LISTING, option
from jepa_readability.runtime.user_code import anchored, is_custom
from jepa_readability.study.custom import OBJECTIVES
from jepa_readability.study.factors import CLASS_KEYS, FactorSetting
from jepa_readability.study.inputs import Opener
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
from jepa_readability.study.resolving import resolve, typed_keys
from jepa_readability.study.setting import Setting
from jepa_readability.training import migrate

_MAX_SETTINGS = 1000
_NAMING = ("data.", "simulator.", "plant.", "objective", "train.init")  # Keys that `Opener` reads.
_FILES = ("data.path", "data.table", "train.init")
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
        require_whole("The number of shards", count, 1, 10**6)
        require_whole("The shard's index", index, 0, count - 1)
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
        is_mapping = source is None or hasattr(source, "items")
        require(is_mapping, f"A config must be a dict or a Python file, not {type_name(source)}.")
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


@dataclasses.dataclass(frozen=True)
class _Builder:
    """Makes the configs and the settings of one sweep."""

    cls: type[FactorSetting]
    preset: str
    opener: Opener
    rules: migrate.Rules

    def config(self, setting: Keys, chosen: Keys) -> Keys:
        """Opens what the keys name, and then resolves them."""
        defaults = self.cls.defaults()
        naming = {k: v for k, v in chosen.items() if k.startswith(_NAMING)}
        keys = defaults | self.cls.scale(self.preset) | self.rules.keys | setting
        keys |= typed_keys(naming, defaults) | {"encoder.module": chosen.get("encoder.module")}
        return resolve(self.cls, self.preset, setting, chosen, self.opener.open(keys), self.rules)

    def setting(self, name: str, config: Keys) -> FactorSetting:
        return self.cls(name, nest(config), self.opener.open(config))


class _Variation(NamedTuple):
    """One named setting at one point of the grid, with the keys that set it apart."""

    name: str
    changes: Keys  # Its own, in the config.
    point: Keys


def make_sweep(
    preset: str | None = None,
    settings: Iterable[str] | None = None,
    seeds: Iterable[int] | None = None,
    config: ConfigSource = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    grid: Mapping[str, Sequence] | None = None,
    opener: Opener | None = None,
    rules: migrate.Rules = migrate.CURRENT_RULES,
) -> Sweep[FactorSetting]:
    """Arguments beat the config, which beats the setting, which beats the preset."""
    file = read_config(config)
    set_up(file, overrides)
    flags = _located(flatten(overrides or {}), Path())
    opener = opener or Opener()
    anywhere = flatten(file) | flags

    names_data = any(x and re.search(r"(^|\.)data(\.path)?$", key) for key, x in anywhere.items())
    on_data = names_data or opener.data is not None
    if preset is None:
        preset = file.get("preset", rules.data_preset if on_data else "quick")
    require_choice("The preset", preset, tuple(PRESETS))
    is_cnn = BUILT_IN in (anywhere.get("encoder"), anywhere.get("encoder.module"))
    listed = file.get("settings", UNMASKED if is_cnn else PRESETS[preset].settings)
    usual_seeds = rules.preset_seeds.get(preset, PRESETS[preset].seeds)
    seeds = read_seeds(file.get("seeds", usual_seeds) if seeds is None else seeds)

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
    variations = [
        _Variation(name, _located(flatten(own.get(name, {})), folder), point)
        for name, point in itertools.product(names, points)
    ]

    paths = {bool((shared | x.changes | x.point | flags).get("data.path")) for x in variations}
    require(len(paths) == 1, "A study is of showers or of your data, not both.")
    cls = setting_class("images" if paths.pop() or opener.data is not None else "showers")
    sweep = _sweep(_Builder(cls, preset, opener, rules), variations, own, shared, flags, seeds)
    # A file's keys may be for settings that this command leaves out.
    filed = [key for key in shared if settings is None and key.partition(".")[0] in OBJECTIVES]
    return dataclasses.replace(sweep, flags=(*flags, *filed))


def _sweep(
    builder: _Builder,
    variations: list[_Variation],
    defined: Collection[str],
    shared: Keys,
    flags: Keys,
    seeds: tuple[int, ...],
) -> Sweep[FactorSetting]:
    """`defined` are the names of the config's own settings, and `shared` its other keys."""
    configs: dict[str, Keys] = {}
    references: dict[str, Keys] = {}
    meant: dict[str, list[str]] = {}
    given = dict(flags)
    for name, changes, point in variations:
        base = _base(builder, name, changes, defined)
        changes = {key: value for key, value in changes.items() if key != "base"}
        keys = shared | changes | point | flags
        given |= keys
        resolved = builder.config(base, keys)

        for variant in builder.cls.variants(resolved, builder.opener.open(resolved)):
            label = _label(name, {key: resolved.get(key, "") for key in point} | variant)
            same = configs.setdefault(label, resolved | variant) == resolved | variant
            require(same, f"Two settings would be named {label}. Rename a class.")
            meant[label] = [*point, *(k for k in changes if k.partition(".")[0] in OBJECTIVES)]

        own_keys = (changes | point).keys() - flags
        if "train.init" in own_keys:  # It brings its encoder, which needs its own untrained twin.
            own_keys |= {key for key in resolved if key.startswith("encoder.")}
        for label, reference in _references(builder, resolved, own_keys, shared | flags).items():
            first = references.setdefault(label, reference)
            require(
                all(first.get(key) == reference.get(key) for key in _SHORT.values()),
                f"Two references would be named {label}. Rename a class or a file.",
            )

    stray = [key for key in shared | flags if key.startswith("custom.")]
    require(
        not stray or any(is_custom(keys["objective"]) for keys in configs.values()),
        f"{', '.join(stray)} would set a field of your own objective, but no setting names one.",
    )
    configs |= {k: references[k] for k in sorted(references, key=_order) if k not in configs}
    built = [builder.setting(name, keys) for name, keys in configs.items()]
    return Sweep(builder.preset, built, seeds, tuple(given), own=meant)


def _base(builder: _Builder, name: str, changes: Keys, defined: Collection[str]) -> Keys:
    """The keys of the named setting that this one starts from, if any."""
    named = builder.cls.named
    # A config's own setting may share a plain name, such as `simclr`, and not its meaning.
    only_shares_name = name in PLAIN_NAMES and (
        "objective" in changes or not builder.rules.plain_names
    )
    is_new = name in defined and (name not in named or only_shares_name)
    base = changes.get("base", None if is_new else name)
    if base is None:
        return {}
    offered = [*named, *(other for other in defined if other != base)]
    if base not in named:
        require_known("setting", base, offered, f"See {option(LISTING, 'run')}.")
    return named.get(base, {})


def _order(reference: str) -> tuple:
    name, _, changes = reference.partition("+")
    return changes, name != "untrained", name != "raw"


def _located(keys: Keys, folder: Path) -> Keys:
    """`keys` under their full names, with each relative file taken from `folder`."""

    def locate(key: str, value: Any) -> Any:
        if key == "measure.probes":
            return tuple(locate("objective", name) for name in coerce(key, value, ("",)))
        file = key in _FILES and value and isinstance(value, str | os.PathLike)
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
    builder: _Builder, keys: Keys, own: Collection[str], common: Keys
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
        plain = builder.config({}, rest)
        changes = {key: value for key, value in changes.items() if value != plain.get(key)}
    names = keys["measure.references"]
    if names and any(isinstance(p, ImageProbe) for p in builder.setting("", keys).evaluators):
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
        base = builder.config({}, rest | kept) if idle else keys
        if name == SUPERVISED:  # It trains, so it takes no key from the setting's own method.
            base = builder.config({}, common | kept | {"objective": name})
        references[_label(name, kept)] = base | {"objective": name}
    return references


def check_idle_keys(sweep: Sweep[FactorSetting], refuses: bool) -> None:
    """Refuses flags that ask for what no setting does, if it `refuses`, and warns of other keys."""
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
    for setting in trained if refuses else ():
        for key in set(sweep.own.get(setting.name, ())) - setting.read_keys():
            raise InputError(
                f"{setting.name} trains {setting.config.objective}, on which {key} has no effect. "
                "Give it another `base`, or leave the key out."
            )
    for key, cause in idle.items():
        refused = refuses and key in sweep.flags and key.partition(".")[0] in _REFUSED
        require(not refused, f"{cause} {key}. Change it, or leave it out.")
    for cause in dict.fromkeys(idle.values()):
        warn(f"{cause} {', '.join(key for key in idle if idle[key] == cause)}.")
