"""The training loop: resume, advance, log and save, for any objective."""

import contextlib
import dataclasses
import importlib.util
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from jepa_readability.runtime import signals
from jepa_readability.runtime.errors import require, require_range
from jepa_readability.training.checks import check_splitting, fit_memory
from jepa_readability.training.run_folder import RunFolder
from jepa_readability.training.stack import Stack
from jepa_readability.training.trainer import State, Trainer

# The longest that a held signal should wait for a dispatch to end.
_DISPATCH_SECONDS = 10.0


@dataclasses.dataclass(frozen=True)
class Callback:
    """Adds `measure(state)` to a seed's metrics at step 0, and then every `every` steps."""

    every: int
    measure: Callable[[State], Mapping[str, float | str | None]]
    shown: tuple[str, ...] = ()  # The keys that also go in the progress line.


@dataclasses.dataclass(frozen=True)
class Recording:
    """How often the loss is logged, and how much work a crash may cost."""

    log_every: int = 10
    save_seconds: float = 300.0
    tensorboard: bool = False

    def __post_init__(self) -> None:
        require_range("record.log_every", self.log_every, 1, 10**9)
        require_range("record.save_seconds", self.save_seconds, 0, 10**9)
        usable = not self.tensorboard or importlib.util.find_spec("tensorboardX")
        require(usable, "record.tensorboard needs tensorboardX: pip install tensorboardX.")


class TensorBoard(contextlib.ExitStack):
    """A copy of the metrics, with one writer per folder until this context ends."""

    def __init__(self) -> None:
        super().__init__()
        self._writers: dict[Path, Any] = {}

    def write(self, folder: Path, rows: list[dict]) -> None:
        from tensorboardX import SummaryWriter

        for row in rows:
            if folder not in self._writers:
                # Purging hides what an earlier process logged after its last checkpoint.
                writer = SummaryWriter(str(folder), purge_step=row["step"])
                self._writers[folder] = self.enter_context(writer)
            for key, value in row.items():
                if isinstance(value, float):
                    self._writers[folder].add_scalar(key, value, row["step"])


def train(
    trainer: Trainer,
    runs: Mapping[int, RunFolder],
    stop_at: int | None = None,
    keep: Collection[int] = (),
    callbacks: Sequence[Callback] = (),
    recording: Recording = Recording(),
    name: str = "training",
) -> None:
    """Brings each seed's run to `stop_at`, or to the schedule's end, from wherever it stands.

    Checkpoints at the steps in `keep` are written and never deleted. A seed whose loss stops being
    finite is marked failed, and the others go on. A signal first saves, and then takes effect.

    Where a seed trains, and beside which others, changes its rounding. So that depends on `runs`
    alone, and never on which of them are left: a resumed call gives an unbroken one's bits.
    """
    steps = trainer.optimizer_config.steps
    end = steps if stop_at is None else min(stop_at, steps)
    left = {seed: run for seed, run in runs.items() if _has_work(run, end)}
    if not left:
        return
    with contextlib.ExitStack() as locks:
        for run in left.values():
            locks.enter_context(run.locked())
        stack = fit_memory(check_splitting(trainer), len(runs))
        seeds, size = list(runs), stack.layout.places
        for first in range(0, len(seeds), size):
            places = seeds[first : first + size]
            if wave := {seed: left[seed] for seed in places if seed in left}:
                keep = {*keep, end}
                _Wave(stack, places, wave, end, keep, callbacks, recording).train(name)


def _has_work(run: RunFolder, end: int) -> bool:
    return run.failed_at() is None and max(run.steps(), default=-1) < end


@dataclasses.dataclass
class _Wave:
    """Seeds that train side by side. Each resumes on its own, and those ahead wait for the rest."""

    stack: Stack
    seeds: Sequence[int]
    runs: Mapping[int, RunFolder]  # Of the seeds that have work left. The others hold a place.
    end: int
    keep: Collection[int]
    callbacks: Sequence[Callback]
    recording: Recording
    shown: dict = dataclasses.field(default_factory=dict)
    tensorboard: TensorBoard = dataclasses.field(default_factory=TensorBoard)

    def train(self, name: str) -> None:
        steps, alive = self._start(), np.isin(self.seeds, list(self.runs))
        saved, stride = time.monotonic(), 1
        title = f"{name}, seeds {','.join(map(str, self.runs))}"
        done = int(steps[alive].min())
        bar = tqdm(desc=title, total=self.end, initial=done, unit="step", mininterval=1)
        with bar, self.tensorboard, signals.holding() as interrupted:
            while done < self.end:
                counts = alive * np.maximum(self._next_stop(done, stride) - steps, 0)
                began = time.monotonic()
                logs = self.stack.advance(counts)
                taken = max(time.monotonic() - began, 1e-6)
                stride = max(int(_DISPATCH_SECONDS * counts.max() / taken), 1)
                steps += counts

                if self.stack.signal and not interrupted:
                    interrupted.numbers.append(self.stack.signal)
                stop = bool(interrupted)
                due = stop or time.monotonic() - saved >= self.recording.save_seconds
                wanted = due or any(self._needs_state(step) for step in steps[counts > 0])
                hosted = self.stack.states() if wanted else [None] * len(steps)
                for i in np.flatnonzero(counts).tolist():
                    run = self.runs[self.seeds[i]]
                    own = {name: values[i, : counts[i]] for name, values in logs.items()}
                    alive[i] = self._log(run, steps[i], own, hosted[i])
                    if alive[i] and (due or steps[i] in self.keep):
                        run.save(int(steps[i]), hosted[i])
                del hosted
                saved = time.monotonic() if due else saved
                bar.set_postfix(self.shown, refresh=False)
                done = int(steps[alive].min(initial=self.end))
                bar.update(done - bar.n)
                if stop:
                    interrupted.release()

    def _start(self) -> np.ndarray:
        """Loads the stack, and returns each seed's step."""
        # Compiling runs beside all this, and before any signal is held.
        with ThreadPoolExecutor(1) as pool:
            compiling = pool.submit(lambda: self.stack.compiled)
            resumed = {seed: self._resume(seed, run) for seed, run in self.runs.items()}
            for seed, run in self.runs.items():
                if not run.steps():
                    self._begin(run, resumed[seed])
        compiling.result()
        spare = next(iter(resumed.values()))
        starts = [resumed.get(s) or spare._replace(seed=np.int32(s)) for s in self.seeds]  # type: ignore[arg-type]
        self.stack.load(starts)
        return np.array([int(state.step) for state in starts])

    def _resume(self, seed: int, run: RunFolder) -> State:
        run.keep(self.keep)
        if saved := run.steps():
            state = run.restore_like(saved[-1], self.stack.trainer.shapes)
            run.rewind_metrics(saved[-1])
            return state
        run.rewind_metrics(-1)
        return jax.device_get(self.stack.trainer.init(seed))

    def _begin(self, run: RunFolder, state: State) -> None:
        if measured := self._measure(0, state):
            self._write(run, [{"step": 0, **measured}])
        if 0 in self.keep:
            run.save(0, state)

    def _next_stop(self, step: int, stride: int) -> int:
        return min(
            self.end,
            step + stride,
            self.stack.reach(step),
            *(kept for kept in self.keep if kept > step),
            *((step // c.every + 1) * c.every for c in self.callbacks),
        )

    def _needs_state(self, step: int) -> bool:
        return step in self.keep or any(step % c.every == 0 for c in self.callbacks)

    def _measure(self, step: int, state: State | None) -> dict:
        row: dict = {}
        for callback in self.callbacks:
            if state is not None and step % callback.every == 0:
                row |= callback.measure(state)
                self.shown |= {key: row[key] for key in callback.shown if key in row}
        return row

    def _log(self, run: RunFolder, step: int, logs: dict, state: State | None) -> bool:
        """Logs the steps that ended at `step`, and says whether its losses were all finite."""
        losses = logs.pop("loss")
        first = int(step) - len(losses) + 1
        finite = int(np.isfinite(losses).cumprod().sum())
        weights = jax.tree.leaves(state[:4]) if state else []
        # An update can overflow after the last loss was taken.
        if finite == len(losses) and not all(np.isfinite(x).all() for x in weights):
            finite -= 1
        healthy = finite == len(losses)
        measured = self._measure(step, state) if healthy else {}
        rows = [
            {"step": at, "loss": float(loss)}
            | {name: float(x[at - first]) for name, x in logs.items() if np.isfinite(x[at - first])}
            | (measured if at == step else {})
            for at, loss in enumerate(losses[:finite], first)
            if at % self.recording.log_every == 0
            or at in (1, self.stack.trainer.optimizer_config.steps)
            or (at == step and measured)
        ]
        self._write(run, rows)
        self.shown["loss"] = float(losses[-1])
        if not healthy:
            run.mark_failed(first + finite)
        return healthy

    def _write(self, run: RunFolder, rows: list[dict]) -> None:
        run.log(rows)
        if self.recording.tensorboard:
            self.tensorboard.write(run.path / "tensorboard", rows)
