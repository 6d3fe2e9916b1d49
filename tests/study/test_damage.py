"""Kills, cut files, full disks, and folders that can't be written or locked."""

import errno
import fcntl
import os
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest

from jepa_readability import InputError
from jepa_readability.cli.main import main
from jepa_readability.report import drawing
from jepa_readability.study import run as running
from jepa_readability.study.status import status
from jepa_readability.training.loop import Recording, train
from jepa_readability.training.run_folder import RunFolder
from tests import tiny, toy
from tests.study.stored import HOME, contents

TRAINER = toy.trainer()


def cut(path, rows, more=0):
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[:rows]) + lines[rows][:more])


@pytest.mark.parametrize("more", [0, 15])
def test_truncated_metrics_get_a_warning(graph, no_figures, capsys, more):
    main(["status", str(graph)])
    assert not capsys.readouterr().err
    cut(graph / "settings/baseline/seed1/metrics.jsonl", 2, more)
    warning = "seed1/metrics.jsonl is truncated"
    for name in ("status", "report"):
        main([name, str(graph)])
        assert warning in capsys.readouterr().err
    assert warning in (graph / "report.html").read_text()


def states_left_by_kills(folder, monkeypatch, work):
    """Copies of `folder` as it was on either side of each change that `work` made to it."""
    copies, copying = [], []

    def copy():
        if folder.exists() and not copying:
            copying.append(True)
            copies.append(shutil.copytree(folder, folder.with_name(f"killed{len(copies)}")))
            copying.clear()

    def watched(change):
        def wrapper(*arguments, **keywords):
            copy()
            result = change(*arguments, **keywords)
            copy()
            return result

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("replace", "rename"):
            patch.setattr(Path, name, watched(getattr(Path, name)))
        patch.setattr(RunFolder, "log", watched(RunFolder.log))
        work(folder)
    assert len(copies) > 10
    return copies


def test_training_goes_on_after_a_kill_between_any_two_writes(tmp_path, monkeypatch):
    def work(path):
        train(TRAINER, {1: RunFolder(path)}, 12, recording=Recording(3, save_seconds=0))

    unbroken = RunFolder(tmp_path / "run")
    for path in states_left_by_kills(unbroken.path, monkeypatch, work):
        run = RunFolder(path)
        if 12 not in run.steps():
            with (path / "metrics.jsonl").open("a") as file:
                file.write('{"step": 1')
        work(path)
        assert run.metrics() == unbroken.metrics()
        np.testing.assert_equal(run.restore(12), unbroken.restore(12))


def test_a_half_made_folder_is_finished(tmp_path, monkeypatch):
    sweep, _ = running.prepare(None, [tiny.SETTING], [1], overrides=tiny.CONFIG)

    def work(path):
        return status(running.register(path, sweep, True).path).to_dict()

    for path in states_left_by_kills(tmp_path / "study", monkeypatch, work):
        assert work(path) == work(tmp_path / "study")


def test_a_truncated_file_of_examples_costs_only_its_pictures(study, no_figures, capsys):
    (study / "examples.npz").write_bytes((study / "examples.npz").read_bytes()[:5000])
    main(["report", str(study)])
    assert "examples.npz is damaged" in capsys.readouterr().err
    page = (study / "report.html").read_text()
    assert "Final scores" in page and "How views are built" not in page


@pytest.mark.parametrize("damage", ["[]", "{}", '[{"step": 20}]'])
def test_a_measurement_without_its_rows_is_named(study, refusal, damage):
    (study / HOME / "seed1/measurements/step20-ema-linear-spots30.json").write_text(damage)
    assert "linear-spots30.json is damaged" in refusal("report", study)


def test_a_full_disk_names_the_figure_and_keeps_the_old_one(tmp_path):
    figure, (ax,) = drawing.panels(1, size=(0.8, 0.8))
    ax.plot(np.random.default_rng(0).random((2, 1500)))
    files = {}
    drawing.embed(drawing.Plot("plot", "", "", figure), files)
    drawing.write_beside(tmp_path, files)
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    png, pdf = (len(before[tmp_path / f"plot.{kind}"]) for kind in ("png", "pdf"))
    assert 2 * png < pdf
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 * png, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large.*/plot\.pdf"):
            drawing.write_beside(tmp_path, files)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path)[tmp_path / "plot.pdf"] == before[tmp_path / "plot.pdf"]


def test_a_full_disk_is_found_before_orbax_s_threads_meet_it(tmp_path, caplog, capfd):
    run, limits = RunFolder(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            run.save(1, {"weights": np.random.default_rng(0).random(10**5)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Traceback" not in caplog.text + capfd.readouterr().err and run.steps() == []


def test_status_needs_no_right_to_write(study, monkeypatch):
    done, busy = (RunFolder(study / HOME / name) for name in ("seed1", "seed2"))
    with done.locked():
        pass
    (done.path / "lock").touch()
    real = os.open

    def read_only(path, flags, *more, **keywords):
        if flags & (os.O_WRONLY | os.O_RDWR):
            raise OSError(errno.EROFS, "Read-only file system", str(path))
        return real(path, flags, *more, **keywords)

    with busy.locked(), monkeypatch.context() as patch:
        patch.setattr(os, "open", read_only)
        assert list(status(study).training[:2]) == ["stopped", "running"]


@pytest.mark.filterwarnings("ignore:.*flock")
def test_without_flock_a_dead_job_s_lock_has_a_way_on(tmp_path, monkeypatch):
    def no_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", no_flock)
    run = RunFolder(tmp_path)
    (tmp_path / "lock").write_text("4242\nanother-host\n")
    assert run.state() == "running"
    with pytest.raises(InputError, match=f"Another process is training .* delete {tmp_path}/lock"):
        train(TRAINER, {1: run})
    (tmp_path / "lock").unlink()
    train(TRAINER, {1: run})
    assert run.state() == "stopped" and run.steps() == [20]
