"""A setting of a study of known factors, and how layers of choices become its config."""

import abc
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Self

import flax.linen as nn
import jax
import numpy as np

from jepa_readability.data.augmentation import Augmentation
from jepa_readability.data.factors import FactorChoice
from jepa_readability.data.pixels import Scale
from jepa_readability.data.plants import PLANTED, CheckedPlant, Planted, make_plant
from jepa_readability.data.source import Source
from jepa_readability.data.stored import Reading
from jepa_readability.encoders.model import Model, constant_model, frozen, raw_model
from jepa_readability.encoders.saved import COPIES, encoder_weights
from jepa_readability.models import Encoder
from jepa_readability.models.adapter import BUILT_IN, DEFAULT_HEADS, calibrated, own_encoder
from jepa_readability.models.encoder import untrained
from jepa_readability.objectives import Masking, Objective
from jepa_readability.objectives.ijepa import CollapsingIJEPA
from jepa_readability.objectives.supervised import Supervised
from jepa_readability.probes.ceiling import WITH_CEILING, Ceiling
from jepa_readability.probes.movement import Movement
from jepa_readability.probes.on_tokens import ImageAttention, NoiseCurve
from jepa_readability.probes.per_image import ImageProbe, NearestNeighbours, Ridge
from jepa_readability.probes.pictures import as_shown
from jepa_readability.probes.protocol import Evaluator
from jepa_readability.runtime.config import Keys, coerce, flatten, nest, section, typed
from jepa_readability.runtime.errors import require, require_choice, require_range
from jepa_readability.runtime.files import replacing
from jepa_readability.runtime.plan import default_plan
from jepa_readability.runtime.user_code import (
    fingerprint,
    imports_digest,
    is_custom,
    load_class,
    short_name,
)
from jepa_readability.study.custom import (
    OBJECTIVES,
    declared,
    encoder_keys,
    field_value,
    fields_of,
    own_objective,
)
from jepa_readability.study.derived import derived, safeguards
from jepa_readability.study.kinds import setting_class
from jepa_readability.study.presets import (
    CEILING,
    CONSTANT,
    NOT_TRAINED,
    PRESETS,
    REFERENCES,
    SETTINGS,
    SUPERVISED,
)
from jepa_readability.study.setting import Job, Setting
from jepa_readability.training import OptimizerConfig, Recording, RunFolder, migrate
from jepa_readability.training.run_folder import require_storable
from jepa_readability.training.workdir import Workdir

if TYPE_CHECKING:
    from jepa_readability.study.request import Request

_CLASSES = OBJECTIVES | {"ijepa_collapsing": CollapsingIJEPA, SUPERVISED: Supervised}
# Lists that are empty by default, which can't show the type of their items.
_NAMES = ("factors", "classes", "numbers", "missing", "match", "studied", "redrawn")
_LISTS = flatten(dict.fromkeys(_NAMES, ("",)) | dict.fromkeys(("mean", "std"), (0.0,)), "data.")
# These may name a user's code.
CLASS_KEYS = ("objective", "encoder.module", "augment.function", "plant.kind")


class FactorSetting(Setting):
    """An objective to train on images, or one of the references."""

    named: ClassVar[dict[str, Keys]] = SETTINGS
    supervised: ClassVar[type[Supervised]] = Supervised
    probes: ClassVar[dict[str, type[Evaluator]]] = {
        "movement": Movement,
        "ridge": Ridge,
        "knn": NearestNeighbours,
        "linear": NoiseCurve,
        "attention": ImageAttention,
    }

    @classmethod
    def defaults(cls) -> Keys:
        """The classes' own, and this machine's plan."""
        sections = {
            "data": {"path": "", **fields_of(Reading), **fields_of(FactorChoice)}
            | dict.fromkeys(section(_LISTS, "data"), ()),
            "views": {"condition": "shared"},
            "augment": fields_of(Augmentation),
            "plant": {"kind": "", "amplitude": 0.0},
            "encoder": fields_of(Encoder),
            "objective": "ijepa",
            **{name: fields_of(x, "encoder", "masking") for name, x in OBJECTIVES.items()},
            "masks": fields_of(Masking),
            "train": {"batch": 128, **fields_of(OptimizerConfig)},
            "plan": dataclasses.asdict(plan := default_plan()),
            "record": fields_of(Recording),
            "measure": {"steps": (), "probes": ("ridge", "knn"), "copies": ("default",)},
            "measure.references": REFERENCES,
            "probe": {k: v for p in cls.probes.values() for k, v in p(plan=plan).config.items()},
            "audit": {"every": 1000, "events": 128},
        }
        return flatten(sections)

    @classmethod
    def scale(cls, preset: str) -> Keys:
        require_choice("The preset", preset, tuple(PRESETS))
        return PRESETS[preset].keys

    @classmethod
    def defaults_for_data(cls, preset: str, config: Keys, chosen: Keys) -> Keys:
        """Values that suit the data, in place of a preset's. `config` is resolved without them."""
        return {}

    @classmethod
    def resolve(cls, preset: str, setting: Keys, chosen: Keys, earlier: bool = False) -> Keys:
        """One config from its layers, each of which beats those before it.

        They are the defaults, the preset, what suits the data, the defaults of the user's own
        objective, the named `setting`, and the user's `chosen` keys. In a folder that an
        `earlier` release began, the defaults are that release's.
        """
        defaults, scale, chosen, encoder = cls.defaults(), cls.scale(preset), dict(chosen), {}
        if module := chosen.pop("encoder.module", None):
            fields = {key: chosen.pop(key) for key in list(chosen) if key.startswith("encoder.")}
            encoder = encoder_keys(module, fields)
            # Predictors take its number of heads, and its examples may depend on each other.
            heads = coerce("encoder.heads", encoder.get("encoder.heads", DEFAULT_HEADS), 0)
            scale = scale | {"encoder.heads": heads, "plan.microbatch": 0}
            if defaults["plan.kernels"] == "cpu":  # Where convolutions are slow inside a loop.
                scale["plan.steps_per_dispatch"] = 1
        chosen = _typed(chosen, defaults)
        if earlier:
            then = {key: (defaults | scale)[key] for key in migrate.UNDERIVED}
            chosen = migrate.EARLIER_DEFAULTS | then | chosen
        objective = (defaults | setting | chosen)["objective"]
        config = defaults | scale | PRESETS[preset].methods.get(objective, {}) | setting | chosen
        if is_custom(module):  # It may need images of one size.
            config["dino.local_crops"] = 0
        if is_custom(name := config["objective"]):
            own = {k: v for k, v in declared(name, defaults).items() if k not in setting}
            chosen = _typed(own, defaults) | chosen
        if kind := config["plant.kind"]:
            config["measure.references"] = (
                *REFERENCES,
                CEILING if kind in WITH_CEILING else SUPERVISED,
            )
            config["measure.probes"] = ("ridge", "knn", "movement")
        config |= cls.defaults_for_data(preset, config, chosen) | setting | chosen
        config |= derived(config, defaults)
        if preset != "paper":
            config |= safeguards(config, family_of(config["objective"]))
        config |= chosen
        if config["objective"] == SUPERVISED:  # It predicts no view, so there is nothing to audit.
            config["audit.every"] = 0
        if module:
            config = {key: value for key, value in config.items() if not key.startswith("encoder.")}
        if module == BUILT_IN and "encoder.stem" not in fields:
            encoder["encoder.stem"] = max(cls("", nest(config)).image_shape[0] // 32, 1)
        return config | encoder

    @classmethod
    def variants(cls, config: Keys) -> list[Keys]:
        """The changes that make each of the settings that `config` stands for."""
        return [{}]

    @classmethod
    @abc.abstractmethod
    def for_probe(cls, request: "Request") -> Self:
        """The setting whose source `probe` reads. It takes up the choices that it uses."""

    @property
    @abc.abstractmethod
    def clean_shape(self) -> tuple[int, ...]:
        """Of an image before anything is planted in it."""

    @property
    @abc.abstractmethod
    def clean_source(self) -> Any: ...

    @abc.abstractmethod
    def pixel_scale(self) -> Scale:
        """Measured on the clean images."""

    @property
    def input_scale(self) -> Scale:
        """What is done to an image before the encoder sees it."""
        return Scale((0.0,), (1.0,))

    @functools.cached_property
    def plant(self) -> CheckedPlant | None:
        kind, amplitude = self.config.plant.kind, self.config.plant.amplitude
        return make_plant(kind, amplitude, self.pixel_scale(), self.clean_shape) if kind else None

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.plant.shape if self.plant else self.clean_shape

    @property
    def source(self) -> Source:
        return self.planted(self.clean_source)

    def planted(self, source: Any) -> Source:
        if not self.plant:
            return source
        # A condition is about the plant, unless it names factors of a simulator.
        condition = "shared" if self.config.data.studied else self.config.views.condition
        labelled = self.config.objective == SUPERVISED
        return Planted(source, self.plant, self.input_scale, condition, labelled)

    @property
    def plant_keys(self) -> Keys:
        return flatten(self.config.plant, "plant.") if self.plant else {}

    def planted_example(self) -> dict[str, Any]:
        """A test image, clean and with a large value planted, if there is a plant."""
        if not self.plant:
            return {}
        clean = self.clean_source.probe_set(self.config.probe.events, self.plan).inputs[-1:]
        value = self.plant.values(np.arange(100)).max(keepdims=True)
        pair = clean, self.plant.into(clean, np.arange(1), value)
        return {PLANTED: np.concatenate([as_shown(x, self.pixel_range()) for x in pair])}

    @abc.abstractmethod
    def pixel_range(self) -> tuple[float, float]: ...

    @property
    @abc.abstractmethod
    def data_identity(self) -> Keys:
        """The part of `identity` that the data and their views decide."""

    @abc.abstractmethod
    def examples(self) -> dict[str, Any]:
        """The arrays that the report draws to show what a model sees."""

    @abc.abstractmethod
    def check_data(self) -> None:
        """Refuses keys that don't suit the data."""

    def probe_sources(self) -> Iterator[tuple[str, int | None, Source]]:
        """What is probed, with the end of its files' names and its `probe_spots`."""
        yield "images", None, self.source

    def prepare(self, images: np.ndarray) -> np.ndarray:
        """Does to a probe set's inputs whatever training does."""
        return images

    def published_as(self, probe: str) -> str | None:
        return None

    @property
    def trains(self) -> bool:
        return self.config.objective not in NOT_TRAINED

    @property
    def seeded(self) -> bool:
        return self.config.objective not in ("raw", CONSTANT, CEILING)

    @property
    def encoder(self) -> Any:
        if "module" in (keys := self.config.encoder):
            return own_encoder(keys.module, keys, self.image_shape)
        return Encoder(**keys)

    @property
    def objective(self) -> Objective:
        name = self.config.objective
        fields = dict(self.config[self.family]) if self.family else {}
        if self.family == "ijepa":
            fields["masking"] = Masking(**self.config.masks)
        if is_custom(name):
            return own_objective(name, self.encoder, {**fields, **self.config.get("custom", {})})
        if name == SUPERVISED:
            return (Supervised if self.plant else self.supervised)(self.encoder)
        return _CLASSES[name](self.encoder, **fields)

    @property
    def family(self) -> str | None:
        return family_of(self.config.objective)

    @property
    def optimizer(self) -> OptimizerConfig:
        return OptimizerConfig(**{k: v for k, v in self.config.train.items() if k != "batch"})

    @property
    def user_code(self) -> dict[str, str]:
        names = {"objective": self.config.objective, "encoder": self.config.encoder.get("module")}
        names["plant"] = self.config.plant.kind
        names["augment"] = self.config.augment.function if self.trains else None
        return {role: name for role, name in names.items() if is_custom(name)}

    @property
    def identity(self) -> Keys:
        sections, code = ["encoder", "objective"], self.user_code
        if self.trains:
            sections += ["train", self.family or ""]
        if self.family == "ijepa":
            sections.append("masks")
        if "objective" in code:
            sections.append("custom")
        keys = self.data_identity | self.plant_keys
        keys |= flatten({k: x for k, x in self.config.items() if k in sections})
        classes = (key for key in CLASS_KEYS if is_custom(keys.get(key)))
        keys |= {key: short_name(keys[key]) for key in classes}
        sources = {f"{role}_source": fingerprint(name) for role, name in code.items()}
        sources |= {f"{role}_imports": imports_digest(name) for role, name in code.items()}
        return keys | sources

    def read_keys(self) -> set[str]:
        """The config keys that have an effect here."""
        keys = {f"probe.{key}" for probe in self.evaluators for key in probe.config}
        sections = ["measure", "record", "plan", *(["audit"] if self.trains else [])]
        keys |= {key for key in self.defaults() if key.partition(".")[0] in sections}
        return keys | self.identity.keys()

    def evaluator(self, name: str) -> Evaluator:
        keys = self.config.probe
        if not is_custom(name):
            require_choice("measure.probes", name, (*self.probes, "FILE.py:Class"))
            probe = self.probes[name]
            return probe(plan=self.plan, **{k: keys[k] for k in fields_of(probe) if k in keys})
        own = load_class(name, Evaluator)
        title = getattr(own, "name", "")
        require(
            re.fullmatch(r"\w{1,40}", title) and title not in (*self.probes, "config"),
            f"{own.__name__} needs a `name` of its own, of letters and digits.",
        )
        # A user's probe shares only these keys, so that its own defaults stand.
        shared = ("events", "pooling") if issubclass(own, ImageProbe) else ()
        for key in shared:
            same = getattr(own, key) == getattr(ImageProbe, key)
            require(same, f"{own.__name__} declares `{key}`, a config key. Set probe.{key}.")
        return own(
            plan=self.plan,
            fingerprint=fingerprint(name) + imports_digest(name),
            **{k: keys[k] for k in shared},
        )

    @property
    def evaluators(self) -> list[Evaluator]:
        if self.config.objective == CEILING:
            return [Ceiling(plan=self.plan, events=self.config.probe.events)]
        probes = [self.evaluator(name) for name in dict.fromkeys(self.config.measure.probes)]
        return [p for p in probes if self.config.objective != CONSTANT or isinstance(p, ImageProbe)]

    def jobs(self, run: RunFolder, stop_at: int | None) -> Iterator[Job]:
        measure, end, copies = self.config.measure, self.last_step(stop_at), {"none"}
        if self.trains:
            has_ema = "encoder" in self.objective.ema
            copies = {"ema" if has_ema and c != "online" else "online" for c in measure.copies}
        steps = {end, *(step for step in measure.steps if step < end)}
        for step, copy, (tag, spots, source), probe in itertools.product(
            sorted({*steps, *run.steps()}), sorted(copies), self.probe_sources(), self.evaluators
        ):
            path = run.path / f"measurements/step{step}-{copy}-{probe.name}-{tag}.json"
            if step in steps or path.exists():  # One that exists may be outdated.
                yield Job(probe, source, path, step, copy, spots)

    def model(self, run: RunFolder, seed: int, step: int, copy: str) -> Model:
        if not self.trains:
            return self.reference(self.config.objective, seed)
        variables, _ = encoder_weights(run, step, copy)
        return frozen(self.encoder, variables, self.plan).after(self.prepare)

    def reference(self, name: str, seed: int, all_layers: bool = False) -> Model:
        if name in (CONSTANT, CEILING):
            return constant_model()
        if name == "raw":
            return raw_model(self.encoder.patch).after(self.prepare)
        variables = self.untrained_variables(self.encoder, seed, self.prepare)
        return frozen(self.encoder, variables, self.plan, all_layers).after(self.prepare)

    def untrained_variables(self, encoder: nn.Module, seed: int, prepare: Callable) -> dict:
        """New weights, with any batch norm set on the probes' training images."""
        variables = untrained(encoder, jax.random.key(seed), self.image_shape)
        if "batch_stats" not in variables:
            return variables
        inputs, _, splits, *_ = self.source.probe_set(self.config.probe.events, self.plan)
        return calibrated(encoder, variables, prepare(inputs[: min(splits.train.stop, 256)]))

    def record(self, job: Job, rows: list[dict]) -> list[dict]:
        columns: Keys = {"step": job.step, "copy": job.copy, "probe_spots": job.spots}
        columns["published_as"] = self.published_as(job.evaluator.name)
        columns["revision"] = migrate.REVISION
        # The constant guess has no encoder to collapse.
        fixed = {"collapsed": False} if self.config.objective == CONSTANT else {}
        return [columns | row | fixed for row in job.evaluator.complete(rows)]

    def prepare_report(self, folder: Workdir) -> None:
        if not (path := folder.path / "examples.npz").exists():
            with replacing(path) as file:
                np.savez_compressed(file, **self.examples(), **self.planted_example())

    def check(self) -> None:
        """Refuses now whatever would fail once the work is under way."""
        require(
            re.fullmatch(r"[^\W_][\w.,=+-]{0,199}", self.name),
            f"A setting can't be named {self.name!r}. Use letters, digits and _ . , = + -",
        )
        measure, probe, evaluators = self.config.measure, self.config.probe, self.evaluators
        for key, choices in {
            "copies": COPIES,
            "references": (*REFERENCES, CEILING, SUPERVISED),
        }.items():
            for value in measure[key]:
                require_choice(f"measure.{key}", value, choices)
        for step in measure.steps:
            require_range("measure.steps", step, 0, 10**9)
        require_range("probe.events", probe.events, 120, 10**6)
        require_range("audit.every", self.config.audit.every, 0, 10**9)
        require_range("audit.events", self.config.audit.events, 16, 4096)
        names = {evaluator.name for evaluator in evaluators}
        require(len(names) == len(evaluators), "Two probes have the same `name`. Rename one.")
        self.check_data()
        objective, kind = self.config.objective, self.config.plant.kind
        needy = (CEILING, SUPERVISED) if self.supervised is Supervised else (CEILING,)
        require(
            kind or objective not in needy,
            f"{objective} is a reference for a planted factor. Give --plant.",
        )
        require(
            objective != CEILING or kind in WITH_CEILING,
            f"Only {' and '.join(WITH_CEILING)} have a ceiling. Use the reference {SUPERVISED}.",
        )
        require(
            probe.pooling not in ("class", "pooler")
            or not any(isinstance(p, ImageProbe) for p in evaluators),
            "A study's encoders have no class token or pooler. Change probe.pooling.",
        )
        _ = self.recording, self.source, self.encoder, Masking(**self.config.masks)
        if self.trains:
            require_storable(shapes := self.trainer.shapes)
            require(
                "encoder" in shapes.params,
                f"{self.config.objective} never calls self.encoder, which is what is probed.",
            )


def _typed(chosen: Keys, defaults: Keys) -> Keys:
    """A config may serve both kinds of study, so the other's keys are known, though never read."""
    fields = ("custom.", "simulator.")
    own = {key: field_value(key, x) for key, x in chosen.items() if key.startswith(fields)}
    rest = {key: value for key, value in chosen.items() if key not in own}
    rest |= {k: str(rest[k]) for k in rest.keys() & {"data.nodata", "data.missing"}}  # Or numbers.
    known = defaults if rest.keys() <= defaults.keys() else setting_class("showers").defaults()
    return typed(rest, known | _LISTS) | own


def family_of(name: str) -> str | None:
    """The built-in objective that this one is or extends, and whose config keys it takes."""
    if name in NOT_TRAINED:
        return None
    require(
        name in _CLASSES or is_custom(name),
        f"objective must be one of {', '.join(_CLASSES)}, or FILE.py:Class, not {name!r}.",
    )
    cls = _CLASSES.get(name) or load_class(name, Objective)
    return next((family for family, base in OBJECTIVES.items() if issubclass(cls, base)), None)
