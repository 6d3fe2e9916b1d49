import json
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jepa_readability import InputError, InputWarning
from jepa_readability.audit import Monitor, audit, audit_sequences

RNG = np.random.default_rng(0)
Z, NOISE = RNG.normal(size=(2, 200, 32))
TOKENS, PLACES = RNG.normal(size=(40, 6, 32)), RNG.normal(size=(1, 6, 32))
ONLY_PLACES = PLACES + 0.01 * RNG.normal(size=TOKENS.shape)
MOVES = RNG.normal(size=(32, 10, 8))
WALK = MOVES.cumsum(1)


def watched(*updates, first=0):
    monitor = Monitor()
    for number, arrays in enumerate(updates):
        if isinstance(arrays, dict):
            monitor.update(first + 10 * number, **arrays)
        else:
            monitor.update(first + 10 * number, *arrays)
    return monitor


def test_the_figures_are_the_audit_s_and_any_logger_takes_them():
    query = Z + 2 * NOISE
    figures, whole = Monitor().update(0, query, 3 * Z), audit(query, 3 * Z)
    assert figures["audit/bits"] == pytest.approx(whole["bits"])
    assert figures["audit/spread"] == pytest.approx(3 * np.sqrt(Z.var(0).mean()))
    assert all(type(x) is float and np.isfinite(x) for x in figures.values())


def test_sequences_get_the_figures_of_their_audit():
    guess = WALK[:, :-1] + 0.5 * MOVES[:, 1:]
    arrays = {"latents": WALK, "predictions": guess, "other_actions": WALK[:, :-1]}
    monitor = Monitor()
    figures = monitor.update(0, **arrays)
    assert (figures["audit/skill"], figures["audit/action_ratio"]) == pytest.approx((0.75, 4))
    assert figures["audit/spread"] == pytest.approx(np.sqrt(WALK.var((0, 1)).mean()))
    assert monitor.verdict == audit_sequences(**arrays)["verdict"] == "informative"
    assert "use the action" in monitor.finding


def test_the_same_arrays_are_a_plateau_before_learning_and_a_collapse_after_it():
    stuck, learned = (ONLY_PLACES, TOKENS + PLACES), (TOKENS + PLACES, TOKENS + PLACES)
    monitor = watched(stuck, stuck, learned, stuck)
    assert monitor.history.verdict.tolist() == ["plateau", "plateau", "informative", "collapsed"]
    assert monitor.history.collapsed.tolist() == [0, 0, 0, 1] and monitor.collapse == ["category"]
    assert "at step 20" in monitor.finding and "first seen at step 30" in monitor.finding
    # Nothing shows that a run which is first seen late had not learned before.
    assert watched(stuck, first=500).verdict == "collapsed"


def test_collapsing_targets_end_a_plateau():
    monitor = watched((ONLY_PLACES, TOKENS + PLACES), (ONLY_PLACES, PLACES + TOKENS / 100))
    assert monitor.history.verdict.tolist() == ["plateau", "collapsed"]


@pytest.mark.parametrize(("mean", "verdict"), [(1, "collapsed"), (1 / 30, "undecided")])
def test_a_shrinking_spread_is_named_and_is_a_collapse_unless_the_mean_shrinks_too(mean, verdict):
    monitor = watched([1 + Z], [mean + Z / 30])
    assert monitor.verdict == verdict and "shrunk 30-fold since step 0" in monitor.finding
    assert ("with a shrinking spread" in repr(monitor).lower()) == (verdict == "undecided")
    assert ("may be under way" in monitor.finding) == (verdict == "undecided")
    assert monitor.history.shrinkage.tolist() == pytest.approx([1, 30])
    assert watched([mean + Z / 30]).verdict == "undecided"


def test_a_world_model_that_shrinks_is_copying_and_says_why():
    monitor = watched(*({"latents": x, "predictions": x[:, :-1]} for x in (WALK, WALK / 70)))
    assert monitor.verdict == "copying" and "shrunk 70-fold" in monitor.finding


@pytest.mark.parametrize(("gain", "verdict"), [(0.15, "collapsed"), (0.9, "informative")])
def test_a_world_model_left_with_one_direction_needs_a_high_skill(gain, verdict):
    def arrays(matrix):
        return {
            "latents": WALK @ matrix,
            "predictions": (WALK - (1 - gain) * MOVES)[:, 1:] @ matrix,
        }

    assert watched(arrays(np.eye(8)), arrays(np.ones((8, 8)))).verdict == verdict


@pytest.mark.parametrize(("rank", "verdict"), [(1, "collapsed"), (3, "informative")])
def test_a_pair_that_retrieves_may_have_a_low_rank_unless_it_has_fallen_far(rank, verdict):
    low = Z[:, :rank] @ NOISE[:rank] + NOISE[-1]
    assert watched((Z, Z), (low, low)).verdict == "collapsed"
    monitor = watched((low, low))
    assert monitor.verdict == verdict and "effective rank" in monitor.finding


def test_the_best_step_is_the_latest_with_the_most_bits_or_skill():
    pairs = [(Z + noise * NOISE, Z) for noise in (0, 3, 2, 2, 4, np.nan)]
    assert watched(*pairs).best_step == 30 and watched([Z], [Z]).best_step is None
    guesses = (WALK[:, :-1] + gain * MOVES[:, 1:] for gain in (0, 0.9, 0.5))
    assert watched(*({"latents": WALK, "predictions": x} for x in guesses)).best_step == 10


def test_a_flat_loss_is_not_taken_for_a_collapse():
    monitor = watched(*({"query": Z, "candidate": Z, "loss": x} for x in (3, 2, 1, 1.01, 1, 1)))
    assert monitor.verdict == "informative" and "flat since step 20" in monitor.finding
    falling = watched(*({"query": Z, "candidate": Z, "loss": x} for x in (30, 2, 1.5, 1.2, 1)))
    assert "flat" not in falling.finding


@pytest.mark.parametrize("name", ["query", "latents"])
def test_a_run_that_diverges_or_vanishes_is_named_and_not_stopped(name, tmp_path):
    monitor = watched({name: WALK}, {name: 0 * WALK}, {name: np.nan * WALK, "loss": np.nan})
    assert monitor.history.verdict.tolist() == ["undecided", "collapsed", "diverged"]
    assert "Diverged" in monitor.write(tmp_path / "page.html").read_text()


def test_arrays_and_numbers_may_come_from_any_framework():
    tensor = torch.tensor(Z, requires_grad=True)
    monitor = Monitor()
    monitor.update(torch.tensor(0), tensor.bfloat16(), tensor.bfloat16(), loss=tensor.sum() * 0)
    monitor.update(np.int32(1), jnp.array(Z), jnp.array(Z), loss=jnp.bfloat16(0.5))
    assert monitor.history.loss.tolist() == [0, 0.5]
    assert set(monitor.history.verdict) == {"informative"}


def test_a_history_survives_a_checkpoint():
    resumed = Monitor()
    resumed.load_state_dict(json.loads(json.dumps(watched([1 + Z]).state_dict())))
    resumed.update(10, 1 + Z / 30)
    assert resumed.history.equals(watched([1 + Z], [1 + Z / 30]).history)


def test_the_page_has_the_finding_and_shows_a_title_as_text(tmp_path):
    monitor = watched((Z, Z), (1 + NOISE / 500, 1 + Z / 500))
    page = monitor.write(tmp_path / "run.html", title="<b>").read_text()
    assert monitor.finding in page and "monitor: &lt;b&gt;" in page
    assert (tmp_path / "run_files/figures/history.pdf").exists()


@pytest.mark.parametrize(
    ("step", "arrays", "message"),
    [
        (0, {"query": Z}, "doesn't come after"),
        (1.5, {"query": Z}, "whole number"),
        (Z, {}, "step must be one number"),
        (1, {}, "Give a query"),
        (1, {"query": Z, "candidate": Z}, "watched one matrix, and now gets a pair"),
        (1, {"latents": WALK}, "watched one matrix, and now gets sequences"),
        (1, {"query": WALK, "predictions": WALK[:, 1:]}, "given as `latents`"),
        (1, {"query": Z, "loss": Z[0]}, "loss must be one number"),
    ],
)
def test_a_mistake_is_refused_and_leaves_the_history_as_it_was(step, arrays, message):
    monitor = watched([Z])
    with pytest.raises(InputError, match=message):
        monitor.update(step, **arrays)
    assert len(monitor.history) == 1


def test_it_starts_no_accelerator_and_leaves_threads_and_random_state_alone(tmp_path):
    code = f"""
import os, random
import numpy as np, threadpoolctl, torch
x = torch.randn(2, 6000, 256)
def state():
    threads = torch.get_num_threads(), {{k: v for k, v in os.environ.items() if "THREADS" in k}}
    numbers = np.random.get_state()[1].tolist(), np.random.get_state()[2]
    return threads, random.getstate(), numbers, torch.get_rng_state().tolist()
def pools():
    return {{p["filepath"]: p["num_threads"] for p in threadpoolctl.threadpool_info()}}
before, threads = state(), pools()
from jepa_readability.audit import Monitor
monitor = Monitor()
monitor.update(0, x[0] + x[1], x[1])
monitor.write("{tmp_path}/page.html")
Monitor().update(0, latents=x[0].reshape(100, 60, -1), predictions=x[1].reshape(100, 60, -1)[:, 1:])
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
assert state() == before and threads.items() <= pools().items()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_latents_that_close_on_their_mean_have_collapsed():
    assert watched({"latents": WALK}, {"latents": 1 + MOVES / 1e3}).collapse == ["complete"]


def test_a_collapsed_checkpoint_is_never_the_best():
    monitor = watched((Z, NOISE), (Z, Z + NOISE), (1 + Z / 1e4,) * 2)
    assert monitor.history.bits.is_monotonic_increasing and monitor.verdict == "collapsed"
    assert monitor.best_step == monitor.history.index[1]


def test_a_loss_that_is_no_longer_finite_is_not_flat():
    monitor = Monitor()
    for step, loss in enumerate([1, 1, 1, 1, np.nan]):
        monitor.update(step, Z, Z, loss=loss)
        assert ("flat" in monitor.finding) == (step == 3)


def test_a_loss_that_is_not_finite_is_named_until_it_recovers():
    monitor = Monitor()
    for step, loss in enumerate([np.nan, 1, np.inf, np.nan]):
        monitor.update(step, Z, Z, loss=loss)
        assert ("NaN" in monitor.finding) == (step != 1)
    resumed = Monitor()
    resumed.load_state_dict(json.loads(json.dumps(monitor.state_dict(), allow_nan=False)))
    assert "NaN or infinite since step 2" in resumed.finding


@pytest.mark.parametrize("rows", [1, 3, 15, 16, 63])
@pytest.mark.parametrize(("last", "verdict"), [(Z, "informative"), (1 + Z / 1e4, "collapsed")])
def test_a_short_last_batch_leaves_the_verdict_as_it_was(rows, last, verdict):
    monitor = watched((1 + Z, 1 + Z), (last, last))
    with pytest.warns(InputWarning, match=f"skips step 20, whose {rows} examples"):
        assert monitor.update(20, last[:rows], last[:rows]) == {}
    assert monitor.verdict == verdict and 20 not in monitor.history.index


@pytest.mark.parametrize(("before", "rows"), [(200, 64), (40, 20)])
def test_a_smaller_batch_that_is_large_enough_is_judged(before, rows):
    assert watched([1 + Z[:before]], [1 + Z[:rows] / 1e4]).verdict == "collapsed"


def test_a_run_whose_batches_are_all_short_is_still_watched():
    assert watched([WALK[:8]], [0 * WALK[:8]]).verdict == "collapsed"


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_two_views_in_one_argument_are_not_read_as_two_instances(convert):
    with pytest.raises(InputError, match="two views as two arguments"):
        Monitor().update(0, (convert(Z), convert(np.ones_like(Z))))
