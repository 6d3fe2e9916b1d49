"""Every flag and key of `probe` and `simulate` applies or is refused."""

import json

import numpy as np
import pytest

import jepa_readability
from jepa_readability import InputError
from jepa_readability.cli.main import main
from jepa_readability.models.encoder import patchify
from tests import tiny

WORLD = "--preset=quick --config.world.cells=16"
FIXED = "--events=240 --spots=30 --config.probe.noise=0"


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    """The flags for an encoder of each kind, and for an events file."""
    folder = tmp_path_factory.mktemp("choices")
    main(f"simulate --events=240 --spots=30 --out={folder}/events.npz {WORLD}".split())
    np.save(folder / "tokens.npy", patchify(np.load(folder / "events.npz")["image"], 1))
    brief = tiny.flags(**{"train.steps": 2, "audit.every": 0})
    settings = f"--settings={tiny.SETTING},mae_singleview"
    main(["run", f"--workdir={folder}/study", settings, "--seeds=1", "--stages=train", *brief])
    return {
        "file": f"--events_file={folder}/events.npz",
        "tokens": f"--events_file={folder}/events.npz --tokens={folder}/tokens.npy",
        "raw": f"--encoder=raw --config.encoder.patch=1 {WORLD}",
        "run": f"--encoder={folder}/study/settings/{tiny.SETTING}/seed1",
        "mae": f"--encoder={folder}/study/settings/mae_singleview/seed1",
    }


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("{raw} {file} --spots=1000", "where measure.spots is 30"),
        ("{tokens} --events=120", "where probe.events is 240"),
        ("{tokens} --config.world.face=10", "where world.face is 5.0"),
        ("{tokens} --config.world.cells=32", "where world.cells is 16"),
        ("{tokens} --preset=paper", "--preset=paper can't change"),
        ("{tokens} --config.world.spread=0.1", "--config.world.spread would have no effect"),
        ("{tokens} --config.encoder.patch=8", "--config.encoder.patch would have no effect"),
        ("{tokens} --copy=ema", "--copy is for a run"),
        ("{tokens} --steps=5", "--steps would have no effect on the linear probe"),
        ("{tokens} --probe=small --steps=1 --config.probe.noise=0.1", "--config.probe.noise would"),
        ("{tokens} --probe=small --steps=1 --config.probe.steps=2", "disagree"),
        ("{tokens} --config.measure.probes=small", "Choose it with --probe"),
        ("{run} {fixed} --config.world.spread=0.1", "give --events_file"),
        ("{run} {fixed} --config.encoder.depth=2", "where encoder.depth is 1"),
        ("{run} {fixed} --preset=paper", "--preset=paper can't change the run"),
        ("{run} {fixed} --seed=2", "--seed is for the untrained encoder"),
        ("{raw} {fixed} --checkpoint=2", "--checkpoint is for a run"),
        ("{raw} {fixed} --drop_tokens=7", "--drop_tokens is for your own function"),
        ("{raw} {fixed} --config.encoder.width=8", "--config.encoder.width would"),
        ("{raw} {fixed} --config.objective=untrained", "--config.objective would"),
        ("{raw} {fixed} --config.views.spots=5 --config.train.steps=5", "Leave them out"),
        ("{raw} {fixed} --config.world.constant_alpha=2", "--config.world.constant_alpha would"),
        ("{raw} --events=240 --config.measure.spots=10,30", "one number of --spots"),
        ("{raw} --probe=movement --spots=30 --events=240", "--events would have no effect"),
    ],
)
def test_a_choice_that_would_be_ignored_is_refused(refusal, names, words, cause):
    assert cause in refusal("probe", *words.format(fixed=FIXED, **names).split())


def test_the_same_events_score_alike_however_they_are_named(command, names):
    def scores(words):
        flags = words.format(fixed=FIXED, **names).split()
        return json.loads(command("probe", *flags, "--json"))["scores"]

    expected = scores("{raw} {fixed}")
    for words in (
        "{raw} --config.probe.events=240 --config.measure.spots=30 --config.probe.noise=0",
        "{raw} {file} {fixed}",
        f"{{tokens}} {{fixed}} {WORLD}",
    ):
        assert scores(words) == expected
    assert scores("{run} {fixed} --config.world.cells=16") == scores("{run} {file} {fixed}")


@pytest.mark.parametrize(
    ("words", "copy"),
    [("{run}", "ema"), ("{run} --copy=online", "online"), ("{mae}", "online"), ("{raw}", "none")],
)
def test_the_table_names_the_copy(command, names, words, copy):
    header, *rows = command("probe", *f"{words} {FIXED}".format(**names).split()).splitlines()
    assert [row.split()[header.split().index("copy")] for row in rows] == [copy] * 3


@pytest.mark.parametrize(
    ("encoder", "choice", "cause"),
    [
        (lambda images: patchify(images, 4), {"seed": 1}, "`seed` is for the untrained"),
        (lambda images: patchify(images, 4), {"overrides": {"encoder": {"depth": 1}}}, "no effect"),
        ({"params": {}}, {}, "a name, a path or a function, not dict"),
    ],
)
def test_python_refuses_alike(encoder, choice, cause):
    with pytest.raises(InputError, match=cause):
        jepa_readability.probe(encoder, preset="quick", events=240, spots=30, **choice)


def test_a_function_needs_no_patch_size_of_ours():
    options = {"preset": "quick", "events": 240, "spots": 30}
    keys = {"world.cells": 15, "probe.noise": 0}
    own = jepa_readability.probe(lambda images: patchify(images, 1), **options, overrides=keys)
    assert own.equals(
        jepa_readability.probe("raw", **options, overrides=keys | {"encoder.patch": 1})
    )


def test_simulate_refuses_a_key_that_only_training_reads(refusal, tmp_path):
    flags = f"--out={tmp_path}/a.npz", "--events=1", "--config.world.constant_t_max=5"
    assert "no effect" in refusal("simulate", *flags)
    assert not list(tmp_path.iterdir())
