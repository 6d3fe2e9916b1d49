"""A setting of a study of known factors: what its config builds, and what it measures."""

import abc
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from jepa_readability.data.augmentation import Augmentation
from jepa_readability.data.dataset import Reading
from jepa_readability.data.factors import FactorChoice
from jepa_readability.data.pixels import Scale
from jepa_readability.data.plants import PLANTED, PLANTS, CheckedPlant, Planted, checked_plant
from jepa_readability.data.source import ImageSource, Source
from jepa_readability.encoders.flax_modules import FlaxEncoder, raw_model, untrained_encoder
from jepa_readability.encoders.model import Model, constant_model
from jepa_readability.encoders.saved import COPIES, encoder_weights
from jepa_readability.models import Encoder
from jepa_readability.models.adapter import own_encoder
from jepa_readability.objectives import Masking, Objective
from jepa_readability.objectives.supervised import Supervised
from jepa_readability.probes.ceiling import WITH_CEILING, Ceiling
from jepa_readability.probes.choosing import PROBES, Named, as_probe, configured
from jepa_readability.probes.per_image import ImageProbe
from jepa_readability.probes.planted import PlantedRidge
from jepa_readability.probes.protocol import Evaluator
from jepa_readability.runtime.config import Keys, flatten, section
from jepa_readability.runtime.errors import require, require_choice, require_range
from jepa_readability.runtime.files import replacing
from jepa_readability.runtime.options import option
from jepa_readability.runtime.plan import default_plan
from jepa_readability.runtime.user_code import (
    fingerprint,
    imports_digest,
    is_custom,
    short_name,
)
from jepa_readability.study.custom import (
    OBJECTIVES,
    TRAINABLE,
    family_of,
    fields_of,
    objective_class,
    own_objective,
)
from jepa_readability.study.inputs import Inputs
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
from jepa_readability.study.start import Start
from jepa_readability.training import OptimizerConfig, migrate
from jepa_readability.training.checkpoints import require_storable
from jepa_readability.training.loop import Recording
from jepa_readability.training.run_folder import RunFolder
from jepa_readability.training.trainer import Trainer
from jepa_readability.training.workdir import Workdir

# Lists that are empty by default, which can't show the type of their items.
_NAMES = ("folders", "factors", "classes", "numbers", "missing", "match", "studied", "redrawn")
LISTS = flatten(dict.fromkeys(_NAMES, ("",)) | dict.fromkeys(("mean", "std"), (0.0,)), "data.")
# These may name a user's code.
CLASS_KEYS = ("objective", "encoder.module", "augment.function", "plant.kind")


@dataclasses.dataclass(frozen=True)
class FactorSetting(Setting):
    """An objective to train on images, or one of the references."""

    named: ClassVar[dict[str, Keys]] = SETTINGS
    supervised: ClassVar[type[Supervised]] = Supervised
    probes: ClassVar[Named] = PROBES

    inputs: Inputs = Inputs()  # noqa: RUF009

    @classmethod
    def defaults(cls) -> Keys:
        """The classes' own, and this machine's plan."""
        sections = {
            "data": {"path": "", **fields_of(Reading), **fields_of(FactorChoice)}
            | dict.fromkeys(section(LISTS, "data"), ()),
            "views": {"condition": "shared"},
            "augment": fields_of(Augmentation),
            "plant": {"kind": "", "amplitude": 0.0},
            "encoder": fields_of(Encoder),
            "objective": "ijepa",
            **{name: fields_of(x, "encoder", "masking") for name, x in OBJECTIVES.items()},
            "masks": fields_of(Masking),
            "train": {"batch": 128, "init": "", **fields_of(OptimizerConfig)},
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
    def defaults_for_data(
        cls, preset: str, config: Mapping[str, Any], chosen: Keys, inputs: Inputs
    ) -> Keys:
        """Values that suit the data, in place of a preset's. `config` is resolved without them."""
        return {}

    @classmethod
    @abc.abstractmethod
    def side(cls, config: Mapping[str, Any], inputs: Inputs) -> int:
        """The height of an image."""

    @classmethod
    def variants(cls, config: Keys, inputs: Inputs) -> list[Keys]:
        """The changes that make each of the settings that `config` stands for."""
        return [{}]

    @property
    @abc.abstractmethod
    def clean_source(self) -> ImageSource:
        """Before anything is planted."""

    @property
    def input_scale(self) -> Scale:
        """What is done to an image before the encoder sees it."""
        return Scale((0.0,), (1.0,))

    @functools.cached_property
    def plant(self) -> CheckedPlant | None:
        if self.inputs.plant is None:
            return None
        clean = self.clean_source
        return checked_plant(self.inputs.plant, clean.pixel_scale, clean.image_shape)

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.source.image_shape

    @property
    def source(self) -> ImageSource:
        return self.planted(self.clean_source)

    def planted(self, source: ImageSource) -> ImageSource:
        if not self.plant:
            return source
        # A condition is about the plant, unless it names factors of a simulator.
        condition = "shared" if self.config.data.studied else self.config.views.condition
        labelled = self.config.objective == SUPERVISED
        return Planted(source, self.plant, self.input_scale, condition, labelled)

    @property
    def plant_keys(self) -> Keys:
        if not self.plant:
            return {}
        keys, kind = flatten(self.config.plant, "plant."), self.config.plant.kind
        is_named = kind in PLANTS or is_custom(kind)
        return keys if is_named else keys | {"plant.behaviour": self.plant.behaviour}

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
        return self.input_scale(images)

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
        return TRAINABLE[name](self.encoder, **fields)

    @property
    def family(self) -> str | None:
        return family_of(objective_class(self.config.objective))

    @property
    def optimizer(self) -> OptimizerConfig:
        return OptimizerConfig(
            **{key: self.config.train[key] for key in fields_of(OptimizerConfig)}
        )

    @property
    def start(self) -> Start | None:
        return self.inputs.start if self.trains else None

    @property
    def trainer(self) -> Trainer:
        variables = self.start.saved.variables if self.start else None
        return dataclasses.replace(super().trainer, encoder_start=variables)

    @property
    def training_images(self) -> bytes:
        hashes = self.start.saved.trained_on if self.start else None
        return b"" if hashes is None else hashes.tobytes()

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
        if self.start:
            keys["train.init"] = self.start.description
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
        probe = as_probe(name, self.probes, what="measure.probes")
        probe = configured(probe, self.config.probe, plan=self.plan)
        return PlantedRidge.in_place_of(probe) if self.config.plant.kind else probe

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
        return FlaxEncoder(self.encoder, variables, self.prepare).model(self.plan)

    def reference(self, name: str, seed: int) -> Model:
        if name in (CONSTANT, CEILING):
            return constant_model()
        if name == "raw":
            return raw_model(self.encoder.patch).after(self.prepare)
        events = self.config.probe.events
        twin = untrained_encoder(self.encoder, self.prepare, seed, self.source, events, self.plan)
        return twin.model(self.plan)

    def record(self, job: Job, rows: list[dict]) -> list[dict]:
        columns: Keys = {"step": job.step, "copy": job.copy, "probe_spots": job.spots}
        columns["published_as"] = self.published_as(job.evaluator.name)
        columns["revision"] = migrate.REVISION
        # The constant guess has no encoder to collapse.
        fixed = {"collapsed": False} if self.config.objective == CONSTANT else {}
        return [columns | row | fixed for row in job.evaluator.complete(rows)]

    def prepare_report(self, folder: Workdir) -> None:
        if (path := folder.path / "examples.npz").exists():
            return
        arrays = self.examples()
        if isinstance(source := self.source, Planted):
            arrays[PLANTED] = source.example(self.config.probe.events, self.plan)
        with replacing(path) as file:
            np.savez_compressed(file, **arrays)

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
        if self.start:
            self.start.require_fit(self.identity, self.trainer.shapes)
        objective, kind = self.config.objective, self.config.plant.kind
        needy = (CEILING, SUPERVISED) if self.supervised is Supervised else (CEILING,)
        require(
            kind or objective not in needy,
            f"{objective} is a reference for a planted factor. Give {option('plant')}.",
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
