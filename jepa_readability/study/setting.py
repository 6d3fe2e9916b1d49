"""A resolved config, and the typed objects that it describes."""

import dataclasses
import functools
import re

import jax
import numpy as np

from jepa_readability.errors import require, require_choice, require_range
from jepa_readability.models import Encoder
from jepa_readability.objectives import Masking, Objective
from jepa_readability.probes import events
from jepa_readability.simulator import Material, Viewing, World, sample_views
from jepa_readability.study.catalogue import REFERENCES, Config
from jepa_readability.study.config import OBJECTIVES, section
from jepa_readability.training import Plan, Recipe, Recording, Trainer

PROBES = ("linear",)
COPIES = ("default", "ema", "online")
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
    def recording(self) -> Recording:
        return Recording(**section(self.config, "record"))

    @property
    def objective(self) -> Objective:
        name = self.config["objective"]
        require_choice("objective", name, tuple(OBJECTIVES))
        masking = {"masking": self.masking} if name == "ijepa" else {}
        return OBJECTIVES[name](self.encoder, **section(self.config, name), **masking)

    @functools.cached_property
    def trainer(self) -> Trainer:
        train, plan = section(self.config, "train"), Plan(**section(self.config, "plan"))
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
        )
        return Trainer(self.objective, batch, Recipe(**train), plan)

    @property
    def identity(self) -> Config:
        """The keys that decide the weights. They can't change once a folder holds the setting."""
        name = self.config["objective"]
        sections = {"world", "encoder", "objective"}
        if self.trains:
            sections |= {"views", "train", name, "masks" if name == "ijepa" else name}
        return {k: v for k, v in self.config.items() if k.partition(".")[0] in sections}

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
        _ = self.recording, self.viewing, self.masking
        if self.trains:
            # Tracing meets every check of sizes in the modules, and computes nothing.
            jax.eval_shape(lambda: self.trainer.init(0))
