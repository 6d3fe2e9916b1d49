"""A setting of Kakati's study, on simulated calorimeter showers."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jepa_readability.data import showers
from jepa_readability.data.source import Source
from jepa_readability.objectives import Masking
from jepa_readability.objectives.masks import sample_masks
from jepa_readability.probes.evaluators import EVALUATORS
from jepa_readability.runtime.devices import RUNS_ONCE
from jepa_readability.runtime.errors import require
from jepa_readability.simulator import Material, Streams, Viewing, World, sample_events, streams
from jepa_readability.study import defaults
from jepa_readability.study.config import Keys, flatten, nest
from jepa_readability.study.factors import FactorSetting
from jepa_readability.study.presets import REFERENCES, SETTINGS

_GRAININESS = (100, 1000, 10_000)


class ShowerSetting(FactorSetting):
    kind = "showers"

    @property
    def world(self) -> World:
        world = self.config.world
        return World(**{**world, "material": Material(**world.material)})

    @property
    def source(self) -> showers.Showers:
        return showers.Showers(self.world, Viewing(**self.config.views))

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.world.image_shape

    @property
    def data_identity(self) -> Keys:
        return {
            **self.source.identity,
            **flatten(self.config.views if self.trains else {}, "views."),
        }

    def probe_sources(self) -> Iterator[tuple[str, Keys, Source]]:
        for spots in dict.fromkeys(self.config.measure.spots):
            yield (
                f"spots{spots}",
                {"probe_spots": spots},
                dataclasses.replace(self.source, spots=spots),
            )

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

    def published_as(self, probe: str) -> str | None:
        """Kakati's name for this setting, if it is trained and probed just as published."""
        if probe not in EVALUATORS:
            return None
        # Probe seeds are only repeats, so their number may differ.
        published = EVALUATORS[probe]().config | {"seeds": None}
        if self.evaluator(probe).config | {"seeds": None} != published:
            return None
        identity = self.identity
        return next((name for name, known in _published().items() if known == identity), None)

    def check_grid(self) -> None:
        cells, patch = self.world.cells, self.config.encoder.get("patch")
        require(
            "module" in self.config.encoder
            or (cells % self.encoder.patch == 0 and 2 <= cells // patch <= 64),
            f"world.cells ({cells}) must be encoder.patch ({patch}) times 2 to 64.",
        )

    def check_data(self) -> None:
        self.check_grid()
        for spots in self.config.measure.spots:
            showers.check_size(self.config.probe.events, spots, self.world)


@functools.cache
def _published() -> dict[str, Keys]:
    settings = SETTINGS | {name: {"objective": name} for name in REFERENCES}
    return {
        k: ShowerSetting(k, nest(defaults.resolve(v, {}))).identity for k, v in settings.items()
    }
