"""`train.init`."""

import json
import shutil

import jax
import numpy as np
import pytest

import jepa_readability as jr
from jepa_readability.encoders.saved import SavedEncoder

IMAGES = np.random.default_rng(0).random((300, 8, 8, 1)).astype(np.float32)
SHORT = {"train.steps": 2, "train.batch": 8, "audit.every": 0}


def trained(folder, setting, images, **keys):
    study = {"settings": [setting], "seeds": [1], "stages": ["train"], "overrides": SHORT | keys}
    jr.run(folder, data=images, **study)
    return folder / f"settings/{setting}/seed1"


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    sizes = {"encoder.width": 8, "encoder.depth": 1}
    return trained(tmp_path_factory.mktemp("first"), "simclr", IMAGES[:150], **sizes)


def test_both_copies_start_from_the_weights_and_the_folder_says_so(first, tmp_path):
    file = jr.export_encoder(first, tmp_path / "first.safetensors")
    keys = {"train.init": str(file), "measure.steps": (0,)}
    second = trained(tmp_path / "second", "byol", IMAGES[150:], **keys)
    start = jr.load_encoder(first).variables
    for copy in ("ema", "online"):
        jax.tree.map(
            np.testing.assert_array_equal,
            jr.load_encoder(second, step=0, copy=copy).variables,
            start,
        )
    assert not np.array_equal(
        jr.load_encoder(second)(IMAGES), jr.load_encoder(second, step=0)(IMAGES)
    )
    config = json.loads((second.parent / "config.json").read_text())
    assert config["train.init"].startswith("simclr at step 2") and config["encoder.width"] == 8
    seen = [set(SavedEncoder.read(run, None, "default").trained_on) for run in (first, second)]
    assert seen[0] < seen[1]

    # The same weights from elsewhere resume it, and others don't.
    trained(tmp_path / "second", "byol", IMAGES[150:], **keys | {"train.init": str(first)})
    other = shutil.copytree(tmp_path / "second", tmp_path / "other") / "settings/byol/seed1"
    with pytest.raises(jr.InputError, match=r"train\.init was simclr at step 2"):
        trained(tmp_path / "second", "byol", IMAGES[150:], **keys | {"train.init": str(other)})


@pytest.mark.parametrize(
    ("images", "keys", "message"),
    [
        (IMAGES[150:], {"encoder.heads": 1}, r"has encoder\.heads \d, and this one 1"),
        (IMAGES[150:], {"encoder.module": "cnn"}, "Make them agree"),
        (IMAGES[150:].repeat(3, -1), {}, "as many channels"),
        (IMAGES[50:], {}, "images that would test this study"),
        (IMAGES[150:], {"train.init": "nowhere"}, "doesn't exist"),
    ],
)
def test_a_start_that_doesn_t_fit_is_refused_before_any_work(
    first, tmp_path, images, keys, message
):
    with pytest.raises(jr.InputError, match=message):
        trained(tmp_path / "study", "simclr", images, **{"train.init": str(first)} | keys)
    assert not (tmp_path / "study").exists()
