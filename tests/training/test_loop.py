import dataclasses
import itertools
import os
import resource
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jepa_readability import InputError
from jepa_readability.training import loop
from jepa_readability.training.loop import Callback, Recording, train
from jepa_readability.training.run_folder import RunFolder
from jepa_readability.training.stack import Stack
from tests import toy

TRAINER = toy.trainer()
EVERY_STEP = Recording(log_every=1)


def runs_in(folder, seeds=(1, 2)):
    return {seed: RunFolder(folder / str(seed)) for seed in seeds}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    runs = runs_in(tmp_path_factory.mktemp("unbroken"))
    train(TRAINER, runs, recording=EVERY_STEP)
    return runs


def assert_finishes_as(unbroken, runs):
    train(TRAINER, runs, recording=EVERY_STEP)
    for seed, expected in unbroken.items():
        assert runs[seed].metrics() == expected.metrics()
        jax.tree.map(np.testing.assert_array_equal, runs[seed].restore(20), expected.restore(20))


def test_seeds_resume_from_different_steps_and_in_several_waves(unbroken, tmp_path):
    train(TRAINER, runs_in(tmp_path, [2]), stop_at=7, recording=EVERY_STEP)
    assert [row["step"] for row in unbroken[1].metrics()] == list(range(1, 21))
    assert_finishes_as(unbroken, runs_in(tmp_path, [3, 4, 5, 1, 2]))


class Marked(toy.Padded):
    """Its loss shows which bucket was taken, as rounding would."""

    def __call__(self, batch, target):
        return super().__call__(batch, target) * len(batch)


@pytest.mark.parametrize("ahead", [(20, 20, 7), (3, 11, 20), (9, 0, 9)])
def test_seeds_that_share_a_device_resume_bit_for_bit(tmp_path, monkeypatch, ahead):
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    trainer = dataclasses.replace(toy.trainer(seeds_per_device=3), objective=Marked())
    whole, broken = (runs_in(tmp_path / name, [1, 2, 3]) for name in ("whole", "broken"))
    train(trainer, whole, keep=ahead, recording=EVERY_STEP)
    for (seed, run), step in zip(broken.items(), ahead, strict=True):
        run.path.mkdir(parents=True)
        run.save(step, whole[seed].restore(step))
        run.log([row for row in whole[seed].metrics() if row["step"] <= step])
    train(trainer, broken, recording=EVERY_STEP)
    for seed, run in broken.items():
        assert run.metrics() == whole[seed].metrics()
        jax.tree.map(np.testing.assert_array_equal, run.restore(20), whole[seed].restore(20))


def test_the_layout_does_not_follow_the_seeds_that_are_left(tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "local_device_count", lambda: 2)
    train(TRAINER, runs_in(tmp_path, [1, 2]))
    layouts, load = [], Stack.load
    monkeypatch.setattr(Stack, "load", lambda *a: layouts.append(a[0].layout) or load(*a))
    train(TRAINER, runs_in(tmp_path, [1, 2, 3]))
    assert layouts == [(2, 1, 1)]


@pytest.mark.parametrize(("seconds", "longest"), [(0.001, 19), (100, 1)])
def test_a_dispatch_is_bounded_by_time(tmp_path, monkeypatch, seconds, longest):
    clock, counts = itertools.count(0, seconds), []
    monkeypatch.setattr(loop, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    trainer = toy.trainer(steps_per_dispatch=250)
    advance = Stack.advance
    monkeypatch.setattr(Stack, "advance", lambda *a: counts.append(a[1].max()) or advance(*a))
    train(trainer, runs_in(tmp_path, [1]), recording=Recording(save_seconds=10**6))
    assert (max(counts), sum(counts)) == (longest, 20)


def test_only_kept_steps_and_the_latest_two_stay(tmp_path):
    train(TRAINER, runs := runs_in(tmp_path, [1]), keep=[0, 6], recording=Recording(save_seconds=0))
    assert runs[1].steps() == [0, 6, 18, 20]


def signal_at(step, number):
    def measure(state):
        if state.step == step and state.seed == 1:
            os.kill(os.getpid(), number)
        return {}

    return [Callback(step, measure)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(unbroken, tmp_path, number, request):
    # A shell's background job starts with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    runs = runs_in(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        train(TRAINER, runs, callbacks=signal_at(8, number), recording=EVERY_STEP)
    assert runs[1].steps() == runs[2].steps() == [12]
    assert_finishes_as(unbroken, runs)


def test_a_schedulers_handler_runs_after_the_save(tmp_path):
    runs, seen = runs_in(tmp_path), []
    previous = signal.signal(signal.SIGUSR2, lambda *_: seen.append(runs[1].steps()))
    train(TRAINER, runs, callbacks=signal_at(8, signal.SIGUSR2))
    signal.signal(signal.SIGUSR2, previous)
    assert seen == [[12]] and runs[1].steps() == [12, 20]


def test_what_a_crash_leaves_is_cleared(unbroken, tmp_path):
    train(TRAINER, runs := runs_in(tmp_path), stop_at=8, recording=EVERY_STEP)
    (runs[1].path / "checkpoints/20.orbax-checkpoint-tmp").mkdir()
    with (runs[1].path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "loss": 1.0}\n{"step": 10, "lo')
    assert_finishes_as(unbroken, runs)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_failed_write_leaves_the_last_good_state(unbroken, tmp_path):
    train(TRAINER, runs := runs_in(tmp_path), stop_at=8, recording=EVERY_STEP)
    state, limits = runs[1].restore(8), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            runs[1].save(12, state | {"ballast": np.random.default_rng(0).random(10**5)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert runs[1].steps() == [8]
    assert_finishes_as(unbroken, runs)


@pytest.mark.parametrize("damage", [lambda data: data[:10], lambda data: data[:-9] + b"x" * 9])
def test_a_damaged_checkpoint_is_reported(tmp_path, damage):
    train(TRAINER, runs := runs_in(tmp_path), stop_at=8)
    for path in runs[2].path.glob("checkpoints/8/**/d/*"):
        path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=r"checkpoints/8 is damaged"):
        train(TRAINER, runs)
    assert runs[2].steps() == [8]


def test_a_run_has_one_trainer_at_a_time(tmp_path):
    runs = runs_in(tmp_path)
    with runs[2].locked():
        assert [run.state() for run in runs.values()] == ["waiting", "running"]
        with pytest.raises(InputError, match="Another process"):
            train(TRAINER, runs)
    train(TRAINER, runs)
    assert runs[2].steps() == [20]


def test_a_seed_that_goes_nan_fails_alone(unbroken, tmp_path):
    poison = TRAINER.batch(np.int32(3), 9)[0, 0]

    def batch(key):
        x = toy.normal_batch(key)
        return jnp.where(jnp.abs(x[0, 0] - poison) < 1e-6, jnp.nan, x)

    train(toy.trainer(batch), runs := runs_in(tmp_path, [3, 1]), recording=EVERY_STEP)
    assert (runs[3].failed_at(), runs[3].steps(), len(runs[3].metrics())) == (10, [], 9)
    assert runs[1].metrics()[-1]["loss"] == pytest.approx(unbroken[1].metrics()[-1]["loss"])


def test_tensorboard_gets_the_losses(tmp_path):
    train(TRAINER, runs := runs_in(tmp_path, [1]), recording=Recording(tensorboard=True))
    (events,) = runs[1].path.glob("tensorboard/*")
    assert all(np.float32(r["loss"]).tobytes() in events.read_bytes() for r in runs[1].metrics())
