"""A setting on simulated showers."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jepa_readability.data.pixels import Scale
from jepa_readability.data.source import ProbeSet, Source
from jepa_readability.objectives.masks import Masking, sample_masks
from jepa_readability.probes.protocol import Evaluator
from jepa_readability.runtime.config import Keys, flatten, nest, section
from jepa_readability.runtime.devices import RUNS_ONCE
from jepa_readability.runtime.errors import require
from jepa_readability.showers.attention import NETWORKS, AttentionProbe, SupervisedShowers
from jepa_readability.showers.linear import LinearProbe
from jepa_readability.showers.presets import PUBLISHED, SHOWER_SETTINGS, WORLDS
from jepa_readability.showers.score import ParticleProbe
from jepa_readability.showers.source import (
    MIN_EVENTS,
    Showers,
    check_size,
    probe_set_of,
    read_events,
    simulate,
)
from jepa_readability.simulator import Material, Streams, Viewing, World, sample_events, streams
from jepa_readability.study.custom import fields_of
from jepa_readability.study.factors import FactorSetting
from jepa_readability.study.presets import REFERENCES, SUPERVISED
from jepa_readability.study.request import Request

_GRAININESS = (100, 1000, 10_000)
_WORLD = flatten(dataclasses.asdict(World()), "world.")
# The world's other keys fix the shape of training views, whereas events always draw theirs.
EVENT_KEYS = [key for key in _WORLD if not key.startswith("world.constant_")]


@dataclasses.dataclass(frozen=True)
class ShowerSetting(FactorSetting):
    """`stored` events, from a file, are probed in place of the world's."""

    stored: ProbeSet | None = None

    kind = "showers"
    named = SHOWER_SETTINGS
    probes: ClassVar[dict[str, type[Evaluator]]] = {
        **FactorSetting.probes,
        "linear": LinearProbe,
        **{name: type(name, (AttentionProbe,), {"name": name}) for name in NETWORKS},
    }
    supervised = SupervisedShowers

    @classmethod
    def defaults(cls) -> Keys:
        own = flatten(fields_of(Viewing), "views.")
        own |= {"measure.probes": ("linear",), "measure.spots": (1000,)}
        return _WORLD | super().defaults() | own

    @classmethod
    def scale(cls, preset: str) -> Keys:
        keys = super().scale(preset)
        require(preset in WORLDS, f"The preset {preset} is for your own images. Give --data.")
        return keys | WORLDS[preset]

    @classmethod
    def for_probe(cls, request: Request) -> Self:
        stored = _stored_events(request) if request.events_file else None
        if (saved := request.saved) and request.kind == "run":
            world = {key: value for key, value in saved.config.items() if key in _WORLD}
            require(world, f"{request.encoder} was not trained on showers. Name its --data.")
            remedy = "For another world, `simulate` it and give --events_file."
            request.agree(world, "the run", remedy)
            sizes = flatten(section(saved.config, "encoder"), "encoder.")
            request.agree_with_preset(world | sizes, "the run")
            request.fixed |= world
        if not stored:
            request.use(*EVENT_KEYS, "measure.spots")
        if request.compared:
            request.fixed["probe.noise"] = (0.0,)  # A noise curve for each layer takes far longer.
        if request.compared and issubclass(cls.probes[request.probe], ParticleProbe):
            request.use("encoder.patch")  # Of the pixels.
        setting = cls(request.kind, nest(request.resolve()), stored)
        require(len(setting.config.measure.spots) == 1, "`probe` takes one number of --spots.")
        if request.kind == "untrained" or (request.kind == "raw" and not request.compared):
            setting.check_grid()
        if stored and request.kind != "tokens":
            shape, expected = stored.inputs.shape[1:], setting.image_shape
            remedy = "Simulate in the run's world." if request.kind == "run" else "Check --preset."
            require(shape == expected, f"The images are {shape}, not {expected}. {remedy}")
        return setting

    @property
    def world(self) -> World:
        world = self.config.world
        return World(**{**world, "material": Material(**world.material)})

    @property
    def clean_source(self) -> Showers:
        world, spots = World() if self.stored else self.world, self.config.measure.spots
        viewing, labelled = Viewing(**self.config.views), self.config.objective == SUPERVISED
        return Showers(
            world,
            viewing,
            min(spots, default=1000),
            self.stored,
            labelled and not self.config.plant.kind,
        )

    @property
    def clean_shape(self) -> tuple[int, ...]:
        return self.config.world.cells, self.config.world.cells, self.config.world.layers

    def pixel_scale(self) -> Scale:
        return _pixel_scale(self.world)

    def pixel_range(self) -> tuple[float, float]:
        """Of the first events, so that it doesn't depend on their number."""
        some = self.clean_source.probe_set(MIN_EVENTS, self.plan).inputs[:MIN_EVENTS]
        return float(some.min()), float(some.max())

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
def _pixel_scale(world: World) -> Scale:
    return Scale.of(np.asarray(simulate(MIN_EVENTS, world=world).image))


@functools.cache
def _published() -> dict[str, Keys]:
    names = (*PUBLISHED, *REFERENCES)
    configs = {name: ShowerSetting.resolve("paper", SHOWER_SETTINGS[name], {}) for name in names}
    return {name: ShowerSetting(name, nest(keys)).identity for name, keys in configs.items()}


def _stored_events(request: Request) -> ProbeSet:
    """Without the images, unless they are needed."""
    path, sized = request.events_file, request.unused.keys() & {"world.cells", "world.layers"}
    arrays, known = read_events(path, images=request.kind != "tokens" or bool(sized))
    if "world.face" not in known:
        require(
            request.preset or "world.face" in request.unused,
            f"{path} lacks `face`, the width of the block, which places each particle among the "
            "tokens. Save it too, or give the --preset or --config.world.face of these events.",
        )
        known["world.face"] = request.resolve()["world.face"]
        require(known["world.face"] > 0, "world.face must be positive.")
    request.agree(known, str(path), "Leave it out, or simulate other events.")
    if request.kind == "tokens":
        request.agree_with_preset({"world.face": known["world.face"]}, str(path))
    return probe_set_of(arrays, known["world.face"])
