"""Whole studies on a user's images, simulator, encoder, objective and probe."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jepa_readability as jr
from jepa_readability.study.run import prepare
from jepa_readability.study.sweep import make_sweep
from jepa_readability.training.run_folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_figures")

EXAMPLES = Path(__file__).parents[2] / "examples"
SPRITES = f"{EXAMPLES}/sprites.py:Sprites"
SMALL = {"train.steps": 4, "train.batch": 4, "audit.events": 16, "probe.events": 240}
FLAGS = [f"--config.{k}={v}" for k, v in (SMALL | {"encoder.width": 8, "encoder.depth": 1}).items()]


@pytest.fixture
def file(tmp_path):
    """Oblong colour images, whose red shows a number and whose green a class."""
    rng = np.random.default_rng(0)
    level, kind = rng.random(240), rng.integers(2, size=240)
    images = rng.integers(50, size=(240, 9, 14, 3), dtype=np.uint8)
    images[..., :2] += np.uint8(200 * np.stack([level, kind], -1))[:, None, None]
    np.savez(tmp_path / "a.npz", x=images, **{"=level<b>": level}, kind=np.array(["p", "q"])[kind])
    return tmp_path / "a.npz"


def test_a_study_of_stored_images(file, tmp_path, command, refusal):
    study = tmp_path / "study"
    words = "run", f"--workdir={study}", "--settings=mae_singleview", "--seeds=1", *FLAGS
    assert "constant" in command(*words, f"--data={file}", "--config.plan.resident_mb=0")
    results = pd.read_csv(study / "results.csv")
    scores = results[results.probe == "ridge"].set_index(["setting", "target", "metric"]).score
    for name in ("raw", "untrained", "mae_singleview"):
        assert scores[name, "'=level<b>", "r2"] > 0.95 and scores[name, "kind", "accuracy"] == 1
    assert (
        scores["constant", "'=level<b>", "r2"] <= 0 and scores["constant", "kind", "accuracy"] < 0.7
    )
    assert set(results.probe) == {"ridge", "knn"} and not results.collapsed.any()
    assert (results.low <= results.score).all() and (results.score <= results.high).all()
    page = (study / "report.html").read_text()
    assert "=level&lt;b&gt;" in page and "shower" not in page

    # It is known by its content, wherever it lies.
    command(*words, f"--data={shutil.move(file, tmp_path / 'moved.npz')}")
    arrays = dict(np.load(tmp_path / "moved.npz"))
    np.savez(file, **arrays | {"x": arrays["x"][::-1]})
    assert "data.digest was" in refusal(*words, f"--data={file}")
    assert "a study of your own images" in refusal(*words)

    encoder = jr.load_encoder(study / "settings/mae_singleview/seed1")
    assert encoder(arrays["x"][:3]).shape == (3, 9, 8)
    with pytest.raises(jr.InputError, match=r"for images of \(9, 14, 3\)"):
        encoder(arrays["x"][:3, :8])


@pytest.mark.slow
def test_the_examples_run_as_one_study(tmp_path):
    overrides = SMALL | {"encoder.channels": "(4,)", "probe.events": 120, "data.factors": "hue"}
    results = jr.run(
        tmp_path,
        config=EXAMPLES / "study.py",
        settings=["barlow_twins"],
        seeds=[1],
        overrides=overrides,
    )
    scores = results.set_index(["setting", "probe"]).score
    assert scores["barlow_twins", "forest"] > 0.3 > 0 >= scores["constant", "forest"]
    run = RunFolder(tmp_path / "settings/barlow_twins/seed1")
    last = run.metrics()[-1]
    assert last["loss"] == pytest.approx(last["invariance"] + 0.005 * last["redundancy"], rel=1e-5)
    assert run.restore(4)["variables"]["batch_stats"]["encoder"]["module"]["BatchNorm_0"][
        "mean"
    ].any()

    with pytest.raises(jr.InputError, match="trust_code"):
        jr.load_encoder(run.path)
    images = np.random.default_rng(0).random((3, 24, 24, 3))
    encoder = jr.load_encoder(run.path, trust_code=True)
    exported = jr.export_encoder(run.path, tmp_path / "cnn.safetensors")
    np.testing.assert_array_equal(
        jr.load_encoder(exported, trust_code=True)(images), encoder(images)
    )
    np.testing.assert_allclose(encoder(images)[1:2], encoder(images[1:2]), atol=1e-6)
    for name in ("sprites", "barlow_twins", "forest_probe"):
        assert len((EXAMPLES / f"{name}.py").read_text().splitlines()) < 50


def test_movement_for_each_factor_of_a_simulator(tmp_path):
    overrides = {"measure.probes": "movement", "data.factors": "x,shading"}
    results = jr.run(tmp_path, data=SPRITES, settings=["raw"], overrides=overrides)
    moves = results[results.metric == "movement_pooled"].set_index("target").score
    assert set(moves.index) == {"x", "shading"} and 0 < moves["shading"] < moves["x"] < 1


def test_a_condition_stands_for_a_setting_for_each_factor():
    sweep, _ = prepare(settings=["simclr_redrawn"], data=SPRITES, overrides={"encoder.depth": 1})
    redrawn = {s.name: s.source.redrawn for s in sweep.settings if s.trains}
    assert len(redrawn) == 6 and redrawn["simclr_redrawn+data.studied=hue"] == ("hue",)
    assert [s.name for s in sweep.settings[6:]] == ["untrained", "raw", "constant"]


@pytest.mark.parametrize("preset", ["tour", "quick", "paper"])
@pytest.mark.parametrize("shape", [(4, 4), (8, 8), (28, 100), (130, 11)])
def test_sizes_follow_the_data(tmp_path, preset, shape):
    np.savez(tmp_path / "a.npz", x=np.random.default_rng(0).random((30, *shape)), y=np.arange(30.0))
    sweep, _ = prepare(
        preset, ["ijepa_shared_wider"], data=tmp_path / "a.npz", overrides={"encoder.depth": 1}
    )
    assert 4 <= sweep.settings[0].encoder.grid(shape[0]) <= 16


def test_a_user_s_encoder_that_takes_a_subset_of_tokens_can_be_masked(tmp_path):
    (tmp_path / "vit.py").write_text(
        "from jepa_readability.models import Encoder\nclass ViT(Encoder): ..."
    )
    fields = {"encoder": f"{tmp_path}/vit.py:ViT", "encoder.width": 12, "encoder.depth": 1}
    sweep, _ = prepare(settings=["ijepa_shared_default", "mae_singleview"], overrides=fields)
    assert (sweep.settings[0].encoder.width, sweep.settings[0].encoder.grid(32)) == (12, 8)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"--config.encoder={EXAMPLES}/cnn.py:CNN", "CNN can't take a subset of tokens"),
        (
            f"--config.encoder={EXAMPLES}/cnn.py:CNN --config.encoder.width=8",
            "mean encoder.channels",
        ),
        ("--settings=ijepa_shared_grainy", "Unknown setting"),
        ("--settings=ijepa_redrawn_default", "needs a simulator"),
        ("--config.measure.probes=small", "ridge, knn"),
        ("--config.measure.probes=movement", "Movement needs a simulator"),
        ("--config.data.factors=colour", "names 'colour'"),
        ("--settings=raw --config.world.cells=16", "reads world.cells"),
        ("--settings=raw --config.data.studied=kind", "reads data.studied"),
        ("--settings=raw --config.probe.pooling=class", "no class token"),
    ],
)
def test_a_mistake_is_refused_before_any_work(file, tmp_path, refusal, flags, cause):
    assert cause in refusal("run", f"--data={file}", f"--workdir={tmp_path}/study", *flags.split())
    assert not (tmp_path / "study").exists()


OWN = """
import flax.linen as nn
from neighbour import STRIDE
from jepa_readability.objectives import Objective
from jepa_readability.probes import ImageProbe

class Net(nn.Module):
    variant: str = "18"

    @nn.compact
    def __call__(self, x, is_training=False):
        assert self.variant == "18"
        return nn.BatchNorm(not is_training)(nn.Conv(3, (2, 2), STRIDE)(x))

class Dropping(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dropout(0.5, deterministic=False)(nn.Dense(2)(x))

class Unreduced(Objective):
    encoder: nn.Module

    def __call__(self, batch, target):
        return self.encoder(batch.first).mean((1, 2))

class Spoiling(ImageProbe):
    name = "spoiling"

    def predict(self, features, factors, splits):
        features *= 0
        return {name: values[splits.test] for name, values in factors.items()}

class Pooling(Spoiling):
    pooling = "grid"
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "neighbour.py").write_text("STRIDE = 2")
    (tmp_path / "own.py").write_text(OWN)
    return tmp_path / "own.py"


def test_an_oblong_map_is_pooled_after_a_probe_that_spoils_its_features(file, own, tmp_path):
    keys = {
        "encoder": f"{own}:Net",
        "probe.pooling": "grid",
        "measure.probes": f"{own}:Spoiling,ridge",
    }
    results = jr.run(
        tmp_path / "s",
        data=file,
        settings=["untrained"],
        seeds=[1],
        overrides=keys,
        stages=["measure"],
    )
    assert len(results) == 7 and (results.score > 0.95).all()
    assert "encoder.depth" not in (tmp_path / "s/settings/untrained/config.json").read_text()


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("encoder", "{}:Dropping", "need an argument `train`"),
        ("objective", "{}:Unreduced", "one scalar loss"),
        ("measure.probes", "{}:Pooling", "Set probe.pooling"),
        ("probe.neighbours", "200", "between 1 and 160"),
    ],
)
def test_what_would_fail_late_is_refused_at_once(file, own, key, value, cause):
    with pytest.raises(jr.InputError, match=cause):
        prepare(settings=["simclr_shared"], data=file, overrides={key: value.format(own)})


def test_two_encoders_of_one_name_don_t_share_a_reference(file, own):
    files = own, shutil.copy(own, own.with_stem("other"))
    settings = {
        f"n{i}": {"base": "simclr_shared", "encoder": f"{x}:Net"} for i, x in enumerate(files)
    }
    with pytest.raises(jr.InputError, match="Two references would be named"):
        prepare(config={"settings": settings}, data=file)


def test_a_constant_factor_is_not_also_redrawn():
    keys = {"data.studied": "x", "data.redrawn": "x,y"}
    source = (
        make_sweep(settings=["byol_constant"], overrides=keys | {"data": SPRITES})
        .settings[0]
        .source
    )
    assert (source.constant, source.redrawn) == (("x",), ("y",))
