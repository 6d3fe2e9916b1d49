"""A sweep as a job array on Slurm, followed by one job for the report."""

import functools
import os
import re
from collections.abc import Mapping
from typing import Any

import jax

from jepa_readability.runtime.errors import InputError, require, require_choice, require_range
from jepa_readability.runtime.options import option
from jepa_readability.study.register import register
from jepa_readability.study.run import prepare, run

_REQUEUES = 100
# A signal waits for any compilation under way, which takes minutes for a GPU.
_WARNING_SECONDS = 300
_REPORT_MINUTES = 60
_TASK_OPTION = re.compile(r"nodes|ntasks.*")
_GPU_OPTION = re.compile(r"gres.*|.*gpu.*")


class _Job(functools.partial):
    """One share of a study. If Slurm cuts it short, submitit queues it again and it resumes."""

    def checkpoint(self) -> Any:
        import submitit

        return submitit.helpers.DelayedSubmission(self)


def launch(
    workdir: str | os.PathLike,
    executor: str,
    jobs: int | None = None,
    minutes: int = 24 * 60,
    sbatch: Mapping[str, str | bool] | None = None,
    hosts: str | None = None,
    **arguments: Any,
) -> list[str]:
    """Submits `run(workdir, **arguments)` as `jobs` shards, and returns the ids of the jobs.

    The `local` executor runs the same jobs as processes here, and waits for them. With
    `hosts="auto"`, each job trains across the tasks that `sbatch` asks for.
    """
    require_choice("The executor", executor, ("slurm", "local"))
    try:
        import submitit
    except ImportError as error:
        raise InputError("Launching jobs needs submitit: pip install submitit.") from error
    on_slurm = executor == "slurm"
    require(not on_slurm or submitit.SlurmExecutor.affinity() > 0, "Slurm is not on this machine.")
    require(
        hosts is None or (on_slurm and hosts == "auto"),
        f"Jobs take only {option('hosts', 'auto')}, and only on Slurm, which chooses their "
        "addresses.",
    )
    # submitit tells a time limit from a pre-emption only by the limit that it was given.
    options = dict(sbatch or {})
    one_line = all(f"{name}{value}".isprintable() for name, value in options.items())
    require(one_line, "An option of sbatch can't hold a line break or a control character.")
    require(
        "time" not in options,
        f"Give the time limit as {option('minutes')}, not through {option('sbatch')}.",
    )
    require_range("The number of minutes", minutes, 5, 10**6)
    sweep, stages = prepare(**arguments, workdir=workdir)
    require(on_slurm or jax.default_backend() == "cpu", "Local jobs can't share an accelerator.")
    jobs = max(sum(setting.trains for setting in sweep.settings), 1) if jobs is None else jobs
    require_range("The number of jobs", jobs, 1, 1000)
    folder = register(workdir, sweep, "measure" in stages, arguments.get("stop_at"))
    path = folder.path.absolute()

    # submitit reads % in its folder's name as a placeholder.
    require("%" not in str(path), f"The path of a launched study can't hold a %, as {path} does.")
    queue = submitit.AutoExecutor(path / "jobs", executor, slurm_max_num_timeout=_REQUEUES)

    def submit(work: list[_Job], minutes: int, options: dict) -> list:
        requeue = {} if "no_requeue" in options else {"requeue": True}
        queue.update_parameters(
            name="jepa-readability",
            timeout_min=minutes,
            slurm_signal_delay_s=min(_WARNING_SECONDS, minutes * 20),
            slurm_additional_parameters=requeue | options,
        )
        try:
            submitted = queue.submit_array(work)
            for job in () if on_slurm else submitted:
                job.result()
        except submitit.core.utils.UncompletedJobError as error:  # A failed job's too.
            raise InputError(
                f"A job failed or was refused. See the lines above, and {path}/jobs."
            ) from error
        return submitted

    submitted, work = [], [stage for stage in stages if stage != "report"]
    if work:
        shards = [{"stages": work, "shard": (i, jobs), "hosts": hosts} for i in range(jobs)]
        submitted += submit([_Job(run, path, **arguments | s) for s in shards], minutes, options)
    if "report" in stages:
        after = {"dependency": f"afterany:{submitted[0].job_id.partition('_')[0]}"} if work else {}
        # Drawing needs one task and no GPU, and a short job leaves the queue sooner.
        options = {k: v for k, v in options.items() if not _TASK_OPTION.fullmatch(k)}
        modest = {k: v for k, v in options.items() if not _GPU_OPTION.fullmatch(k)}
        report = [_Job(run, path, **arguments | {"stages": ["report"]})]
        try:
            submitted += submit(report, min(minutes, _REPORT_MINUTES), modest | after)
        except InputError:
            if modest == options:
                raise
            # Some partitions take only jobs that ask for a GPU.
            submitted += submit(report, min(minutes, _REPORT_MINUTES), options | after)
    return [job.job_id for job in submitted]
