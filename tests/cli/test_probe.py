import json
import re

import numpy as np
import pytest
import torch

import jepa_readability
from jepa_readability.cli.main import main
from jepa_readability.models.encoder import patchify

WORLD = ["--preset=quick", "--config.world.cells=16"]


@pytest.fixture(scope="module")
def events(tmp_path_factory):
    path = tmp_path_factory.mktemp("events") / "events.npz"
    main(["simulate", "--events=240", "--spots=30", f"--out={path}", *WORLD])
    return path


@pytest.fixture(scope="module")
def tokens(events):
    return patchify(np.load(events)["image"], 4)[..., ::8].astype(np.float16)


@pytest.fixture
def words(events, tmp_path):
    def save(array):
        np.save(tmp_path / "tokens.npy", array)
        return "probe", f"--events_file={events}", f"--tokens={tmp_path}/tokens.npy", "--json"

    return save


def test_simulate_writes_the_truth(events):
    shapes = {name: array.shape[1:] for name, array in np.load(events).items() if array.ndim}
    per_particle = dict.fromkeys(("mask", "energy", "alpha", "t_max"), (20,))
    assert shapes == {"image": (16, 16, 4), "xy": (20, 2), "z": (20, 2)} | per_particle


def test_the_help_of_simulate_lists_the_keys_that_it_writes(command, events):
    summary = command("simulate", "--help").partition("example")[0]
    assert set(re.findall(r"`(\w+)`", summary)) == set(np.load(events))


def test_a_missing_face_is_asked_for(command, refusal, words, tokens, events, tmp_path):
    expected = command(*words(tokens))
    np.savez(tmp_path / "bare.npz", **{k: v for k, v in np.load(events).items() if v.ndim})
    bare = *words(tokens), f"--events_file={tmp_path}/bare.npz"
    assert "lacks `face`" in refusal(*bare)
    assert command(*bare, "--config.world.face=5") == command(*bare, "--preset=quick") == expected


@pytest.mark.parametrize(
    "change",
    [{"face": [5, 5]}, {"face": "five"}, {"face": -5}, {"image": np.full((240, 16, 16, 4), "a")}],
)
def test_unusable_events(refusal, events, tmp_path, change):
    np.savez(tmp_path / "spoilt.npz", **dict(np.load(events)) | change)
    line = refusal("probe", "--encoder=raw", f"--events_file={tmp_path}/spoilt.npz", *WORLD)
    assert f"`{next(iter(change))}`" in line


def test_a_file_of_any_float_type_scores_as_the_function_does(command, words, tokens):
    rows = jepa_readability.probe(
        lambda images: patchify(images, 4)[..., ::8].astype(np.float16),
        events=240,
        spots=30,
        preset="quick",
        overrides={"world.cells": 16},
    )
    expected = pytest.approx(rows[rows.noise == 0].set_index("target").score.to_dict(), abs=1e-6)
    for array in (tokens, np.asfortranarray(tokens, ">f8")):
        assert json.loads(command(*words(array)))["scores"] == expected
    with_class = np.pad(tokens, [(0, 0), (5, 0), (0, 0)], constant_values=7)
    assert json.loads(command(*words(with_class), "--drop_tokens=5"))["scores"] == expected


def test_the_single_target_probe_reads_only_shape(command, words, tokens, events, tmp_path):
    # With one particle per event there is less to compile.
    truth = {name: np.load(events)[name][:, :1] for name in ("mask", "xy", "z", "energy")}
    np.savez(tmp_path / "first.npz", **truth, face=5.0)
    flags = f"--events_file={tmp_path}/first.npz", "--probe=single", "--steps=3"
    found = json.loads(command(*words(tokens), *flags))
    assert list(found["scores"]) == ["z1"] and [r["best_step"] for r in found["rows"]] == [3, 3]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda x: x[:200], "200 events, but 240"),
        (lambda x: x[:, [0, *range(16)]], "--drop_tokens=1"),
        (lambda x: x[:, :12], "not a square grid"),
        (lambda x: x.mean(1), "(examples, tokens, width)"),
        (lambda x: np.where(np.arange(240)[:, None, None] == 230, np.nan, x), "event 230 hold NaN"),
        (lambda x: x.astype(object), "tokens.npy"),
    ],
)
def test_unusable_tokens(refusal, words, tokens, spoil, cause):
    assert cause in refusal(*words(spoil(tokens)))


def test_released_checkpoints_give_the_originals_tokens(shared, tmp_path):
    reference = np.load(shared / "reference/ijepa_steps.npz")

    def weights(source, prefix):
        keys = (key for key in reference if key.startswith(source))
        return {key.replace(source, prefix): torch.tensor(reference[key]) for key in keys}

    right, wrong = "start/target_encoder/", "end/encoder/"
    layouts = [
        (
            "default",
            {"encoder": weights(wrong, ""), "target_encoder": weights(right, ""), "epoch": 3},
        ),
        ("online", {"encoder": weights(right, "module."), "target_encoder": weights(wrong, "")}),
        (
            "default",
            {"model": weights(right, "module.encoder.") | weights(wrong, "module.decoder.")},
        ),
    ]
    for copy, checkpoint in layouts:
        torch.save(checkpoint, tmp_path / "ep500.pth.tar")
        encoder = jepa_readability.load_encoder(tmp_path / "ep500.pth.tar", copy=copy)
        found = encoder(reference["target_image"].transpose(0, 2, 3, 1))
        np.testing.assert_allclose(found, reference["target_tokens"], atol=1e-4)


def test_files_that_are_not_checkpoints(refusal, tmp_path, events):
    marker, path = tmp_path / "made", tmp_path / "file.pt"

    class Code:
        def __reduce__(self):
            return open, (str(marker), "w")

    for content, cause in [
        ({"encoder": Code()}, "plain tensors"),
        ({"weights": torch.ones(1)}, "It holds weights"),
        ({"encoder": {"conv.weight": torch.ones(1)}}, "no encoder of the paper's kind"),
    ]:
        torch.save(content, path)
        assert cause in refusal("probe", f"--encoder={path}")
    assert "not a PyTorch checkpoint" in refusal("probe", f"--encoder={events}")
    assert not marker.exists()
