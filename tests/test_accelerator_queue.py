import itertools
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from experiments import accelerator_queue
from experiments.accelerator_queue import Scale, Task, pack, tasks, unpack, work
from jepa_readability.training.run_folder import RunFolder

SAVING = """
import pathlib, signal, time
signal.signal(signal.SIGTERM, lambda *_: (pathlib.Path({saved!r}).touch(), exit(130)))
time.sleep(0 if pathlib.Path({saved!r}).exists() else 600)
"""


@pytest.fixture
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch")


@pytest.fixture
def task(scratch):
    def make(name, code="", **fields):
        write = f"open({str(scratch / name)!r}, 'w').write('result of {name}')"
        return Task(name, [["-c", code], ["-c", write]], **fields)

    return make


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_the_queue_stops_a_task_in_time_and_goes_on_from_it(tmp_path, scratch, task):
    out, committed = tmp_path / "out", tmp_path / "committed"
    committed.mkdir()
    (committed / "old").touch()
    slow = task("slow", SAVING.format(saved=str(tmp_path / "saved")))
    extra = task("extra", "exit('why')", optional=True)
    queue = [task("old", "exit(1)"), task("first"), extra, slow, task("last")]
    assert work(queue, scratch, [out, committed], 4)
    assert names(out) == {"first", "extra.log"}
    assert "why" in (out / "extra.log").read_text()

    queue[1] = task("first", "exit(1)")
    assert work(queue, scratch, [out, committed], 60)
    assert (out / "slow").exists() and (out / "last").read_text() == "result of last"


def test_what_cannot_resume_is_not_begun_without_the_time(tmp_path, scratch, task, monkeypatch):
    clock = itertools.chain([0], itertools.repeat(400))
    monkeypatch.setattr(accelerator_queue, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    queue = [task("short", needs=75), task("long", needs=1000)]
    assert work(queue, scratch, [tmp_path], 540) and names(tmp_path) == {"short"}
    assert work(queue, scratch, [tmp_path], 540) and names(tmp_path) == {"short", "long"}


def test_nothing_follows_a_failed_check(tmp_path, scratch, task):
    assert not work([task("check", "exit(1)"), task("study")], scratch, [tmp_path], 60)
    assert names(tmp_path) == {"check.log"}
    assert work([task("check")], scratch, [tmp_path], 60)
    assert names(tmp_path) == {"check"}


def test_a_call_writes_at_most_eight_files(tmp_path, scratch, task):
    queue = [task(f"result{number}") for number in range(10)]
    first, second = tmp_path / "first", tmp_path / "second"
    assert work(queue, scratch, [first], 60) and work(queue, scratch, [second, first], 60)
    assert len(names(first)) == 8 and names(second) == {"result8", "result9"}


def test_a_call_writes_the_checkpoints_of_one_study(tmp_path, scratch, task):
    queue = [task(name, runs=[scratch / name / f"seed{n}" for n in range(3)]) for name in "ab"]
    assert work(queue, scratch, [tmp_path], 60) and names(tmp_path) == {"a"}


def test_the_latest_checkpoint_outlasts_its_folder(tmp_path, scratch):
    run = RunFolder(scratch / "study/settings/wide/seed1")
    with run.locked():
        for step in (1, 2):
            run.save(step, {"weights": np.full(3, step)})
    (run.path.parent / "config.json").write_text("{}")
    pack(run.path, tmp_path)
    shutil.rmtree(scratch / "study")
    unpack(run.path, [scratch, tmp_path])
    assert run.steps() == [2] and run.restore(2)["weights"].tolist() == [2, 2, 2]
    assert (run.path.parent / "config.json").exists()


def test_training_comes_before_all_but_one_check_and_one_benchmark(scratch):
    order = [task.name.removeprefix("ijepa_shared_") for task in tasks(scratch, Scale())]
    assert order[:4] == [
        "check_training.json",
        "speed_ijepa.json",
        "default_step14500_seeds1-3-4.csv",
        "wider_step14500_seeds1-3-4.csv",
    ]
    assert [name for name in order[4:] if "_step" in name][:3] == [
        "default_step14500_seeds5-6-7.csv",
        "wider_step14500_seeds5-6-7.csv",
        "default_step24500_seeds1-3-4.csv",
    ]
