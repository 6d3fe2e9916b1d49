"""A setting of the study of known factors."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator

import jax
import numpy as np

from jepa_readability.data import showers
from jepa_readability.encoders.runs import COPIES, encoder_weights
from jepa_readability.encoders.tokens import Model, TokenFunction, frozen, raw_patches
from jepa_readability.models import Encoder
from jepa_readability.models.encoder import untrained_params
from jepa_readability.objectives import Masking, Objective
from jepa_readability.objectives.ijepa import CollapsingIJEPA
from jepa_readability.objectives.masks import sample_masks
from jepa_readability.probes.evaluators import EVALUATORS
from jepa_readability.probes.protocol import Evaluator
from jepa_readability.runtime.errors import require, require_choice, require_range
from jepa_readability.runtime.files import replacing
from jepa_readability.simulator import Material, Streams, Viewing, World, sample_events, streams
from jepa_readability.study import custom, defaults, monitor
from jepa_readability.study.config import Keys, flatten, nest
from jepa_readability.study.defaults import OBJECTIVES
from jepa_readability.study.presets import REFERENCES, SETTINGS
from jepa_readability.study.setting import EvalJob, Setting
from jepa_readability.training import Callback, OptimizerConfig, RunFolder
from jepa_readability.training.workdir import Workdir

_CLASSES = OBJECTIVES | {"ijepa_collapsing": CollapsingIJEPA}
_GRAININESS = (100, 1000, 10_000)


class FactorSetting(Setting):
    """An objective to train on images, or one of the references."""

    kind = "showers"
    implied = staticmethod(defaults.implied)

    @property
    def trains(self) -> bool:
        return self.config.objective not in REFERENCES

    @property
    def world(self) -> World:
        world = self.config.world
        return World(**{**world, "material": Material(**world.material)})

    @property
    def source(self) -> showers.Showers:
        return showers.Showers(self.world, Viewing(**self.config.views))

    @property
    def encoder(self) -> Encoder:
        return Encoder(**self.config.encoder)

    @property
    def objective(self) -> Objective:
        name = self.config.objective
        fields = dict(self.config[self._family]) if self._family else {}
        fields |= {"masking": Masking(**self.config.masks)} if self._family == "ijepa" else {}
        if custom.is_custom(name):
            return custom.build(name, self.encoder, {**fields, **self.config.get("custom", {})})
        return _CLASSES[name](self.encoder, **fields)

    @property
    def _family(self) -> str | None:
        """The built-in objective that this one is or extends, and whose config keys it takes."""
        name = self.config.objective
        require(
            name in _CLASSES or custom.is_custom(name),
            f"objective must be one of {', '.join(_CLASSES)}, or FILE.py:Class, not {name!r}.",
        )
        cls = _CLASSES.get(name) or custom.load(name)
        return next((family for family, base in OBJECTIVES.items() if issubclass(cls, base)), None)

    @property
    def optimizer(self) -> OptimizerConfig:
        return OptimizerConfig(**{k: v for k, v in self.config.train.items() if k != "batch"})

    @property
    def identity(self) -> Keys:
        sections: list = ["encoder", "objective"]
        own = custom.is_custom(self.config.objective)
        if self.trains:
            sections += ["views", "train", self._family, "masks" * (self._family == "ijepa")]
            sections += ["custom"] * own
        keys = flatten({name: part for name, part in self.config.items() if name in sections})
        return {**self.source.identity, **keys} | (
            custom.fingerprint(keys["objective"]) if own else {}
        )

    def evaluator(self, name: str) -> Evaluator:
        probe = EVALUATORS[name]
        keys = {f.name for f in dataclasses.fields(probe)}
        return probe(plan=self.plan, **{k: v for k, v in self.config.probe.items() if k in keys})

    @property
    def evaluators(self) -> list[Evaluator]:
        return [self.evaluator(name) for name in dict.fromkeys(self.config.measure.probes)]

    def callbacks(self) -> list[Callback]:
        return [monitor.audit(self)] if self.config.audit.every else []

    def reference(self, seed: int) -> TokenFunction:
        if self.config.objective == "raw":
            return raw_patches(self.encoder.patch)
        params = untrained_params(self.encoder, jax.random.key(seed), self.world.image_shape)
        return frozen(self.encoder, params, self.plan)

    def jobs(self, seed: int, run: RunFolder, stop_at: int | None) -> Iterator[EvalJob]:
        measure, end, copies = self.config.measure, self.last_step(stop_at), {"none"}
        if self.trains:
            has_ema = "encoder" in self.objective.ema
            copies = {
                "ema" if has_ema and copy != "online" else "online" for copy in measure.copies
            }

        def load(step: int, copy: str) -> Model:
            if not self.trains:
                return Model(self.reference(seed))
            return Model(frozen(self.encoder, encoder_weights(run, step, copy)[0], self.plan))

        def record(columns: Keys, probe: str, rows: list[dict]) -> list[dict]:
            return [{**columns, "published_as": self.published_as(probe), **row} for row in rows]

        steps = sorted({end, *(step for step in measure.steps if step < end)})
        for step, copy, spots in itertools.product(steps, sorted(copies), set(measure.spots)):
            model = functools.cache(functools.partial(load, step, copy))
            source = dataclasses.replace(self.source, spots=spots)
            columns = {"step": step, "copy": copy, "probe_spots": spots}
            for probe in self.evaluators:
                path = run.path / f"measurements/step{step}-{copy}-{probe.name}-spots{spots}.json"
                content = functools.partial(record, columns, probe.name)
                yield EvalJob(probe, model, source, step, path, content)

    def prepare_report(self, folder: Workdir) -> None:
        """Saves one event as each condition's second view shows it, and at three graininesses."""
        if (path := folder.path / "examples.npz").exists():
            return
        world, chunk, key = self.world, self.plan.render_chunk, jax.random.key(0)
        base, other = (streams(key, np.array([number])) for number in (0, 1))  # type: ignore[arg-type]
        draw = jax.jit(lambda keys, spots: sample_events(keys, spots, world, chunk).image[0])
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
            sample = jax.jit(sample_masks, static_argnums=(1, 2, 3))
            masks = jax.device_get(sample(key, self.config.train.batch, masking, grid))
            masks = masks.truncate(masks.context_length[0], masks.target_length[0])
            arrays |= {"grid": grid, "context": masks.context[:4], "targets": masks.targets[:4]}
        with replacing(path) as file:
            np.savez_compressed(file, **arrays)  # type: ignore[arg-type]

    def published_as(self, probe: str) -> str | None:
        """Kakati's name for this setting, if it is trained and probed just as published."""
        # Probe seeds are only repeats, so their number may differ.
        published = EVALUATORS[probe]().config | {"seeds": None}
        if self.evaluator(probe).config | {"seeds": None} != published:
            return None
        identity = self.identity
        return next((name for name, known in _published().items() if known == identity), None)

    def check(self) -> None:
        """Refuses now whatever would fail once the work is under way."""
        require(
            re.fullmatch(r"[^\W_][\w.,=+-]{0,199}", self.name),
            f"A setting can't be named {self.name!r}. Use letters, digits and _ . , = + -",
        )
        self.encoder.grid(self.world.cells)
        measure, probe = self.config.measure, self.config.probe
        known = {"probes": tuple(EVALUATORS), "copies": COPIES, "references": REFERENCES}
        for key, choices in known.items():
            for value in measure[key]:
                require_choice(f"measure.{key}", value, choices)
        for step in measure.steps:
            require_range("measure.steps", step, 0, 10**9)
        require_range("probe.events", probe.events, showers.MIN_EVENTS, 10**6)
        for spots in measure.spots:
            showers.check_size(probe.events, spots, self.world)
        require_range("The number of levels in probe.noise", len(probe.noise), 1, 16)
        for level in probe.noise:
            require_range("probe.noise", level, 0, 1000)
        require_range("audit.every", self.config.audit.every, 0, 10**9)
        require_range("audit.events", self.config.audit.events, 16, 4096)
        _ = self.recording, self.source, self.evaluator("attention"), Masking(**self.config.masks)
        if self.trains:
            # Tracing meets every check of sizes in the modules, and computes nothing.
            state = jax.eval_shape(lambda: self.trainer.init(0))
            require(
                "encoder" in state.params,
                f"{self.config.objective} never calls self.encoder, which is what is probed.",
            )


@functools.cache
def _published() -> dict[str, Keys]:
    settings = SETTINGS | {name: {"objective": name} for name in REFERENCES}
    return {
        k: FactorSetting(k, nest(defaults.resolve(v, {}))).identity for k, v in settings.items()
    }
