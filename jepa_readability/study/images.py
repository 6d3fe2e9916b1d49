"""A setting on the user's own data: stored images, or a simulator."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import numpy as np

from jepa_readability.data.augmentation import NO_AUGMENTATION, Augmentation
from jepa_readability.data.dataset import Dataset
from jepa_readability.data.pixels import Scale, as_shown
from jepa_readability.data.plants import PLANTED, checked_plant, require_no_planted
from jepa_readability.data.simulated import CheckedSimulator, Simulated
from jepa_readability.data.source import CONDITIONS
from jepa_readability.data.stored import StoredImages, training_rows
from jepa_readability.objectives.ijepa import MaskedViews
from jepa_readability.probes.per_image import ImageProbe
from jepa_readability.probes.pictures import look_inside
from jepa_readability.runtime.config import Keys, flatten, require_known
from jepa_readability.runtime.errors import note, require, require_choice
from jepa_readability.runtime.files import replacing, write_text
from jepa_readability.runtime.options import option
from jepa_readability.runtime.user_code import is_custom
from jepa_readability.study.derived import patch_for
from jepa_readability.study.factors import FactorSetting
from jepa_readability.study.inputs import Data, Inputs, keys_read_by_data
from jepa_readability.study.presets import (
    PLAIN_NAMES,
    PRESETS,
    SETTINGS,
)
from jepa_readability.study.setting import fixed_batch
from jepa_readability.training.workdir import Workdir

_VARIED = ("redrawn", "constant")
_SHOWN = 6
_SEARCHED = 3000  # The images among which the page finds neighbours.


class ImageSetting(FactorSetting):
    kind = "images"
    named: ClassVar[dict[str, Keys]] = {
        **SETTINGS,
        **{k: SETTINGS[v] for k, v in PLAIN_NAMES.items()},
    }

    @classmethod
    def defaults_for_data(
        cls, preset: str, config: Mapping[str, Any], chosen: Keys, inputs: Inputs
    ) -> Keys:
        data, plant = inputs.data, inputs.plant
        assert data is not None
        scale = data.scale
        if plant:  # It may add channels.
            scale = scale.sized(checked_plant(plant, scale, data.image_shape).shape[-1])
        patch = patch_for(data.image_shape, PRESETS[preset].grid)
        grid = math.ceil(data.image_shape[0] / max(chosen.get("encoder.patch", patch), 1))
        keys = flatten(scale._asdict(), "data.") | {
            "encoder.patch": patch,
            "masks.sampler": "unbiased",
            "masks.context_min": min(config["masks.context_min"], max(grid**2 // 6, 1)),
        }
        is_for_images = bool(PRESETS[preset].methods)
        if is_for_images:  # For the curve over training.
            steps = config["train.steps"]
            keys["measure.steps"] = (steps // 4, steps // 2) if steps >= 400 else ()
        if isinstance(data, CheckedSimulator):
            return keys | {"measure.probes": ("ridge", "knn", "movement")}

        rows = len(training_rows(data, config["data.match"])[0])
        keys |= {key: min(config[key], rows) for key in ("train.batch", "audit.events")}
        if not data.factors and not plant:
            keys |= {"measure.probes": (), "measure.references": (), "measure.steps": ()}
        if data.image_shape[-1] != 3:
            keys |= {f"augment.{key}": 0.0 for key in ("saturation", "hue", "greyscale")}
        is_plain_view = config["views.condition"] == "singleview" and not is_for_images
        if config["data.match"] or is_plain_view:
            keys |= flatten(dataclasses.asdict(NO_AUGMENTATION), "augment.")
        return keys

    @classmethod
    def side(cls, config: Mapping[str, Any], inputs: Inputs) -> int:
        assert inputs.data is not None
        return inputs.data.image_shape[0]

    @classmethod
    def variants(cls, config: Keys, inputs: Inputs) -> list[Keys]:
        """A condition that names no factor of a simulator stands for one setting for each."""
        is_varied = config["views.condition"] in _VARIED
        names_one = config["data.studied"] or config["plant.kind"]
        if isinstance(inputs.data, CheckedSimulator) and is_varied and not names_one:
            return [{"data.studied": (name,)} for name in inputs.data.typical]
        return [{}]

    @property
    def data(self) -> Data:
        assert self.inputs.data is not None
        return self.inputs.data

    def examples(self) -> dict[str, Any]:
        return {"pairs": np.stack(fixed_batch(self.source, _SHOWN, self.plan)[:2])}

    @property
    def input_scale(self) -> Scale:
        return Scale(self.config.data.mean, self.config.data.std)

    @property
    def clean_source(self) -> StoredImages | Simulated:
        keys, condition = self.config.data, self.config.views.condition
        single = condition == "singleview"
        scale = self.input_scale.sized(self.data.image_shape[-1])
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
        condition = self.config.views.condition
        is_stored = isinstance(self.data, Dataset)
        names = ["data.mean", "data.std"]
        names += [key for key in self._data_keys() if key.startswith("simulator.")]
        if self.trains:
            names.append("views.condition")
            if condition in _VARIED:
                names.append("data.studied")
            if is_stored:
                names += [f"augment.{key}" for key in self.config.augment]
            if condition != "singleview":
                names.append("data.match" if is_stored else "data.redrawn")
        keys = {**self.source.identity, **{name: self.config[name] for name in names}}
        if isinstance(self.data, CheckedSimulator) and not self.config.data.path:
            keys["data.behaviour"] = self.data.behaviour
        return keys

    def _data_keys(self) -> list[str]:
        given = None if self.config.data.path else self.data
        return keys_read_by_data(flatten(self.config), given)

    def read_keys(self) -> set[str]:
        return super().read_keys() | set(self._data_keys())

    def prepare_report(self, folder: Workdir) -> None:
        super().prepare_report(folder)
        if isinstance(self.data, Dataset):
            write_text(folder.path / "data.txt", f"{self.data}\n")

    @property
    def training_images(self) -> bytes:
        earlier = super().training_images
        if not (self.trains and isinstance(self.data, Dataset)):
            return earlier
        own = self.data.hashes[self.data.splits.train]
        return np.sort(np.r_[own, np.setdiff1d(np.frombuffer(earlier, own.dtype), own)]).tobytes()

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
        examples = self.source.probe_set(_SEARCHED, self.plan)
        splits = examples.splits
        inputs = examples.inputs[: splits.test.start + _SHOWN]
        arrays |= look_inside(model, inputs, model.features(inputs), splits, self.data.span)
        with replacing(path) as file:
            np.savez_compressed(file, **arrays)  # type: ignore[arg-type]
        for older in set(path.parent.glob("pictures-*.npz")) - {path}:
            older.unlink(missing_ok=True)

    def check_data(self) -> None:
        if self.start and isinstance(self.data, Dataset):
            self.start.require_unseen(self.data)
        if self.plant:
            require_no_planted(self.data.factors)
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
                f"{self.name} needs a simulator or {option('plant')}, to make a factor "
                f"{condition}. For stored images, {option('data.match', 'FACTORS')} pairs rows "
                "that share only those factors.",
            )
            moves = "movement" in self.config.measure.probes
            require(self.plant or not moves, f"Movement needs a simulator, or {option('plant')}.")
            rows = source.probe_set(events, self.plan).splits.train.stop
            if self.trains:
                _explain(source.augmentation)
        factors = self.data.factors | ({PLANTED: np.zeros(1)} if self.plant else {})
        require(
            factors or not self.evaluators, f"{keys.path or 'The dataset'} has no labels to probe."
        )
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


def _explain(augmentation: Augmentation) -> None:
    if effects := "; ".join(augmentation.effects()):
        note(f"Views are augmented, so an encoder may learn to drop factors: {effects}.")
