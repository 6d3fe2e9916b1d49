"""A setting of the study of known factors."""

import abc
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jepa_readability.data.showers import MIN_EVENTS
from jepa_readability.data.source import Source
from jepa_readability.encoders.runs import COPIES, encoder_weights
from jepa_readability.encoders.tokens import Model, TokenFunction, frozen, raw_patches
from jepa_readability.models import Encoder
from jepa_readability.models.encoder import untrained
from jepa_readability.objectives import Masking, Objective
from jepa_readability.objectives.ijepa import CollapsingIJEPA
from jepa_readability.probes.evaluators import EVALUATORS
from jepa_readability.probes.per_image import ImageProbe
from jepa_readability.probes.protocol import Evaluator
from jepa_readability.runtime.errors import require, require_choice, require_range
from jepa_readability.runtime.files import replacing
from jepa_readability.study import custom, defaults, monitor
from jepa_readability.study.config import Keys, flatten
from jepa_readability.study.defaults import OBJECTIVES
from jepa_readability.study.presets import CONSTANT, REFERENCES
from jepa_readability.study.setting import EvalJob, Setting
from jepa_readability.training import Callback, OptimizerConfig, RunFolder
from jepa_readability.training.workdir import Workdir

_CLASSES = OBJECTIVES | {"ijepa_collapsing": CollapsingIJEPA}


class FactorSetting(Setting):
    """An objective to train on images, or one of the references."""

    implied = staticmethod(defaults.implied)

    @property
    @abc.abstractmethod
    def image_shape(self) -> tuple[int, ...]: ...

    @property
    @abc.abstractmethod
    def data_identity(self) -> Keys:
        """The part of `identity` that the data and their views decide."""

    @abc.abstractmethod
    def probe_sources(self) -> Iterator[tuple[str, Keys, Source]]:
        """What is probed, with the end of its files' names and its columns."""

    @abc.abstractmethod
    def examples(self) -> dict[str, Any]:
        """The arrays that the report draws to show what a model sees."""

    @abc.abstractmethod
    def check_data(self) -> None:
        """Refuses keys that don't suit the data."""

    def published_as(self, probe: str) -> str | None:
        return None

    @property
    def trains(self) -> bool:
        return self.config.objective not in (*REFERENCES, CONSTANT)

    @property
    def encoder(self) -> Any:
        keys = self.config.encoder
        if "module" in keys:
            return custom.build_encoder(keys.module, keys, self.image_shape)
        return Encoder(**keys)

    @property
    def objective(self) -> Objective:
        name = self.config.objective
        fields = dict(self.config[self.family]) if self.family else {}
        fields |= {"masking": Masking(**self.config.masks)} if self.family == "ijepa" else {}
        if custom.is_custom(name):
            return custom.build(name, self.encoder, {**fields, **self.config.get("custom", {})})
        return _CLASSES[name](self.encoder, **fields)

    @property
    def family(self) -> str | None:
        """The built-in objective that this one is or extends, and whose config keys it takes."""
        name = self.config.objective
        if not self.trains:
            return None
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
    def user_code(self) -> dict[str, str]:
        names = {"objective": self.config.objective, "encoder": self.config.encoder.get("module")}
        return {role: name for role, name in names.items() if custom.is_custom(name)}

    @property
    def identity(self) -> Keys:
        sections, code = ["encoder", "objective"], self.user_code
        if self.trains:
            sections += ["train", self.family or "", "masks" * (self.family == "ijepa")]
            sections += ["custom"] * ("objective" in code)
        keys = flatten({name: part for name, part in self.config.items() if name in sections})
        keys |= {
            k: custom.short(keys[k])
            for k in ("objective", "encoder.module")
            if custom.is_custom(keys.get(k))
        }
        sources = {f"{role}_source": custom.fingerprint(name) for role, name in code.items()}
        return self.data_identity | keys | sources

    def read_keys(self) -> set[str]:
        """The config keys that have an effect here."""
        keys = {f"probe.{key}" for probe in self.evaluators for key in probe.config}
        sections = ("measure.", "record.", "plan.", *["audit."] * self.trains)
        keys |= {key for key in flatten(self.config) if key.startswith(sections)}
        return keys | self.identity.keys()

    def evaluator(self, name: str) -> Evaluator:
        own = custom.is_custom(name)
        if not own:
            require_choice("measure.probes", name, (*EVALUATORS, "FILE.py:Class"))
        probe = custom.load(name, Evaluator) if own else EVALUATORS[name]
        # A user's probe shares only these keys, so that its own defaults stand.
        fields = dataclasses.fields(
            ImageProbe if own and issubclass(probe, ImageProbe) else Evaluator if own else probe
        )
        keys = {f.name: self.config.probe[f.name] for f in fields if f.name in self.config.probe}
        if own:
            title = getattr(probe, "name", "")
            require(
                re.fullmatch(r"\w{1,40}", title) and title not in (*EVALUATORS, "config"),
                f"{probe.__name__} needs a `name` of its own, of letters and digits.",
            )
            for key in keys:
                require(
                    getattr(probe, key) == getattr(ImageProbe, key),
                    f"{probe.__name__} declares `{key}`, which is a config key. Set probe.{key}.",
                )
            keys["fingerprint"] = custom.fingerprint(name)
        return probe(plan=self.plan, **keys)

    @property
    def evaluators(self) -> list[Evaluator]:
        probes = [self.evaluator(name) for name in dict.fromkeys(self.config.measure.probes)]
        return [p for p in probes if self.config.objective != CONSTANT or isinstance(p, ImageProbe)]

    def callbacks(self) -> list[Callback]:
        return [monitor.audit(self)] if self.config.audit.every else []

    def on_inputs(self, function: TokenFunction) -> TokenFunction:
        """`function`, after whatever training does to a probe set's inputs."""
        return function

    def reference(self, seed: int) -> Model:
        if self.config.objective == CONSTANT:
            return Model(lambda images: np.ones((len(images), 1, 1)))
        if self.config.objective == "raw":
            return Model(self.on_inputs(raw_patches(self.encoder.patch)), raw=True)
        variables = untrained(self.encoder, jax.random.key(seed), self.image_shape)
        return Model(self.on_inputs(frozen(self.encoder, variables, self.plan)))

    def jobs(self, seed: int, run: RunFolder, stop_at: int | None) -> Iterator[EvalJob]:
        measure, end, copies = self.config.measure, self.last_step(stop_at), {"none"}
        if self.trains:
            has_ema = "encoder" in self.objective.ema
            copies = {
                "ema" if has_ema and copy != "online" else "online" for copy in measure.copies
            }

        def load(step: int, copy: str) -> Model:
            if not self.trains:
                return self.reference(seed)
            variables, _ = encoder_weights(run, step, copy)
            return Model(self.on_inputs(frozen(self.encoder, variables, self.plan)))

        def record(columns: Keys, probe: str, rows: list[dict]) -> list[dict]:
            columns = columns | {"published_as": self.published_as(probe), "probe": probe}
            columns |= {"probe_seed": 0, "noise": 0.0, "metric": "score", "collapsed": False}
            # The constant guess has no encoder to collapse.
            fixed = {"collapsed": False} if self.config.objective == CONSTANT else {}
            complete = all({"target", "score"} <= row.keys() for row in rows)
            require(complete, f"Each row of the {probe} probe needs a `target` and a `score`.")
            return jax.tree.map(lambda x: np.asarray(x).item(), [columns | r | fixed for r in rows])

        steps, probes = sorted({end, *(s for s in measure.steps if s < end)}), self.evaluators
        for step, copy, (tag, columns, source) in itertools.product(
            steps, sorted(copies), self.probe_sources()
        ):
            model = functools.cache(functools.partial(load, step, copy))
            for probe in probes:
                path = run.path / f"measurements/step{step}-{copy}-{probe.name}-{tag}.json"
                content = functools.partial(
                    record, {"step": step, "copy": copy} | columns, probe.name
                )
                yield EvalJob(probe, model, source, step, path, content)

    def prepare_report(self, folder: Workdir) -> None:
        if not (path := folder.path / "examples.npz").exists():
            with replacing(path) as file:
                np.savez_compressed(file, **self.examples())

    def check(self) -> None:
        """Refuses now whatever would fail once the work is under way."""
        require(
            re.fullmatch(r"[^\W_][\w.,=+-]{0,199}", self.name),
            f"A setting can't be named {self.name!r}. Use letters, digits and _ . , = + -",
        )
        measure, probe = self.config.measure, self.config.probe
        known = {"copies": COPIES, "references": REFERENCES}
        for key, choices in known.items():
            for value in measure[key]:
                require_choice(f"measure.{key}", value, choices)
        for step in measure.steps:
            require_range("measure.steps", step, 0, 10**9)
        require_range("probe.events", probe.events, MIN_EVENTS, 10**6)
        require_range("The number of levels in probe.noise", len(probe.noise), 1, 16)
        for level in probe.noise:
            require_range("probe.noise", level, 0, 1000)
        require_range("audit.every", self.config.audit.every, 0, 10**9)
        require_range("audit.events", self.config.audit.events, 16, 4096)
        names = [evaluator.name for evaluator in self.evaluators]
        require(len(set(names)) == len(names), "Two probes have the same `name`. Rename one.")
        self.check_data()
        require(
            probe.pooling != "class" or not any(isinstance(p, ImageProbe) for p in self.evaluators),
            "A study's encoders have no class token. Set probe.pooling to mean or grid.",
        )
        _ = (
            self.recording,
            self.source,
            self.encoder,
            self.evaluator("attention"),
            Masking(**self.config.masks),
        )
        if self.trains:
            require(
                "encoder" in self.trainer.shapes.params,
                f"{self.config.objective} never calls self.encoder, which is what is probed.",
            )
