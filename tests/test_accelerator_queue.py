from experiments.accelerator_queue import Task, tasks, work

SAVING = """
import pathlib, signal, time
signal.signal(signal.SIGTERM, lambda *_: (pathlib.Path({saved!r}).touch(), exit(130)))
time.sleep(0 if pathlib.Path({saved!r}).exists() else 600)
"""


def task(name, code="", optional=False):
    return Task(name, ["-c", code], lambda: f"result of {name}", optional)


def test_the_queue_stops_a_task_in_time_and_goes_on_from_it(tmp_path):
    out, committed = tmp_path / "out", tmp_path / "committed"
    committed.mkdir()
    (committed / "old").touch()
    slow = task("slow", SAVING.format(saved=str(tmp_path / "saved")))
    queue = [task("old", "exit(1)"), task("first"), task("extra", "exit('why')", True), slow]
    assert work([*queue, task("last")], out, 4, [committed])
    assert {path.name for path in out.iterdir()} == {"first", "extra.log"}
    assert "why" in (out / "extra.log").read_text()

    queue[1] = task("first", "exit(1)")
    assert work([*queue, task("last")], out, 60, [committed])
    assert (out / "slow").exists() and (out / "last").read_text() == "result of last"


def test_nothing_follows_a_failed_check(tmp_path):
    assert not work([task("check", "exit(1)"), task("study")], tmp_path, 60)
    assert [path.name for path in tmp_path.iterdir()] == ["check.log"]
    assert work([task("check")], tmp_path, 60)
    assert [path.name for path in tmp_path.iterdir()] == ["check"]


def test_both_widths_and_all_seeds_reach_a_step_before_any_goes_on(tmp_path):
    names = [task.name for task in tasks(tmp_path, rehearse=False)]
    assert names[0] == "check.json" and all(name.startswith("speed") for name in names[1:4])
    assert [name.removeprefix("ijepa_shared_") for name in names[4:9]] == [
        "default_step14500_seeds1-3-4.csv",
        "wider_step14500_seeds1-3-4.csv",
        "default_step14500_seeds5-6-7.csv",
        "wider_step14500_seeds5-6-7.csv",
        "default_step24500_seeds1-3-4.csv",
    ]
