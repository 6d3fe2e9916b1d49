"""A setting on the user's own data: stored images, or a simulator."""

import dataclasses
import functools
import sys
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jepa_readability.data.augmentation import NO_AUGMENTATION, Augmentation
from jepa_readability.data.factors import FactorChoice
from jepa_readability.data.pixels import Scale
from jepa_readability.data.plants import PLANTED, make_plant
from jepa_readability.data.simulated import CheckedSimulator, Simulated
from jepa_readability.data.source import CONDITIONS
from jepa_readability.data.stored import Dataset, Reading, StoredImages, read_dataset, training_rows
from jepa_readability.formats.images import holds_image_files
from jepa_readability.objectives.ijepa import MaskedViews
from jepa_readability.probes.per_image import ImageProbe
from jepa_readability.probes.pictures import as_shown, look_inside
from jepa_readability.runtime.config import Keys, flatten, nest, require_known, section
from jepa_readability.runtime.errors import blaming, require, require_choice
from jepa_readability.runtime.files import local_path, replacing
from jepa_readability.runtime.user_code import is_custom, load_class
from jepa_readability.study.custom import fields_of
from jepa_readability.study.factors import FactorSetting
from jepa_readability.study.presets import (
    PLAIN_NAMES,
    PRESETS,
    SETTINGS,
)
from jepa_readability.study.request import Request
from jepa_readability.study.setting import fixed_batch
from jepa_readability.training.workdir import Workdir

_VARIED = ("redrawn", "constant")
_SHOWN = 6
_SEARCHED = 3000  # The images among which the page finds neighbours.
FACTOR_KEYS = [f"data.{key}" for key in fields_of(FactorChoice)]
_READING_KEYS = [f"data.{key}" for key in fields_of(Reading)]
_SIMULATOR_KEYS = ("data.factors", "data.classes", "data.numbers", "data.strict")


def open_data(keys: Keys) -> Dataset | CheckedSimulator:
    """What the resolved `data.*` keys name."""
    path, choice = keys["data.path"], FactorChoice(*(keys[key] for key in FACTOR_KEYS))
    require(not path.endswith(".py"), f"Name the simulator's class too, as {path}:Class.")
    if is_custom(path):
        fields = tuple(section(keys, "simulator").items())
        return _simulator(load_class(path), path.rpartition(":")[2], choice, fields)
    return read_dataset(local_path(path), Reading(*(keys[key] for key in _READING_KEYS)), choice)


@functools.lru_cache(maxsize=8)
def _simulator(cls: type, name: str, choice: FactorChoice, fields: tuple) -> CheckedSimulator:
    methods = all(callable(getattr(cls, method, None)) for method in ("sample", "render"))
    require(methods, f"{name} needs the methods sample(key) and render(key, factors).")
    with blaming(f"{name}() failed"):
        simulator = cls(**dict(fields))
    return CheckedSimulator(simulator, name, choice)


class ImageSetting(FactorSetting):
    kind = "images"
    named: ClassVar[dict[str, Keys]] = {
        **SETTINGS,
        **{k: SETTINGS[v] for k, v in PLAIN_NAMES.items()},
    }

    @classmethod
    def defaults_for_data(cls, preset: str, config: Keys, chosen: Keys) -> Keys:
        if not config["data.path"]:
            return {}
        data = open_data(config)
        height, width, _ = data.image_shape
        # The preset's number of tokens, but two pixels a side where there is room.
        smallest = max(2 if height >= 8 else 1, height // max(width // 2, 4))
        patch = min(max(-(-height // PRESETS[preset].grid), smallest), 64)
        tokens = (-(-height // max(chosen.get("encoder.patch", patch), 1))) ** 2
        keys = flatten(data.scale._asdict(), "data.") | {
            "encoder.patch": patch,
            "masks.sampler": "unbiased",
            "masks.context_min": min(config["masks.context_min"], max(tokens // 6, 1)),
        }
        if PRESETS[preset].methods:  # For the curve over training.
            keys["measure.steps"] = tuple(
                config["train.steps"] // part for part in (4, 2) if config["train.steps"] >= 400
            )
        if plant := config["plant.kind"]:
            shape = make_plant(plant, config["plant.amplitude"], data.scale, data.image_shape).shape
            keys |= flatten(data.scale.sized(shape[-1])._asdict(), "data.")
        if isinstance(data, CheckedSimulator):
            return keys | {"measure.probes": ("ridge", "knn", "movement")}
        rows = len(training_rows(data, config["data.match"])[0])
        keys |= {key: min(config[key], rows) for key in ("train.batch", "audit.events")}
        if not data.factors and not plant:
            keys |= {"measure.probes": (), "measure.references": (), "measure.steps": ()}
        if data.image_shape[-1] != 3:
            keys |= {f"augment.{key}": 0.0 for key in ("saturation", "hue", "greyscale")}
        single = config["views.condition"] == "singleview" and not PRESETS[preset].methods
        if config["data.match"] or single:
            keys |= flatten(dataclasses.asdict(NO_AUGMENTATION), "augment.")
        return keys

    @classmethod
    def variants(cls, config: Keys) -> list[Keys]:
        """A condition that names no factor of a simulator stands for one setting for each."""
        data, varied = open_data(config), config["views.condition"] in _VARIED
        named = config["data.studied"] or config["plant.kind"]
        if isinstance(data, CheckedSimulator) and varied and not named:
            return [{"data.studied": (name,)} for name in data.typical]
        return [{}]

    @classmethod
    def for_probe(cls, request: Request) -> Self:
        if holds_image_files(local_path(request.chosen["data.path"])):
            request.default_preset = "images" if request.kind == "untrained" else "paper"
            trained = request.saved and request.saved.image_shape
            if trained or request.image_size:
                request.fixed["data.size"] = (
                    min(trained[:2]) if trained else max(request.image_size or 0, Reading.size)
                )
        setting = cls(request.kind, nest(request.resolve()))
        request.use(*setting.data_keys())
        setting.check_plant()
        trained, shape = request.saved and request.saved.image_shape, setting.image_shape
        require(
            not trained or trained == shape,
            f"{request.encoder} is for images of {trained}, not {shape}. Name its own --data.",
        )
        moves = request.kind == "raw" and not request.compared
        require(not moves, "Movement is of tokens. For pixels, use ridge or knn.")
        return setting

    @functools.cached_property
    def data(self) -> Dataset | CheckedSimulator:
        return open_data(flatten(self.config))

    @property
    def clean_shape(self) -> tuple[int, ...]:
        return self.data.image_shape

    def pixel_scale(self) -> Scale:
        return self.data.scale

    def examples(self) -> dict[str, Any]:
        return {"pairs": np.stack(fixed_batch(self.source, _SHOWN, self.plan)[:2])}

    def pixel_range(self) -> tuple[float, float]:
        return self.data.span

    @property
    def input_scale(self) -> Scale:
        return Scale(self.config.data.mean, self.config.data.std)

    def prepare(self, images: np.ndarray) -> np.ndarray:
        return self.input_scale(images)

    @property
    def clean_source(self) -> StoredImages | Simulated:
        keys, condition = self.config.data, self.config.views.condition
        single, scale = condition == "singleview", self.input_scale.sized(self.data.image_shape[-1])
        if isinstance(self.data, Dataset):
            augmentation, aligned = Augmentation(**self.config.augment), self.family == "ijepa"
            return StoredImages(self.data, scale, augmentation, keys.match, aligned, single)
        redrawn, constant = (keys.studied if condition == name else () for name in _VARIED)
        redrawn += tuple(name for name in keys.redrawn if name not in constant)
        return Simulated(self.data, scale, redrawn, constant, single)

    @property
    def user_code(self) -> dict[str, str]:
        path = self.config.data.path
        return super().user_code | ({"data": path} if is_custom(path) else {})

    @property
    def data_identity(self) -> Keys:
        names, condition = (
            ["data.mean", "data.std", *self._simulator_keys()],
            self.config.views.condition,
        )
        if self.trains:
            stored = isinstance(self.data, Dataset)
            names += ["views.condition", *(["data.studied"] if condition in _VARIED else [])]
            names += [f"augment.{key}" for key in self.config.augment if stored]
            if condition != "singleview":
                names.append("data.match" if stored else "data.redrawn")
        return {**self.source.identity, **{name: self.config[name] for name in names}}

    def data_keys(self) -> set[str]:
        stored = isinstance(self.data, Dataset)
        reading = [*FACTOR_KEYS, *_READING_KEYS] if stored else _SIMULATOR_KEYS
        return {"data.path", *reading, *self._simulator_keys()}

    def _simulator_keys(self) -> list[str]:
        fields = () if isinstance(self.data, Dataset) else self.config.get("simulator", ())
        return [f"simulator.{key}" for key in fields]

    def read_keys(self) -> set[str]:
        return super().read_keys() | self.data_keys()

    def draw_pictures(self, folder: Workdir) -> None:
        """Those of its first seed, at its latest checkpoint."""
        runs = [(seed, run) for seed, run in folder.runs(self.name).items() if run.steps()]
        if not runs or runs[0][1].failed_at() is not None:
            return
        (seed, run), step = runs[0], runs[0][1].steps()[-1]
        if (path := folder.setting(self.name) / f"pictures-seed{seed}-step{step}.npz").exists():
            return
        views = fixed_batch(self.source, _SHOWN, self.plan)
        arrays = {"views": as_shown(self.input_scale.undo(np.stack(views[:2])), self.data.span)}
        if self.family in ("ijepa", "mae") and not self.user_code.get("objective"):
            arrays["roles"] = _token_roles(
                jax.jit(self.objective.prepare)(jax.random.key(0), views),
                self.encoder.grid(self.image_shape[0]),
            )
        model = self.model(run, seed, step, next(iter(self.config.measure.copies), "default"))
        inputs, _, splits, *_ = self.source.probe_set(_SEARCHED, self.plan)
        inputs = inputs[: splits.test.start + _SHOWN]
        arrays |= look_inside(model, inputs, model.features(inputs), splits, self.data.span)
        with replacing(path) as file:
            np.savez_compressed(file, **arrays)  # type: ignore[arg-type]
        for older in set(path.parent.glob("pictures-*.npz")) - {path}:
            older.unlink(missing_ok=True)

    def check_plant(self) -> None:
        require(
            not self.plant or PLANTED not in self.data.factors,
            f"These data have a factor named {PLANTED}. Rename it, or leave it out of "
            "data.factors.",
        )

    def check_data(self) -> None:
        self.check_plant()
        keys, events = self.config.data, self.config.probe.events
        require_choice("views.condition", condition := self.config.views.condition, CONDITIONS)
        for key in ("mean", "std"):
            sized = len(keys[key]) in (1, self.image_shape[-1])
            require(sized, f"data.{key} must be one number, or one for each channel.")
        require(min(keys.std) > 0, "data.std must be positive.")
        if isinstance(source := self.clean_source, Simulated):
            known = source.data.typical
            for name in (*keys.studied, *keys.redrawn):
                require_known("factor", name, known, f"There are {', '.join(known)}.")
            source.check_size(events)
            rows = events - 2 * (events // 6)
        else:
            require(
                condition not in _VARIED or (self.plant and not keys.studied),
                f"{self.name} needs a simulator or --plant, to make a factor {condition}. For "
                "stored images, --config.data.match=FACTORS pairs rows that share only those "
                "factors.",
            )
            moves = "movement" in self.config.measure.probes
            require(self.plant or not moves, "Movement needs a simulator, or --plant.")
            rows = source.probe_set(events, self.plan).splits.train.stop
            if self.trains:
                _explain(source.augmentation)
        factors = self.data.factors | ({PLANTED: np.zeros(1)} if self.plant else {})
        require(factors or not self.evaluators, f"{keys.path} has no labels to probe.")
        for probe in self.evaluators:
            if isinstance(probe, ImageProbe):
                probe.check(factors, rows)


def _token_roles(batch: Any, grid: int) -> np.ndarray:
    """(examples, grid, grid): 1 for a token that the encoder sees, 2 for a target, else 0."""
    if isinstance(batch, MaskedViews):
        masks = batch.masks
        seen, hidden, *_ = masks.truncate(int(masks.context_length[0]), int(masks.target_length[0]))
    else:
        seen, hidden = batch.visible, batch.hidden
    roles = np.zeros((len(seen), grid**2), np.uint8)
    for role, index in ((1, seen), (2, hidden)):
        np.put_along_axis(roles, np.asarray(index).reshape(len(roles), -1), role, 1)
    return roles.reshape(-1, grid, grid)


@functools.cache
def _explain(augmentation: Augmentation) -> None:
    if effects := "; ".join(augmentation.effects()):
        print(
            f"Views are augmented, so an encoder may learn to drop factors: {effects}.",
            file=sys.stderr,
        )
