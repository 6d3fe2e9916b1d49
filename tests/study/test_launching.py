import os

import pytest
import submitit  # noqa: F401  Imported mid-test, its logging set-up closes pytest's stderr.

from tests import tiny


@pytest.mark.parametrize("only_gpu_jobs", [False, True])
def test_what_slurm_is_asked_for(command, tmp_path, monkeypatch, only_gpu_jobs):
    rule = 'grep -q gres "$1" || exit 1\n' * only_gpu_jobs
    for name in ("sbatch", "srun"):
        fake = tmp_path / name
        accept = f'cat "$1" >>{tmp_path}/asked\necho Submitted batch job $$\n'
        fake.write_text(f"#!/bin/sh\n{rule}{accept}")
        fake.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    options = [f"--sbatch={x}" for x in ("gres=gpu:1", "partition=long", "exclusive")]
    study = f"--workdir={tmp_path}/study", f"--settings={tiny.SETTING}", *tiny.flags()
    command("run", "--executor=slurm", *study, *options)
    work, report = (
        {line.removeprefix("#SBATCH --") for line in script.splitlines()}
        for script in (tmp_path / "asked").read_text().split("#!/bin/bash")[1:]
    )
    assert {"requeue", "exclusive", "gres=gpu:1", "time=1440", "signal=USR2@300"} <= work
    assert {"partition=long", "time=60"} <= report and ("gres=gpu:1" in report) == only_gpu_jobs
