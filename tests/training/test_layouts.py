"""One seed trains alike on any number of devices and hosts."""

import dataclasses
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import jepa_readability
from jepa_readability.runtime.devices import Share, across_devices
from jepa_readability.study.sweep import make_sweep
from jepa_readability.training.loop import Recording, train
from jepa_readability.training.run_folder import RunFolder
from jepa_readability.training.stack import Stack
from jepa_readability.training.trainer import Layout
from tests import tiny, toy

SETTINGS = ("ijepa_shared_default", "simclr_shared", "lejepa_shared", "dino_shared")
CONFIG = {k: v for k, v in tiny.CONFIG.items() if k.startswith(("encoder", "plan", "record"))}
CONFIG |= {"train.batch": 8, "train.steps": 6, "audit.every": 0}
SPRITES = f"{Path(__file__).parents[2]}/examples/sprites.py:Sprites"
EVERY_STEP = Recording(log_every=1)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Stored images, whose batches compile far sooner than showers."""
    path, rng = tmp_path_factory.mktemp("images") / "images.npz", np.random.default_rng(0)
    np.savez(
        path, images=rng.random((90, 16, 16)) + rng.normal(size=(90, 1, 1)), kind=np.arange(90) % 3
    )
    return str(path)


def trainer_of(setting, data, **changes):
    keys = CONFIG | ({"data.path": data} if data else {}) | changes
    return make_sweep("quick", [setting], overrides=keys).settings[0].trainer


def trained(trainer, folder, devices, stop_at=None):
    plan = dataclasses.replace(trainer.plan, devices_per_seed=devices)
    trainer, run = dataclasses.replace(trainer, plan=plan), RunFolder(folder)
    assert trainer.layout(1) == (1, 1, devices)
    train(trainer, {1: run}, stop_at, recording=EVERY_STEP)
    return run


def assert_alike(run, expected):
    for row, wanted in zip(run.metrics(), expected.metrics(), strict=True):
        assert row == pytest.approx(wanted, rel=2e-3)
    # Batch norm cancels the encoder's last bias, which Adam then moves by rounding noise.
    ours, theirs = (r.restore(6).get("variables") for r in (run, expected))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 2e-3, 1e-3), ours, theirs)


@pytest.fixture(scope="module")
def whole(tmp_path_factory, images):
    """Each setting on one device, with no microbatches."""
    home, plan = tmp_path_factory.mktemp("whole"), {"plan.microbatch": 0}
    return {s: trained(trainer_of(s, images, **plan), home / s, 1) for s in SETTINGS}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.slow
def test_a_run_moves_from_four_devices_to_two(whole, images, tmp_path, setting):
    # Shares of two examples go whole, and shares of four in microbatches.
    trained(trainer_of(setting, images), tmp_path, 4, stop_at=3)
    assert_alike(trained(trainer_of(setting, images), tmp_path, 2), whole[setting])


@pytest.mark.parametrize(
    "setting", ["simclr_shared", "lejepa_shared", "byol_shared", "mae_singleview"]
)
def test_shares_give_the_whole_batchs_gradient(images, setting):
    """Adam would hide a gradient that is wrong by a factor."""
    trainer = trainer_of(setting, images, **{"plan.microbatch": 0})
    state, batch = jax.device_get((trainer.init(1), jax.jit(trainer.batch)(1, 0)))

    def moment(shards):
        after, _ = trainer.update(state, batch, share=Share(shards))
        return jax.flatten_util.ravel_pytree(after.opt_state["adam"].mu)[0]

    expected = jax.jit(moment, static_argnums=0)(1)
    for found in across_devices(lambda _: moment(2))(np.zeros(4)):
        assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("source", ["showers", "stored", "simulator"])
def test_each_device_makes_only_its_share_of_the_same_batch(images, source):
    trainer = {
        "showers": lambda: trainer_of("ijepa_shared_mixed", None),
        "stored": lambda: trainer_of("simclr_shared", images, **{"data.match": "kind"}),
        "simulator": lambda: trainer_of("simclr_shared", SPRITES),
    }[source]()

    def own(seed):
        share = Share(4)
        return share.own(trainer.batch(seed, 5, lambda key: trainer.source(key, share=share)))

    lowered = across_devices(own).lower(np.ones(4, np.int32))
    assert "all_gather" not in lowered.as_text()
    shares = jax.tree.map(np.concatenate, jax.device_get(across_devices(own)(np.ones(4, np.int32))))
    expected = jax.jit(trainer.batch)(1, 5)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), shares, expected)


class Mixing(toy.Toy):
    microbatching = "mean"

    def prepare(self, key, data):
        return data + data[::-1] * data.std(0)


def test_a_users_prepare_sees_the_whole_batch(tmp_path):
    def batch(key, share=Share()):  # noqa: B008
        return share.whole(share.own(toy.normal_batch(key)))

    trainer = dataclasses.replace(toy.trainer(batch), objective=Mixing())
    one, four = (trained(trainer, tmp_path / str(n), n).metrics() for n in (1, 4))
    np.testing.assert_allclose(*([row["loss"] for row in rows] for rows in (one, four)), rtol=1e-5)


@pytest.mark.parametrize(
    ("seeds", "layout"), [(1, (1, 1, 4)), (2, (2, 1, 2)), (4, (4, 1, 1)), (6, (2, 1, 2))]
)
def test_spare_devices_split_the_batch(seeds, layout):
    assert dataclasses.replace(toy.trainer(), objective=Mixing()).layout(seeds) == layout


@pytest.mark.slow
def test_streamed_images_are_read_ahead_and_train_as_resident_ones(images, tmp_path, monkeypatch):
    def losses(folder, trainer, stops):
        runs = {seed: RunFolder(tmp_path / folder / str(seed)) for seed in (1, 2, 3, 4)}
        for stop in stops:
            train(trainer, runs, stop, recording=EVERY_STEP)
        return [[row["loss"] for row in run.metrics()] for run in runs.values()]

    plan = {"plan.steps_per_dispatch": 4, "plan.seeds_per_device": 2, "data.match": "kind"}
    resident = trainer_of("simclr_shared", images, **plan)
    expected = losses("resident", resident, [6])
    # Windows of four steps, in two groups of two devices that each hold two seeds.
    streamed = trainer_of("simclr_shared", images, **plan, **{"plan.resident_mb": 0})
    streamed = dataclasses.replace(streamed, plan=resident.plan)
    monkeypatch.setattr(type(streamed), "layout", lambda *_: Layout(2, 2, 2))
    np.testing.assert_allclose(losses("streamed", streamed, [3, 6]), expected, rtol=1e-3)

    stack = Stack(streamed, Layout(2, 2, 2)).load([jax.device_get(streamed.init(1))])
    assert not re.search(r"custom_call_target=\S*callback", stack.compiled.as_text())
    stack.advance([1])
    assert stack.reach(1) == 4 and list(stack._prefetcher._windows) == [0, 1]


@pytest.fixture
def hosts(tmp_path, images):
    """Starts one command as two processes of two devices each."""
    started = []

    def start(*flags, second=(), **changes):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = [
            sys.executable,
            "-m",
            "jepa_readability",
            "run",
            "--seeds=1",
            "--preset=quick",
            *flags,
        ]
        changes |= {"data.path": images}
        command += [f"--config.{key}={value}" for key, value in (CONFIG | changes).items()]
        for i in (0, 1):
            # The second host's folder shows whether it writes.
            own = [f"--hosts={i}/2@127.0.0.1:{port}", f"--workdir={tmp_path / str(i)}"]
            with (tmp_path / f"{i}.log").open("w") as log:
                process = subprocess.Popen(
                    [*command, *own, *(second if i else ())],
                    env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"},
                    stdout=log,
                    stderr=log,
                )
            started.append(process)
        return started[-2:]

    yield start
    for process in started:
        process.kill()


def endings(processes, tmp_path):
    """Each one's status and output."""
    codes = [process.wait(240) for process in processes]
    return codes, [(tmp_path / f"{i}.log").read_text() for i in (0, 1)]


@pytest.mark.slow
def test_two_hosts_train_as_one_device_does(whole, hosts, tmp_path):
    flags = f"--settings={','.join(SETTINGS)}", "--stages=train"
    codes, logs = endings(hosts(*flags, **{"plan.resident_mb": 0}), tmp_path)
    assert codes == [0, 0], logs
    assert not (tmp_path / "1").exists()
    for setting in SETTINGS:
        assert_alike(RunFolder(tmp_path / "0/settings" / setting / "seed1"), whole[setting])


@pytest.mark.slow
def test_hosts_with_different_configs_both_stop(hosts, tmp_path):
    flags = f"--settings={SETTINGS[1]}", "--stages=train"
    codes, logs = endings(hosts(*flags, second=["--config.train.steps=7"]), tmp_path)
    assert codes == [1, 1], logs
    assert all(f"Hosts 0 and 1 differ on {SETTINGS[1]}" in log for log in logs), logs


@pytest.mark.slow
def test_a_stopped_host_ends_the_other_and_the_run_resumes_bit_for_bit(hosts, tmp_path):
    flags, last = [f"--settings={SETTINGS[1]}"], 80
    changes = {
        "train.steps": last,
        "record.save_seconds": 0,
        "measure.references": "raw",
        "probe.events": 120,
    }
    path = f"settings/{SETTINGS[1]}/seed1"
    run = RunFolder(tmp_path / "0" / path)
    # If the survivor waits in a collective that notices nothing, JAX's heartbeat ends it.
    lost = "Another host has stopped|another task died"
    for victim, number, said in (
        (1, signal.SIGKILL, lost),
        (0, signal.SIGKILL, lost),
        (1, signal.SIGTERM, "Interrupted"),
    ):
        before, processes = run.steps(), hosts(*flags, **changes)
        while run.steps() == before and processes[0].poll() is None:
            time.sleep(0.05)
        processes[victim].send_signal(number)
        assert processes[1 - victim].wait(120)
        assert re.search(said, endings(processes, tmp_path)[1][1 - victim])
    assert max(run.steps()) < last
    codes, logs = endings(hosts(*flags, **changes), tmp_path)
    assert codes == [0, 0] and "Report:" in logs[0] and "Report:" not in logs[1], logs

    resumed = RunFolder((tmp_path / "0").rename(tmp_path / "resumed") / path)
    assert endings(hosts(*flags, "--stages=train", **changes), tmp_path)[0] == [0, 0]
    assert resumed.metrics() == run.metrics()
    np.testing.assert_equal(resumed.restore(last), run.restore(last))


@pytest.mark.parametrize("text", ["2/2@here:1", "0/2", "yes"])
def test_a_mistyped_list_of_hosts_is_refused(tmp_path, text):
    with pytest.raises(jepa_readability.InputError, match="`hosts` must be"):
        jepa_readability.run(tmp_path, hosts=text)
