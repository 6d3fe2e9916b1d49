import signal

import jax
import numpy as np
import pandas as pd
import pytest

import jepa_readability as jr
from jepa_readability.probes.attention import Fit
from tests import tiny

CONFIG = tiny.CONFIG | {"measure.probes": "small", "probe.steps": 450, "probe.seeds": (0, 1, 2)}


def study(folder, **changes):
    return jr.run(folder, settings=["raw"], config=CONFIG, overrides=changes, stages=["measure"])


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return study(tmp_path_factory.mktemp("unbroken"))


class Starts(list):
    events: dict  # What to do, once, as a stretch begins at a step.


@pytest.fixture
def starts(monkeypatch):
    """The step at which each stretch began."""
    seen, advance = Starts(), Fit.advance
    seen.events = {}

    def watched(fit, steps):
        seen.append(fit.step)
        seen.events.pop(fit.step, lambda: None)()
        advance(fit, steps)

    monkeypatch.setattr(Fit, "advance", watched)
    return seen


def interrupt(folder, starts, at, **changes):
    starts.events[at] = lambda: signal.raise_signal(signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt):
        study(folder, **changes)
    starts.clear()


@pytest.mark.parametrize(("at", "rest"), [(100, [200, 300, 400]), (400, [])])
@pytest.mark.slow
def test_a_signal_loses_no_step(unbroken, tmp_path, starts, at, rest):
    interrupt(tmp_path, starts, at)
    pd.testing.assert_frame_equal(study(tmp_path), unbroken, check_exact=True)
    assert starts == rest and not list(tmp_path.rglob("*.npz"))


@pytest.mark.slow
def test_a_crash_loses_only_the_steps_since_the_last_save(unbroken, tmp_path, starts):
    starts.events[300] = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        study(tmp_path, **{"record.save_seconds": 0})
    pd.testing.assert_frame_equal(study(tmp_path), unbroken, check_exact=True)
    assert starts == [0, 100, 200, 300, 300, 400]


@pytest.mark.slow
def test_it_goes_on_with_another_number_of_devices(unbroken, tmp_path, starts, monkeypatch):
    interrupt(tmp_path, starts, 100)
    monkeypatch.setattr(jax, "local_device_count", lambda: 2)
    np.testing.assert_allclose(study(tmp_path).score, unbroken.score, atol=1e-4)
    assert starts == [200, 300, 400]


@pytest.mark.parametrize("change", [{"probe.seeds": (3, 4, 5)}, {"world.face": 12.0}])
@pytest.mark.slow
def test_another_config_neither_takes_nor_spoils_the_fit(tmp_path, starts, change):
    interrupt(tmp_path, starts, 200)
    interrupt(tmp_path, starts, 0, **change)
    study(tmp_path)
    assert starts == [300, 400] and not list(tmp_path.rglob("*.npz"))


@pytest.mark.slow
def test_a_damaged_fit_is_named_and_kept(tmp_path, starts):
    interrupt(tmp_path, starts, 0)
    (file,) = tmp_path.rglob("*.npz")
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(jr.InputError, match=f"{file.name} is damaged. Delete it"):
        study(tmp_path)
    assert file.exists()
