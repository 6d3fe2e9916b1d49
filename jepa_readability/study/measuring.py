"""Measuring a setting's encoders. Each measurement is one file, made once."""

import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jepa_readability.errors import warn
from jepa_readability.files import read_json, write_json
from jepa_readability.probes.events import Truth, simulate, truth_of
from jepa_readability.probes.fit_file import FitFile
from jepa_readability.probes.tokens import encode
from jepa_readability.simulator import World
from jepa_readability.study import readings
from jepa_readability.study.config import section
from jepa_readability.study.encoders import reference_encoder, trained_encoder
from jepa_readability.study.setting import Setting
from jepa_readability.training import RunFolder


class Subject(NamedTuple):
    """One frozen encoder on one set of events."""

    setting: Setting
    seed: int
    run: RunFolder
    step: int
    copy: str
    spots: int

    def path(self, probe: str) -> Path:
        name = f"step{self.step}-{self.copy}-{probe}-spots{self.spots}.json"
        return self.run.path / "measurements" / name

    def fit_file(self, probe: str) -> FitFile:
        """Named for the stored config, which is free to change until a measurement is made."""
        home = self.run.path.parent
        stored, method = (read_json(home / f"{name}.json") for name in ("config", probe))
        method = {key.removeprefix("probe."): value for key, value in method.items()}
        config = json.dumps([stored, method], sort_keys=True)
        digest = hashlib.sha256(config.encode()).hexdigest()[:16]
        path = self.path(probe).with_suffix(f".{digest}.npz")
        return FitFile(path, self.setting.recording.save_seconds)

    def record(self, probe: str, rows: list[dict]) -> None:
        path = self.path(probe)
        write_json(path, rows)
        for unfinished in path.parent.glob(f"{path.stem}.*.npz"):
            unfinished.unlink(missing_ok=True)

    def missing(self) -> list[str]:
        return [p for p in self.setting.config["measure.probes"] if not self.path(p).exists()]


def subjects(setting: Setting, seed: int, run: RunFolder, stop_at: int | None) -> Iterator[Subject]:
    """What is still to be measured of one run once it is trained."""
    measure = section(setting.config, "measure")
    steps, copies = [0], {"none"}
    if setting.trains:
        end = setting.last_step(stop_at)
        steps = sorted({end, *(step for step in measure["steps"] if step < end)})
        has_ema = "encoder" in setting.objective.ema
        copies = {"ema" if has_ema and copy != "online" else "online" for copy in measure["copies"]}
    for step, copy, spots in itertools.product(steps, sorted(copies), measure["spots"]):
        subject = Subject(setting, seed, run, step, copy, spots)
        if subject.missing():
            yield subject


def passed_steps(setting: Setting, seed: int, run: RunFolder, stop_at: int | None) -> list[int]:
    """The steps still to be measured that the run has trained past, and kept no checkpoint of."""
    saved = run.steps()
    wanted = {subject.step for subject in subjects(setting, seed, run, stop_at)}
    return sorted(step for step in wanted - set(saved) if step < max(saved, default=0))


def measurable(
    setting: Setting, seed: int, run: RunFolder, stop_at: int | None, once_trained: bool = False
) -> list[Subject]:
    """The `subjects` that have a checkpoint, or will have. A warning names the others."""
    wanted, failed = list(subjects(setting, seed, run, stop_at)), run.failed_at() is not None
    if not setting.trains or (once_trained and not failed):
        return wanted
    absent = {subject.step for subject in wanted} - set(run.steps())
    if absent and not failed:
        warn(f"{run.path} has no checkpoint to measure at {sorted(absent)}. Add the train stage.")
    return [subject for subject in wanted if subject.step not in absent]


@functools.lru_cache(maxsize=1)
def probe_events(world: World, events: int, spots: int) -> tuple[np.ndarray, Truth]:
    """The fixed events that every encoder is probed on."""
    e = simulate(events, spots, world=world)
    return e.image, truth_of(e.mask, e.xy, e.z, e.energy, world.face)  # type: ignore[arg-type, return-value]


def measure(
    subject: Subject, confirm: Callable[[Setting, list[str]], None]
) -> Iterator[tuple[str, list[dict]]]:
    """Each missing probe, with its rows. `confirm` refuses if the stored configs are others."""
    setting, seed, run, step, copy, spots = subject
    if setting.trains:
        encoder = trained_encoder(setting, run, step, copy)
    else:
        encoder = reference_encoder(setting, seed)
    tokens = None
    for probe in subject.missing():
        if probe == "movement":
            rows = readings.movement_rows(encoder, setting.world, spots)
        else:
            images, truth = probe_events(setting.world, setting.config["probe.events"], spots)
            tokens = encode(encoder, images) if tokens is None else tokens
            method, file = setting.method(probe), subject.fit_file(probe)
            confirm(setting, [probe])  # Or this fit would be saved as another config's.
            rows = readings.probe_rows(probe, tokens, truth, method, file)
        labels = {"step": step, "copy": copy, "probe_spots": spots}
        labels["published_as"] = setting.published_as(probe)
        yield probe, [labels | row for row in rows]
