import json
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import transformers

import jepa_readability
from jepa_readability.encoders.flax_modules import frozen
from jepa_readability.models import Encoder
from jepa_readability.models.encoder import untrained
from tests import tiny

SMALL = {"encoder.width": 8, "encoder.heads": 2, "encoder.depth": 2}
SHOWERS = {"preset": "quick", "events": 120, "spots": 30}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("layers") / "images.npz", np.random.default_rng(0)
    images = rng.integers(100, size=(96, 8, 8)) + rng.integers(150, size=(96, 1, 1))
    np.savez(path, images=images.astype("u1"), light=images.mean((1, 2)), odd=np.arange(96) % 2)
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    torch.manual_seed(5)
    config = transformers.Dinov2Config(
        hidden_size=8, num_hidden_layers=3, num_attention_heads=2, image_size=16, patch_size=4
    )
    transformers.Dinov2Model(config).save_pretrained(path)
    return path


def score(rows, setting, layer):
    return rows[(rows.setting == setting) & (rows.layer == layer)].score.tolist()


def test_a_pretrained_model_layer_by_layer(command, data, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "layers.png").write_text("mine")
    words = "probe", f"--data={data}", f"--encoder=hf:{folder}"
    result = json.loads(command(*words, "--layers=all", "--json"))
    light = {(r["setting"], r["layer"]): r for r in result["rows"] if r["target"] == "light"}
    layers = [(setting, n) for setting in ("trained", "untrained") for n in (1, 2, 3)]
    assert list(light) == [*layers, ("raw", 0), ("constant", None)]
    assert result["scores"]["light"] == light["trained", 3]["score"]
    assert light["trained", 3]["rankme"] != light["untrained", 3]["rankme"]
    assert result["references"]["raw"]["light"] > 0.99 > 0 >= light["constant", None]["score"]
    assert (tmp_path / result["plot"]).read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "layers.png").read_text() == "mine"
    assert json.loads(command(*words, "--json"))["scores"] == result["scores"]
    assert "light (r2)" in command(*words, "--layers=1,3", "--plot=mine.svg")
    assert (tmp_path / "mine.svg").exists()


def test_a_function_is_called_once_for_all_its_layers(data):
    seen = []

    def encoder(images):
        seen.append(len(images))
        return [images.reshape(len(images), -1), np.ones((len(images), 4))]

    rows = jepa_readability.probe(encoder, data=data, layers="all")
    assert sum(seen) == 96
    assert score(rows, "trained", 1) == score(rows, "raw", 0)
    assert score(rows, "trained", 2) == rows[rows.setting == "constant"].score.tolist()
    assert set(rows[rows.layer == 2].collapse) == {"complete"}


def test_each_of_our_layers_is_a_shallower_encoder_before_its_norm():
    images = np.random.default_rng(0).normal(size=(3, 8, 8, 1)).astype(np.float32)
    deep = Encoder(4, 8, 2, 2)
    variables = untrained(deep, jax.random.key(0), (8, 8, 1))
    assert list(variables) == ["params"]
    first, last = (x.values for x in frozen(deep, variables, all_layers=True).outputs(images))
    np.testing.assert_allclose(last, frozen(deep, variables)(images), atol=1e-5)
    normed = (first - first.mean(-1, keepdims=True)) / np.sqrt(first.var(-1, keepdims=True) + 1e-6)
    np.testing.assert_allclose(normed, frozen(deep.clone(depth=1), variables)(images), atol=1e-4)


def test_a_run_scores_as_in_its_study_beside_the_same_references(data, tmp_path):
    keys = SMALL | {"train.steps": 2, "train.batch": 4, "audit.every": 0, "data.path": str(data)}
    keys |= {"measure.probes": ("ridge",)}
    study = jepa_readability.run(tmp_path, settings=["simclr_shared"], seeds=[1], overrides=keys)
    run = tmp_path / "settings/simclr_shared/seed1"
    rows = jepa_readability.probe(run, data=data, layers=[1, 2])
    rows, study = (x.sort_values(["target", "metric"]) for x in (rows, study))
    for ours, theirs, layer in (("trained", "simclr_shared", 2), ("untrained", "untrained", 2)):
        assert score(rows, ours, layer) == pytest.approx(score(study, theirs, layer), abs=1e-3)
    assert score(rows, "raw", 0) == pytest.approx(score(study, "raw", 0))
    with pytest.raises(jepa_readability.InputError, match="`trust_code` has no effect"):
        jepa_readability.probe(run, data=data, trust_code=True)


def test_on_showers_the_last_layer_is_the_encoder():
    options = SHOWERS | {"overrides": SMALL | {"world.cells": 16, "probe.noise": 0}}
    rows = jepa_readability.probe("untrained", layers="all", **options)
    alone = jepa_readability.probe("untrained", **options)
    assert score(rows, "untrained", 2) == pytest.approx(alone.score.tolist(), abs=1e-3)
    assert score(rows, "untrained", 1) != score(rows, "untrained", 2)
    assert (rows[rows.setting == "constant"].score.abs() < 0.2).all()


def test_a_pretrained_model_takes_showers(folder):
    keys = {"world.cells": tiny.CONFIG["world.cells"]}
    rows = jepa_readability.probe(f"hf:{folder}", **SHOWERS, overrides=keys)
    assert list(rows.setting.unique()) == ["trained", "untrained", "raw", "constant"]
    assert list(rows.target[:3]) == ["z1", "z2", "energy"] and rows.score.notna().all()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("{hf} --layers=4", "the layers 1 to 3"),
        ("{hf} --layers=0", "count from 1"),
        ("{hf} --layers=last", "whole number"),
        ("{hf} --layers=1 --plot=a.txt", "--plot must name"),
        ("{hf} --probe=small", "ridge, knn"),
        ("{hf} --trust_code", "--trust_code is for a run"),
        ("{hf} --drop_tokens=1", "--drop_tokens is for"),
        ("{hf} --config.encoder.depth=1", "would have no effect"),
        ("{hf} --spots=30", "would have no effect"),
        ("--encoder={folder}", "write hf:"),
        ("--encoder=raw --layers=all", "--layers is for"),
        ("--encoder=raw --config.probe.pooling=grid", "would have no effect"),
        ("--encoder=untrained --image_size=32", "--image_size is for"),
    ],
)
def test_refusals(refusal, data, folder, flags, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = flags.format(hf=f"--encoder=hf:{folder}", folder=folder).split()
    assert cause in refusal("probe", f"--data={data}", *words)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("package", ["torch", "transformers"])
def test_a_missing_extra_is_named(refusal, data, folder, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    assert "jepa_readability[hf]" in refusal("probe", f"--data={data}", f"--encoder=hf:{folder}")


def test_a_plain_module_gets_bytes_as_fractions(data):
    module = torch.nn.Flatten()
    peaks = []
    module.register_forward_pre_hook(lambda _, inputs: peaks.append(float(inputs[0].max())))
    rows = jepa_readability.probe(module, data=data)
    assert max(peaks) == pytest.approx(np.load(data)["images"].max() / 255)
    assert score(rows, "trained", 1) == pytest.approx(score(rows, "raw", 0), abs=1e-3)


def test_the_source_of_a_run_needs_trust(command, refusal, data, tmp_path):
    cnn = Path(__file__).parents[2] / "examples/cnn.py"
    keys = {"train.steps": 1, "train.batch": 4, "audit.every": 0, "encoder.module": f"{cnn}:CNN"}
    brief = "--settings=simclr_shared", "--seeds=1", "--stages=train"
    flags = (f"--config.{key}={value}" for key, value in keys.items())
    command("run", f"--workdir={tmp_path}", f"--data={data}", *brief, *flags)
    words = "probe", f"--data={data}", f"--encoder={tmp_path}/settings/simclr_shared/seed1"
    assert "pass --trust_code" in refusal(*words)
    result = json.loads(command(*words, "--trust_code", "--json"))
    assert list(result["references"]) == ["untrained", "raw", "constant"]


def test_the_score_of_a_factors_movement_is_that_by_token(command):
    sprites = Path(__file__).parents[2] / "examples/sprites.py"
    flags = (f"--config.{key}={value}" for key, value in (SMALL | {"data.factors": "hue"}).items())
    words = f"--data={sprites}:Sprites", "--encoder=untrained", "--probe=movement", "--json"
    result = json.loads(command("probe", *words, *flags))
    by_token, pooled = (row["score"] for row in result["rows"])
    assert result["scores"] == {"hue": by_token} and by_token != pooled
