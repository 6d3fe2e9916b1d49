"""A setting on simulated showers."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import jax
import numpy as np

from jepa_readability.data.source import Source
from jepa_readability.objectives.masks import Masking, sample_masks
from jepa_readability.probes.choosing import Named
from jepa_readability.runtime.config import Keys, flatten, nest
from jepa_readability.runtime.devices import RUNS_ONCE
from jepa_readability.runtime.errors import require
from jepa_readability.runtime.options import option
from jepa_readability.showers.attention import (
    AttentionProbe,
    SingleProbe,
    SmallProbe,
    StandardisedProbe,
    SupervisedShowers,
)
from jepa_readability.showers.linear import LinearProbe
from jepa_readability.showers.presets import PUBLISHED, SHOWER_SETTINGS, WORLDS
from jepa_readability.showers.source import (
    Showers,
    check_size,
)
from jepa_readability.simulator import Material, Streams, Viewing, World, sample_events, streams
from jepa_readability.study.custom import fields_of
from jepa_readability.study.factors import FactorSetting
from jepa_readability.study.inputs import Inputs
from jepa_readability.study.presets import REFERENCES, SUPERVISED
from jepa_readability.study.resolving import resolve

_GRAININESS = (100, 1000, 10_000)
WORLD = flatten(dataclasses.asdict(World()), "world.")
# The world's other keys fix the shape of training views, whereas events always draw theirs.
EVENT_KEYS = [key for key in WORLD if not key.startswith("world.constant_")]


class ShowerSetting(FactorSetting):
    kind = "showers"
    named = SHOWER_SETTINGS
    probes: ClassVar[Named] = {
        **FactorSetting.probes,
        "linear": LinearProbe,
        **{cls.name: cls for cls in (AttentionProbe, SingleProbe, StandardisedProbe, SmallProbe)},
    }
    supervised = SupervisedShowers

    @classmethod
    def defaults(cls) -> Keys:
        own = flatten(fields_of(Viewing), "views.")
        own |= {"measure.probes": ("linear",), "measure.spots": (1000,)}
        return WORLD | super().defaults() | own

    @classmethod
    def scale(cls, preset: str) -> Keys:
        keys = super().scale(preset)
        require(
            preset in WORLDS, f"The preset {preset} is for your own images. Give {option('data')}."
        )
        return keys | WORLDS[preset]

    @property
    def world(self) -> World:
        world = self.config.world
        return World(**{**world, "material": Material(**world.material)})

    @classmethod
    def side(cls, config: Mapping[str, Any], inputs: Inputs) -> int:
        return config["world.cells"]

    @property
    def clean_source(self) -> Showers:
        spots = min(self.config.measure.spots, default=1000)
        labelled = self.config.objective == SUPERVISED and not self.config.plant.kind
        return Showers(self.world, Viewing(**self.config.views), spots, labelled=labelled)

    @property
    def data_identity(self) -> Keys:
        views = flatten(self.config.views, "views.") if self.trains else {}
        return {**self.clean_source.identity, **views}

    def probe_sources(self) -> Iterator[tuple[str, int | None, Source]]:
        for spots in dict.fromkeys(self.config.measure.spots):
            yield (
                f"spots{spots}",
                spots,
                self.planted(dataclasses.replace(self.clean_source, spots=spots)),
            )

    def published_as(self, probe: str) -> str | None:
        """Kakati's name for this setting, if it is trained and probed just as published."""
        repeats = {"seeds": None}  # Probe seeds are only repeats, so their number may differ.
        cls, identity = self.probes.get(probe), self.identity
        if not cls or self.evaluator(probe).config | repeats != cls().config | repeats:
            return None
        return next((name for name, known in _published().items() if known == identity), None)

    def examples(self) -> dict[str, Any]:
        """One event as each condition's second view shows it, and at three graininesses."""
        world, chunk, key = self.world, self.plan.render_chunk, jax.random.key(0)
        base, other = (streams(key, np.array([number])) for number in (0, 1))  # type: ignore[arg-type]
        draw = jax.jit(
            lambda keys, spots: sample_events(keys, spots, world, chunk).image[0],
            compiler_options=RUNS_ONCE,
        )
        spots = self.config.views.spots
        arrays = {
            "first": draw(base, spots),
            "shared": draw(Streams(base.event, base.shape, other.spots), spots),
            "redrawn": draw(Streams(base.event, other.shape, other.spots), spots),
            "grainy": np.stack([draw(base, n) for n in _GRAININESS]),
            "graininess": _GRAININESS,
        }
        if self.config.objective.startswith("ijepa"):
            masking, grid = Masking(**self.config.masks), self.encoder.grid(world.cells)
            sample = jax.jit(sample_masks, static_argnums=(1, 2, 3), compiler_options=RUNS_ONCE)
            masks = jax.device_get(sample(key, self.config.train.batch, masking, grid))
            masks = masks.truncate(masks.context_length[0], masks.target_length[0])
            arrays |= {"grid": grid, "context": masks.context[:4], "targets": masks.targets[:4]}
        return arrays

    def check_grid(self) -> None:
        cells, patch = self.config.world.cells, self.config.encoder.get("patch")
        require(
            "module" in self.config.encoder
            or (cells % self.encoder.patch == 0 and 2 <= cells // patch <= 64),
            f"world.cells ({cells}) must be encoder.patch ({patch}) times 2 to 64.",
        )

    def check_data(self) -> None:
        self.check_grid()
        for spots in self.config.measure.spots:
            check_size(self.config.probe.events, spots, self.world)


@functools.cache
def _published() -> dict[str, Keys]:
    names = (*PUBLISHED, *REFERENCES)
    configs = {name: resolve(ShowerSetting, "paper", SHOWER_SETTINGS[name], {}) for name in names}
    return {name: ShowerSetting(name, nest(keys)).identity for name, keys in configs.items()}
