"""A setting on the user's own data: stored images, or a simulator."""

import dataclasses
import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from jepa_readability.data.factors import FactorChoice
from jepa_readability.data.pixels import NO_AUGMENTATION, Augmentation, Scale
from jepa_readability.data.simulated import CheckedSimulator, Simulated
from jepa_readability.data.source import Source
from jepa_readability.data.statistics import Splits
from jepa_readability.data.stored import Dataset, StoredImages, read_dataset, training_rows
from jepa_readability.encoders.tokens import TokenFunction
from jepa_readability.probes.evaluators import ObjectProbe
from jepa_readability.probes.per_image import ImageProbe
from jepa_readability.runtime.errors import InputError, require
from jepa_readability.runtime.files import local_path
from jepa_readability.simulator import Viewing
from jepa_readability.study import custom, monitor
from jepa_readability.study.config import Keys, flatten, require_known
from jepa_readability.study.factors import FactorSetting

_VARIED = ("redrawn", "constant")
_SHOWN = 6


def open_data(keys: Keys) -> Dataset | CheckedSimulator:
    """What the resolved `data.*` keys name."""
    path = keys["data.path"]
    choice = FactorChoice(*(keys[f"data.{key}"] for key in ("factors", "classes", "numbers")))
    require(not path.endswith(".py"), f"Name the simulator's class too, as {path}:Class.")
    if custom.is_custom(path):
        return _simulator(custom.load(path, object), path.rpartition(":")[2], choice)
    return read_dataset(local_path(path), keys["data.images"], choice)


@functools.lru_cache(maxsize=8)
def _simulator(cls: Any, name: str, choice: FactorChoice) -> CheckedSimulator:
    methods = all(callable(getattr(cls, method, None)) for method in ("sample", "render"))
    require(methods, f"{name} needs the methods sample(key) and render(key, factors).")
    try:
        simulator = cls()
    except Exception as error:  # The user's own code may raise anything.
        raise InputError(f"{name}() failed with {type(error).__name__}: {error}") from error
    return CheckedSimulator(simulator, name, choice)


def fitted(keys: Keys, chosen: Keys) -> Keys:
    """Values that suit the data, in place of a preset's. `keys` are resolved from `chosen`."""
    data = open_data(keys)
    height, width, _ = data.image_shape
    # As many tokens as the preset's showers have, but two pixels a side where there is room.
    grid = max(keys["world.cells"] // 4, 1)
    patch = min(max(-(-height // grid), 1 + (height >= 8), height // max(width // 2, 4)), 64)
    patch = max(keys["encoder.patch"], 1) if "encoder.patch" in chosen else patch
    sizes = flatten({"data": data.scale._asdict()}) | {
        "encoder.patch": patch,
        "masks.sampler": "unbiased",
        "masks.context_min": min(
            keys["masks.context_min"], max((-(-height // patch)) ** 2 // 6, 1)
        ),
        "measure.probes": ("ridge", "knn", *["movement"] * isinstance(data, CheckedSimulator)),
    }
    if isinstance(data, Dataset):
        rows = len(training_rows(data, keys["data.match"])[0])
        sizes |= {key: min(keys[key], rows) for key in ("train.batch", "audit.events")}
        if keys["data.match"] or keys["views.condition"] == "singleview":
            sizes |= flatten({"augment": dataclasses.asdict(NO_AUGMENTATION)})
    return sizes


def variants(keys: Keys) -> list[Keys]:
    """A condition that names no factor of a simulator stands for one setting for each."""
    if (
        custom.is_custom(keys["data.path"])
        and keys["views.condition"] in _VARIED
        and not keys["data.studied"]
    ):
        return [{"data.studied": (name,)} for name in open_data(keys).typical]  # type: ignore[union-attr]
    return [{}]


def standardised(function: TokenFunction, scale: Scale, shape: tuple[int, ...]) -> TokenFunction:
    """`function`, on images as the user has them."""

    def tokens(images: np.ndarray) -> Any:
        images = np.asarray(images)
        images = images[..., None] if images.ndim == 3 else images
        same = images.shape[1:] == tuple(shape)
        require(same, f"This encoder is for images of {tuple(shape)}, not {images.shape[1:]}.")
        return function(scale(images))

    return tokens


class ImageSetting(FactorSetting):
    kind = "images"

    @functools.cached_property
    def data(self) -> Dataset | CheckedSimulator:
        return open_data(flatten({"data": self.config.data}))

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.data.image_shape

    @property
    def _scale(self) -> Scale:
        return Scale(self.config.data.mean, self.config.data.std)

    @property
    def source(self) -> Any:
        keys, condition = self.config.data, self.config.views.condition
        single = condition == "singleview"
        if isinstance(self.data, Dataset):
            augmentation, aligned = Augmentation(**self.config.augment), self.family == "ijepa"
            return StoredImages(self.data, self._scale, augmentation, keys.match, aligned, single)
        redrawn, constant = (keys.studied if condition == name else () for name in _VARIED)
        redrawn += tuple(name for name in keys.redrawn if name not in constant)
        return Simulated(self.data, self._scale, redrawn, constant, single)

    @property
    def user_code(self) -> dict[str, str]:
        path = self.config.data.path
        return super().user_code | ({"data": path} if custom.is_custom(path) else {})

    @property
    def data_identity(self) -> Keys:
        names, condition = ["data.mean", "data.std"], self.config.views.condition
        if self.trains:
            stored = isinstance(self.data, Dataset)
            names += ["views.condition", *["data.studied"] * (condition in _VARIED)]
            names += [f"augment.{key}" for key in self.config.augment] * stored
            names += ["data.match" if stored else "data.redrawn"] * (condition != "singleview")
        return {**self.source.identity, **{name: self.config[name] for name in names}}

    def read_keys(self) -> set[str]:
        choice = [
            "path",
            "factors",
            "classes",
            "numbers",
            *["images"] * isinstance(self.data, Dataset),
        ]
        return super().read_keys() - {"measure.spots"} | {f"data.{key}" for key in choice}

    def probe_sources(self) -> Iterator[tuple[str, Keys, Source]]:
        yield "images", {"probe_spots": None}, self.source

    def on_inputs(self, function: TokenFunction) -> TokenFunction:
        return standardised(function, self._scale, self.image_shape)

    def examples(self) -> dict[str, Any]:
        return {"pairs": np.stack(monitor.examples(self.source, _SHOWN, self.plan))}

    def check_data(self) -> None:
        keys, views = self.config.data, Viewing(**self.config.views)
        require(
            views == Viewing(views.condition),
            f"{self.name} changes the graininess of showers (views.spots), which your data lack. "
            "Choose another setting, such as ijepa_shared_default.",
        )
        for key in ("mean", "std"):
            sized = len(keys[key]) in (1, self.image_shape[-1])
            require(sized, f"data.{key} must be one number, or one for each channel.")
        require(min(keys.std) > 0, "data.std must be positive.")
        for probe in self.evaluators:
            require(
                not isinstance(probe, ObjectProbe),
                f"The {probe.name} probe reads showers' particles. Use ridge or knn on your data.",
            )
        events = self.config.probe.events
        if isinstance(self.data, Dataset):
            rows = self.source.probe_set(events, self.plan).splits.train.stop
        else:
            rows = Splits.in_order(events, events // 6).train.stop
        for probe in self.evaluators:
            if isinstance(probe, ImageProbe):
                probe.check(self.data.factors, rows)
        if isinstance(self.data, CheckedSimulator):
            for name in (*keys.studied, *keys.redrawn):
                require_known(
                    "factor",
                    name,
                    self.data.typical,
                    hint=f"There are {', '.join(self.data.typical)}.",
                )
            self.source.check_size(self.config.probe.events)
            return
        require(
            views.condition not in _VARIED,
            f"{self.name} needs a simulator, to make a factor {views.condition}. For stored "
            "images, --config.data.match=FACTORS pairs rows that share only those factors.",
        )
        require("movement" not in self.config.measure.probes, "Movement needs a simulator.")
        if self.trains:
            _explain(self.source.augmentation)


@functools.cache
def _explain(augmentation: Augmentation) -> None:
    if effects := "; ".join(augmentation.effects()):
        print(
            f"Views are augmented, so an encoder may learn to drop factors: {effects}.",
            file=sys.stderr,
        )
