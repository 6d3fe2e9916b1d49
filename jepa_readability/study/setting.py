"""What the runner needs to know of anything that it trains or measures."""

import abc
import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from jepa_readability.audit.glance import glance
from jepa_readability.audit.verdict import verdict_word
from jepa_readability.data.source import Source, as_argument, evaluation_key
from jepa_readability.objectives import Objective
from jepa_readability.objectives.protocol import Batch, Pairs, apply_with_state
from jepa_readability.probes.protocol import Evaluator
from jepa_readability.runtime.config import Keys
from jepa_readability.runtime.devices import RUNS_ONCE
from jepa_readability.runtime.errors import warn
from jepa_readability.runtime.plan import Plan
from jepa_readability.training import OptimizerConfig, migrate
from jepa_readability.training.loop import Callback, Recording
from jepa_readability.training.run_folder import RunFolder
from jepa_readability.training.trainer import State, Trainer
from jepa_readability.training.workdir import Workdir


class Job(NamedTuple):
    """One evaluator on one model of a run. Its result is one file, which is made once."""

    evaluator: Evaluator
    source: Source
    path: Path
    step: int
    copy: str = "none"
    spots: int | None = None


@dataclasses.dataclass(frozen=True)
class Setting(abc.ABC):
    """A named config, and what it builds: a source, an objective and evaluators."""

    kind: ClassVar[str]  # Of study. A folder holds one kind.
    name: str
    config: ConfigDict

    @property
    @abc.abstractmethod
    def source(self) -> Source: ...

    @property
    @abc.abstractmethod
    def objective(self) -> Objective: ...

    @property
    @abc.abstractmethod
    def optimizer(self) -> OptimizerConfig: ...

    @property
    @abc.abstractmethod
    def identity(self) -> Keys:
        """The keys that decide the weights. They can't change once a folder holds the setting."""

    @classmethod
    def defaults(cls) -> Keys:
        """The config keys that a stored config may lack, with their defaults."""
        return {}

    @classmethod
    def implied(cls) -> Keys:
        """The value of each key in a stored config that is older than the key."""
        return cls.defaults() | migrate.EARLIER.get(cls.kind, {})

    def callbacks(self) -> list[Callback]:
        """What is measured during training."""
        return [_audit(self)] if self.config.audit.every else []

    @abc.abstractmethod
    def jobs(self, run: RunFolder, stop_at: int | None) -> Iterator[Job]:
        """Every measurement of a run, once it is trained."""

    @abc.abstractmethod
    def model(self, run: RunFolder, seed: int, step: int, copy: str) -> Any:
        """What a job's evaluator is given."""

    @abc.abstractmethod
    def record(self, job: Job, rows: list[dict]) -> list | dict:
        """From an evaluator's rows to the content of its job's file."""

    @abc.abstractmethod
    def prepare_report(self, folder: Workdir) -> None:
        """Writes whatever the report needs, apart from the runs' own files."""

    @property
    def training_images(self) -> bytes:
        """Their hashes, if it trains on stored ones, so that no later probe tests on those."""
        return b""

    def draw_pictures(self, folder: Workdir) -> None:  # noqa: B027
        """Stores what the page shows of this setting's own views and encoder, if anything."""

    @property
    def evaluators(self) -> Sequence[Evaluator]:
        """Those whose config the folder must remember."""
        return ()

    @property
    def user_code(self) -> dict[str, str]:
        """By role, the `FILE.py:Class` whose source the folder must keep."""
        return {}

    @property
    def trains(self) -> bool:
        return True

    @property
    def seeded(self) -> bool:
        """If not, it is measured once, as seed 0."""
        return True

    def wants_training(self, run: RunFolder) -> bool:
        return self.trains

    @property
    def plan(self) -> Plan:
        return Plan(**self.config.plan)

    @property
    def recording(self) -> Recording:
        return Recording(**self.config.record)

    @property
    def trainer(self) -> Trainer:
        """A new one each time, so that its compiled step is freed with it."""
        source, size, plan = self.source, self.config.train.batch, self.plan
        batches, stream = source.batches(size, plan), source.stream(size, plan)
        return Trainer(self.objective, batches, self.optimizer, plan, stream)

    def last_step(self, stop_at: int | None) -> int:
        return min(stop_at or 10**9, self.config.train.steps) if self.trains else 0


def fixed_batch(source: Source, size: int, plan: Plan) -> Batch:
    draw = as_argument(source.batches(size, plan))
    return jax.jit(operator.call, compiler_options=RUNS_ONCE)(draw, evaluation_key())


def _audit(setting: Setting) -> Callback:
    """The collapse audit during training, on one fixed batch that no run trains on."""
    objective = setting.objective

    @functools.cache
    def batch() -> Batch:
        drawn = fixed_batch(setting.source, setting.config.audit.events, setting.plan)
        prepare = jax.jit(objective.prepare, compiler_options=RUNS_ONCE)
        prepared = jax.device_get(prepare(jax.random.key(0), drawn))
        fits, buckets = objective.buckets(prepared)
        return buckets[int(np.argmax(fits))](prepared)

    @jax.jit
    def pairs(state: State, batch: Batch) -> Pairs | None:
        with jax.default_matmul_precision("highest"):
            inputs = objective, state.params, state.ema, batch, state.context()
            return apply_with_state(*inputs, "pairs")[0]

    @functools.cache
    def warn_once() -> None:
        warn(
            f"The audit is off for {setting.name}: its `pairs` returns None, as the default does "
            "once `prepare` changes the batch's type. Define `pairs`, or set audit.every=0."
        )

    def measure(state: State) -> dict:
        audited = jax.device_get(pairs(state, batch()))
        if audited is None:
            warn_once()
            return {}
        mask = slice(None) if audited.live is None else audited.live
        row = glance(*jax.tree.map(lambda x: x[mask], audited[:4]))
        return row | {"audit": verdict_word(row["verdict"], row.get("collapse"))}

    return Callback(setting.config.audit.every, measure, shown=("bits", "audit"))
