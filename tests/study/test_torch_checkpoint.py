"""Checkpoints in the released layout, made here from random weights."""

import json

import numpy as np
import pytest
import torch

import jepa_readability
from jepa_readability import InputError
from jepa_readability.encoders.saved import SavedEncoder
from jepa_readability.models.transformer import positions

IMAGES = np.random.default_rng(0).random((2, 16, 16, 4))
FLAGS = "--preset=quick", "--config.world.cells=16", "--events=240", "--spots=30"
FIXED = np.array(positions(4, 12))[None]
SHAPES = {
    "patch_embed.proj": (12, 4, 4, 4),
    "blocks.0.norm1": (12,),
    "blocks.0.attn.qkv": (36, 12),
    "blocks.0.attn.proj": (12, 12),
    "blocks.0.norm2": (12,),
    "blocks.0.mlp.fc1": (48, 12),
    "blocks.0.mlp.fc2": (12, 48),
    "norm": (12,),
}


@pytest.fixture
def saved(tmp_path):
    def save(changes=(), entry="target_encoder"):
        rng, weights = np.random.default_rng(0), {"pos_embed": FIXED}
        for name, shape in SHAPES.items():
            weights[f"{name}.weight"] = rng.normal(0, 0.5, shape)
            weights[f"{name}.bias"] = rng.normal(0, 0.5, shape[0])
        weights.update(changes)
        tensors = {k: torch.as_tensor(v) for k, v in weights.items() if v is not None}
        torch.save({entry: tensors}, tmp_path / "ep500.pth.tar")
        return tmp_path / "ep500.pth.tar"

    return save


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("pos_embed", FIXED + 0.01),
        ("pos_embed", np.pad(FIXED, [(0, 0), (1, 0), (0, 0)])),
        ("cls_token", np.ones((1, 1, 12))),
        ("register_tokens", np.ones((1, 4, 12))),
        ("blocks.0.ls1.gamma", np.ones(12)),
    ],
)
def test_weights_that_would_be_ignored_are_refused_by_name(saved, key, value):
    with pytest.raises(InputError, match=key):
        jepa_readability.load_encoder(saved({key: value}))


def test_fixed_positions_may_be_rounded_or_absent(saved, warned):
    expected = jepa_readability.load_encoder(saved())(IMAGES)
    for stored, warnings in ((torch.tensor(FIXED).bfloat16(), 0), (None, 1)):
        found = jepa_readability.load_encoder(saved({"pos_embed": stored}))(IMAGES)
        np.testing.assert_array_equal(found, expected)
        assert " ".join(warned).count("has no pos_embed") == warnings


def test_the_heads_are_the_checkpoints_under_any_preset(saved, command):
    def scores(*flags):
        words = "probe", f"--encoder={saved()}", *FLAGS, "--config.probe.noise=0", "--json"
        return json.loads(command(*words, *flags))["scores"]

    keys = {"world.cells": 16, "probe.noise": 0}
    three_heads = jepa_readability.load_encoder(saved())
    rows = jepa_readability.probe(three_heads, preset="quick", events=240, spots=30, overrides=keys)
    expected = pytest.approx(rows.set_index("target").score.to_dict(), abs=1e-6)
    assert scores() == expected
    assert scores("--config.encoder.heads=3") == expected
    assert scores("--config.encoder.heads=2") != expected


def test_its_sizes_cannot_be_changed(saved, refusal):
    line = refusal("probe", f"--encoder={saved()}", *FLAGS, "--config.encoder.depth=3")
    assert "where encoder.depth is 1" in line


@pytest.mark.parametrize(("entry", "copy"), [("target_encoder", "ema"), ("encoder", "online")])
def test_the_copy_is_named(saved, command, entry, copy):
    printed = command("probe", f"--encoder={saved(entry=entry)}", *FLAGS, "--config.probe.noise=0")
    assert printed.split()[-1] == copy


@pytest.mark.parametrize(("width", "heads"), [(384, 6), (768, 12), (256, None)])
def test_the_heads_follow_a_standard_width_or_must_be_given(saved, width, heads):
    shapes = {
        k: tuple(n * width // 12 if n >= 12 else n for n in shape) for k, shape in SHAPES.items()
    }
    weights = {f"{k}.weight": np.zeros(shape, "f") for k, shape in shapes.items()}
    weights |= {f"{k}.bias": np.zeros(shape[0], "f") for k, shape in shapes.items()}
    path = saved(weights | {"pos_embed": np.array(positions(4, width))})
    if heads:
        assert SavedEncoder.read(path, None, "default").config["encoder.heads"] == heads
    else:
        with pytest.raises(InputError, match="number of heads"):
            jepa_readability.load_encoder(path)
        assert jepa_readability.load_encoder(path, heads=4)(IMAGES).shape == (2, 16, 256)
