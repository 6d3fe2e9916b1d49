import json
import runpy

import numpy as np
import pytest

import jepa_readability as jr
from jepa_readability import InputError
from jepa_readability.audit import audit_sequences, describe
from tests.study.stored import TESTS

RNG = np.random.default_rng(0)
MOVES = RNG.normal(size=(200, 10, 16))
WALKS = MOVES.cumsum(1)
LAST = WALKS[:, :-1]


def test_skill_and_the_ratio_of_actions_are_their_closed_forms():
    # Knowing half of a move leaves a quarter of its square. Another's half adds a quarter.
    own, other = (LAST + x[:, 1:] / 2 for x in (MOVES, np.roll(MOVES, 1, 0)))
    found = audit_sequences(WALKS, own, other)
    assert found["skill"] == pytest.approx(0.75)
    assert found["action_ratio_low"] < 1.25 / 0.25 < found["action_ratio_high"]
    assert found["within_share"] == pytest.approx(WALKS.var(1).mean() / WALKS.var((0, 1)).mean())
    assert (found["verdict"], found["uses_actions"]) == ("informative", True)
    assert audit_sequences(WALKS, own, own)["uses_actions"] is False


@pytest.mark.parametrize(
    ("latents", "kinds"),
    [
        (MOVES[:, :1] + 1e-3 * MOVES, ["instance"]),
        (MOVES[:, :1].repeat(10, 1), ["instance"]),
        (MOVES[:1] + 1e-3 * MOVES, ["category"]),
        (np.full_like(MOVES, 0.1), ["complete"]),
        (WALKS, []),
    ],
)
def test_each_kind_of_collapse(latents, kinds):
    for predictions in (None, latents[:, :-1]):
        found = audit_sequences(latents, predictions)
        assert found["collapse"] == kinds and describe(
            json.loads(json.dumps(found, allow_nan=False))
        )
        assert found["verdict"] == (
            "collapsed" if kinds else "undecided" if predictions is None else "copying"
        )


def test_slow_latents_that_are_predicted_well_have_not_collapsed():
    slow = 30 * MOVES[:, :1] + WALKS
    assert audit_sequences(slow, slow[:, 1:] + 0.1)["verdict"] == "informative"
    assert "control is as slow" in audit_sequences(slow, control=slow)["warnings"][0]


def test_padding_has_no_effect():
    own = LAST + MOVES[:, 1:] * RNG.random((200, 9, 1))
    mask = np.broadcast_to(np.arange(10) < 6, (200, 10))
    found = audit_sequences(np.where(mask[..., None], WALKS, np.nan), own, mask=mask)
    expected = audit_sequences(WALKS[:, :6], own[:, :5])
    for key in ("skill", "skill_low", "within_share", "step_share"):
        assert found[key] == pytest.approx(expected[key])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"latents": WALKS[0]}, "episodes, steps, width"),
        ({"latents": WALKS[:3]}, "Only 3 episodes"),
        ({"predictions": WALKS}, "each step but the first"),
        ({"predictions": LAST * np.nan}, "Episode 0 of predictions"),
        ({"other_actions": LAST}, "Give those too"),
        ({"mask": np.ones(10)}, "mask has the shape"),
    ],
)
def test_a_mistake_is_named(arguments, cause):
    with pytest.raises(jr.InputError, match=cause):
        audit_sequences(**{"latents": WALKS} | arguments)


def test_the_command_fails_on_copying(tmp_path, command, refusal):
    np.savez(file := tmp_path / "a.npz", latents=WALKS, predictions=LAST, good=WALKS[:, 1:] + 0.1)
    words = "audit", file, "--sequence", "--fail_on_collapse"
    assert json.loads(command(*words, "--predictions=good", "--json"))["verdict"] == "informative"
    with pytest.raises(SystemExit, match="3"):
        command(*words)
    assert "no use for --label" in refusal(*words, "--label=good")
    assert "needs --sequence" in refusal("audit", file, "--predictions=good")


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_five_trained_world_models_get_their_verdicts(seed):
    example = runpy.run_path(str(TESTS.parent / "examples/world_model.py"))
    found = [example["trained_and_audited"](kind, seed) for kind in example["KINDS"]]
    assert [x["verdict"] for x in found] == [
        "informative",
        "collapsed",
        "copying",
        "copying",
        "informative",
    ]
    assert found[1]["collapse"] == ["instance"] and found[0]["uses_actions"]
    assert not found[4]["uses_actions"]


@pytest.mark.parametrize("background", [0, 1])
def test_a_mean_beats_copying_on_noise_and_is_no_skill(background):
    latents = MOVES + background * MOVES[::-1, :1]
    so_far = latents.cumsum(1)[:, :-1] / np.arange(1, 10)[:, None]
    found = audit_sequences(latents, background * so_far)
    # The error of a mean of t steps is 1 + 1/t, and that of copying is 2.
    expected = 1 - (1 + background * np.mean(1 / np.arange(1, 10))) / 2
    assert found["skill"] == pytest.approx(expected, abs=0.02)
    assert found["verdict"] == "unmatched" and abs(found["skill_over_mean"]) < 0.01


@pytest.mark.parametrize("steps", [3, 10])
def test_knowing_only_the_episode_and_the_clock_is_no_skill(steps):
    background, clock, noise = MOVES[::-1, :1], MOVES[:1, :steps], MOVES[:, :steps]
    still = audit_sequences(background + 0.4 * noise, background.repeat(steps - 1, 1))
    assert still["skill"] == pytest.approx(0.5, abs=0.03) and still["verdict"] == "unmatched"
    for z, known in ((background + clock,) * 2, (clock + noise, clock + 0 * noise)):
        assert audit_sequences(z, known[:, 1:])["verdict"] == "unmatched"


@pytest.mark.parametrize("steps", [2, 3])
def test_a_modest_skill_on_short_episodes_counts(steps):
    z = (MOVES[::-1, :1] + WALKS)[:, :steps]
    found = audit_sequences(z, z[:, :-1] + 0.1 * MOVES[:, 1:steps])
    assert found["verdict"] == "informative"


def test_a_rollout_s_list_of_steps_is_not_read_as_episodes():
    with pytest.raises(InputError, match="could be episodes or steps"):
        audit_sequences(list(WALKS.swapaxes(0, 1)))
