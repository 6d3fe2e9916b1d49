"""Which measurements a run still lacks, and making them."""

import dataclasses
import hashlib
import json
from pathlib import Path

from jepa_readability.probes.checkpoint import ProbeCheckpoint
from jepa_readability.runtime.errors import warn
from jepa_readability.runtime.files import read_json, write_json
from jepa_readability.study.register import confirm
from jepa_readability.study.setting import EvalJob, Setting
from jepa_readability.training import RunFolder
from jepa_readability.training.workdir import Workdir


def pending(
    setting: Setting, seed: int, run: RunFolder, stop_at: int | None, once_trained: bool = False
) -> list[EvalJob]:
    """The jobs left to do that have a checkpoint, or will have. A warning names the others."""
    jobs = [job for job in setting.jobs(seed, run, stop_at) if not job.path.exists()]
    failed = run.failed_at() is not None
    if not setting.trains or (once_trained and not failed):
        return jobs
    absent = {job.step for job in jobs} - set(run.steps())
    if absent and not failed:
        warn(f"{run.path} has no checkpoint to measure at {sorted(absent)}. Add the train stage.")
    return [job for job in jobs if job.step not in absent]


def checkpoint_path(home: Path, job: EvalJob) -> Path:
    """Named for the stored config, which is free to change until a measurement is made."""
    config = json.dumps([read_json(home / "config.json"), job.evaluator.config], sort_keys=True)
    return job.path.with_suffix(f".{hashlib.sha256(config.encode()).hexdigest()[:16]}.npz")


def evaluate(folder: Workdir, setting: Setting, run: RunFolder, job: EvalJob) -> None:
    """Stores one job's result, unless another process replaces the stored configs meanwhile."""
    path = checkpoint_path(folder.setting(setting.name), job)
    checkpoint = ProbeCheckpoint(path, setting.recording.save_seconds)
    confirm(folder, setting, job.evaluator)
    rows = dataclasses.replace(job.evaluator, checkpoint=checkpoint).rows(job.model(), job.source)
    with folder.locked():
        confirm(folder, setting, job.evaluator)
        if not rows:
            return run.mark_failed(job.step)
        write_json(job.path, job.record(rows))
        for unfinished in job.path.parent.glob(f"{job.path.stem}.*.npz"):
            unfinished.unlink(missing_ok=True)
