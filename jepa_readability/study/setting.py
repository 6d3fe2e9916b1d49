"""A resolved config, and the typed objects that it describes."""

import dataclasses
import functools
import re

import jax
import numpy as np

from jepa_readability.errors import require, require_choice, require_range
from jepa_readability.models import Encoder
from jepa_readability.objectives import Masking, Objective
from jepa_readability.objectives.ijepa import CollapsingIJEPA
from jepa_readability.probes import events
from jepa_readability.probes.attention import READERS, Budget
from jepa_readability.simulator import Material, Viewing, World, sample_views
from jepa_readability.study import custom
from jepa_readability.study.catalogue import PRESETS, REFERENCES, SETTINGS, Config
from jepa_readability.study.config import OBJECTIVES, defaults, resolve, section
from jepa_readability.training import Plan, Recipe, Recording, Trainer

PROBES = ("linear", *READERS, "movement")
COPIES = ("default", "ema", "online")
_CLASSES = OBJECTIVES | {"ijepa_collapsing": CollapsingIJEPA}
_MAX_BATCH_CELLS = 2**28


@dataclasses.dataclass(frozen=True)
class Setting:
    """Something to measure: an objective to train, or one of the references."""

    name: str
    config: Config

    @property
    def trains(self) -> bool:
        return self.config["objective"] not in REFERENCES

    @property
    def world(self) -> World:
        material = Material(**section(self.config, "world.material"))
        return World(**section(self.config, "world"), material=material)

    @property
    def viewing(self) -> Viewing:
        return Viewing(**section(self.config, "views"))

    @property
    def encoder(self) -> Encoder:
        return Encoder(**section(self.config, "encoder"))

    @property
    def masking(self) -> Masking:
        return Masking(**section(self.config, "masks"))

    @property
    def plan(self) -> Plan:
        return Plan(**section(self.config, "plan"))

    @property
    def recording(self) -> Recording:
        return Recording(**section(self.config, "record"))

    @property
    def objective(self) -> Objective:
        name = self.config["objective"]
        fields = section(self.config, self._family) if self._family else {}
        fields |= {"masking": self.masking} if self._family == "ijepa" else {}
        if custom.is_custom(name):
            return custom.build(name, self.encoder, fields | section(self.config, "custom"))
        return _CLASSES[name](self.encoder, **fields)

    @property
    def _family(self) -> str | None:
        """The built-in objective that this one is or extends, and whose config keys it takes."""
        name = self.config["objective"]
        require(
            name in _CLASSES or custom.is_custom(name),
            f"objective must be one of {', '.join(_CLASSES)}, or FILE.py:Class, not {name!r}.",
        )
        cls = _CLASSES.get(name) or custom.load(name)
        return next((family for family, base in OBJECTIVES.items() if issubclass(cls, base)), None)

    @property
    def trainer(self) -> Trainer:
        """A new one each time, so that its compiled step is freed with it."""
        train, plan = section(self.config, "train"), self.plan
        events = train.pop("batch")
        require_range(
            "train.batch", events, 2, _MAX_BATCH_CELLS // int(np.prod(self.world.image_shape))
        )
        batch = functools.partial(
            sample_views,
            events=events,
            viewing=self.viewing,
            world=self.world,
            chunk=plan.render_chunk,
            renderer=plan.renderer,
        )
        return Trainer(self.objective, batch, Recipe(**train), plan)

    @property
    def identity(self) -> Config:
        """The keys that decide the weights. They can't change once a folder holds the setting."""
        sections: set[str | None] = {"world", "encoder", "objective"}
        name = self.config["objective"]
        if self.trains:
            sections |= {
                "views",
                "train",
                self._family,
                "masks" if self._family == "ijepa" else None,
            }
        own = custom.is_custom(name)
        keys = {
            key: value
            for key, value in self.config.items()
            if key.partition(".")[0] in sections or (own and key.startswith("custom."))
        }
        return keys | (custom.fingerprint(name) if own else {})

    def last_step(self, stop_at: int | None) -> int:
        return min(stop_at or 10**9, self.config["train.steps"]) if self.trains else 0

    def method(self, probe: str) -> Config:
        """The keys under `probe.` that decide this probe's results."""
        others = ("events", "steps", "seeds", "patience")
        keys = {"linear": ("events", "noise"), "movement": ()}.get(probe, others)
        return {key: self.config[f"probe.{key}"] for key in keys}

    def published_as(self, probe: str) -> str | None:
        """The paper's name for this setting, if it is trained and probed just as in the paper."""
        # Probe seeds are only repeats, so their number may differ.
        paper = Setting("", defaults() | {"probe.seeds": self.config["probe.seeds"]})
        if self.method(probe) != paper.method(probe):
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
        measure, probe = section(self.config, "measure"), section(self.config, "probe")
        for key, choices in (("probes", PROBES), ("copies", COPIES), ("references", REFERENCES)):
            for value in measure[key]:
                require_choice(f"measure.{key}", value, choices)
        for step in measure["steps"]:
            require_range("measure.steps", step, 0, 10**9)
        require_range("probe.events", probe["events"], events.MIN_EVENTS, 10**6)
        for spots in measure["spots"]:
            events.check_size(probe["events"], spots, self.world)
        require_range("The number of levels in probe.noise", len(probe["noise"]), 1, 16)
        for level in probe["noise"]:
            require_range("probe.noise", level, 0, 1000)
        Budget(probe["steps"], probe["seeds"], probe["patience"])
        require_range("audit.every", self.config["audit.every"], 0, 10**9)
        require_range("audit.events", self.config["audit.events"], 16, 4096)
        _ = self.recording, self.viewing, self.masking
        if self.trains:
            # Tracing meets every check of sizes in the modules, and computes nothing.
            state = jax.eval_shape(lambda: self.trainer.init(0))
            require(
                "encoder" in state.params,
                f"{self.config['objective']} never calls self.encoder, which is what is probed.",
            )


@functools.cache
def _published() -> dict[str, Config]:
    settings = SETTINGS | {name: {"objective": name} for name in REFERENCES}
    return {k: Setting(k, resolve(PRESETS["paper"] | v, {})).identity for k, v in settings.items()}
