"""Studies that would train or report the wrong thing, and are put right or refused."""

import shutil
import tempfile

import numpy as np
import pandas as pd
import pytest

import jepa_readability as jr
from jepa_readability.report import plots
from jepa_readability.report.page import FactorReport
from jepa_readability.report.scores import score_table
from jepa_readability.report.summary import lead, summary
from jepa_readability.study.run import prepare
from jepa_readability.study.sweep import make_sweep
from jepa_readability.training.run_folder import RunFolder
from jepa_readability.training.workdir import Workdir
from tests import tiny
from tests.study.stored import TESTS, images_command

OBJECTIVE = """
import jax, jax.numpy as jnp, flax.linen as nn
from jepa_readability.objectives import Objective
from helper import SCALE

class Own(Objective):
    encoder: nn.Module

    @nn.compact
    def __call__(self, batch, target):
        {state}
        return SCALE * self.encoder(batch.first).var()
"""
SMALL = tiny.CONFIG | {"audit.every": 0}


def own(folder, state="pass"):
    (folder / "helper.py").write_text("SCALE = 1")
    (folder / "own.py").write_text(OBJECTIVE.format(state=state))
    return {"settings": {"own": {"objective": f"{folder}/own.py:Own"}}}


@pytest.mark.parametrize("steps", [20, 300, 8000])
def test_little_of_the_last_ema_copy_is_the_initial_weights(steps):
    optimizer = make_sweep("quick", overrides={"train.steps": steps}).settings[0].optimizer
    assert np.prod(optimizer.ema_decay_at(np.arange(steps))) < 0.02
    paper = (
        make_sweep("paper", ["simclr_shared"], overrides={"train.steps": steps})
        .settings[0]
        .optimizer
    )
    assert (paper.ema_decay, paper.clip) == ((0.996, 1), 0)


def test_simclr_s_gradients_are_clipped_before_adam_sees_them():
    optimizer = make_sweep("quick", ["simclr_shared"]).settings[0].optimizer.optimizer(())
    params = {"w": np.ones(4, "f")}
    _, state = optimizer.update({"w": np.full(4, 500, "f")}, optimizer.init(params), params)
    np.testing.assert_allclose(state["adam"].mu["w"], 0.1 * 0.5, rtol=1e-5)


def test_a_loss_at_chance_is_named():
    doubts = FactorReport(Workdir.open(TESTS / "format1_images")).doubts()
    assert "simclr_shared, seed 1, has not learned" in doubts[0] and f"{np.log(7):.2f}" in doubts[0]


def test_a_changed_helper_is_refused(tmp_path):
    arguments = {"config": own(tmp_path), "overrides": SMALL, "seeds": [1], "stages": ["train"]}
    jr.run(tmp_path / "study", stop_at=1, **arguments)
    (tmp_path / "helper.py").write_text("SCALE = 1000")
    with pytest.raises(jr.InputError, match="objective_imports was"):
        jr.run(tmp_path / "study", **arguments)


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ("self.variable('s', 'a', jnp.zeros, 0)", "empty array"),
        ("self.variable('s', 'a', jax.random.key, 0)", "random key"),
        ("[self.variable('s', name, jnp.zeros, 1) for name in ('a.b', 'a/b')]", "both be saved"),
    ],
)
def test_state_that_a_checkpoint_would_lose_is_refused(tmp_path, state, cause):
    with pytest.raises(jr.InputError, match=cause):
        prepare(config=own(tmp_path, state), overrides=SMALL)


@pytest.mark.parametrize(
    "config",
    [
        {"settings": {"cold": {"simclr.temperature": 0.05}}},
        {
            "settings": ["ijepa_shared_default", "simclr_shared"],
            "grid": {"simclr.temperature": [0.1, 1]},
        },
        {"settings": ["simclr_shared"], "grid": {"masks.targets": [1, 2]}},
        {"settings": ["byol_shared"], "simclr.temperature": 0.05},
    ],
)
def test_a_key_that_would_change_nothing_is_refused(config):
    small = {
        key: value for key, value in SMALL.items() if key != "masks.targets" or "grid" not in config
    }
    with pytest.raises(jr.InputError, match=r"simclr\.temperature|masks\.targets"):
        prepare(config=config, overrides=small)


@pytest.mark.parametrize("name", ["run[1]", "a\ntouch b"])
def test_a_path_that_would_be_misread_is_refused(tmp_path, refusal, name):
    assert "path can't hold" in refusal("run", f"--workdir={tmp_path / name}")
    assert not any(tmp_path.iterdir())


def test_a_save_that_cannot_be_read_back_is_an_error(tmp_path):
    (run := RunFolder(tmp_path / "run[1]")).path.mkdir()
    with pytest.raises(jr.InputError, match="can't be read back"):
        run.save(1, {"a": np.ones(2)})
    assert not run.steps()


def test_a_config_is_a_python_file(tmp_path, refusal):
    (tmp_path / "c.yaml").write_text("preset: desk")
    assert "is a Python file" in refusal(
        "run", f"--config={tmp_path}/c.yaml", f"--workdir={tmp_path}/a"
    )


def test_loading_an_exported_encoder_leaves_no_folder(tmp_path, monkeypatch):
    shutil.copy(TESTS.parent / "examples/cnn.py", tmp_path)
    words = {"encoder": f"{tmp_path}/cnn.py:CNN", "train.batch": 4, "audit.every": 0}
    images_command(tmp_path)
    jr.run(
        tmp_path / "s",
        data=tmp_path / "bars.npz",
        preset="quick",
        settings=["simclr_shared"],
        seeds=[1],
        overrides=words,
        stop_at=1,
        stages=["train"],
    )
    file = jr.export_encoder(
        tmp_path / "s/settings/simclr_shared/seed1", tmp_path / "e.safetensors"
    )
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    assert len(jr.load_encoder(file, trust_code=True)(np.ones((2, 8, 8)))) == 2
    assert not any(scratch.iterdir())


def test_there_is_one_row_for_each_distinct_reference(tmp_path):
    images_command(tmp_path)
    config = {"settings": {"a": {}, "b": {"data.std": 22.0}, "c": {"encoder.width": 32}}}
    names = [
        s.name
        for s in make_sweep(
            "quick", config=config, overrides={"data": f"{tmp_path}/bars.npz"}
        ).settings
    ]
    assert names[3:] == [
        "untrained",
        "raw",
        "constant",
        "untrained+data.std=22.0",
        "untrained+encoder.width=32",
    ]


def rows_of(metric, **scores):
    usual = {"seed": 1, "probe": "ridge", "target": "y", "metric": metric}
    trained = {"step": 9, "copy": "online"}
    return score_table(
        usual
        | {"setting": name, "score": score, "step": 0, "copy": "none"}
        | (trained if name == "simclr" else {})
        for name, score in scores.items()
    )


def test_the_headline_names_the_best_reference():
    scores = rows_of("accuracy", simclr=0.735, untrained=0.695, raw=0.815, constant=0.1)
    sentence, _ = lead(scores, {name: {"objective": name} for name in scores.setting})
    assert "0.735, against 0.815 for raw, the best reference" in sentence


def test_small_movements_keep_their_figures_and_rounding_ties():
    scores = rows_of("movement", simclr=1.23e-4, untrained=1e-32, raw=3e-32)
    assert summary(scores, [], None).score.tolist() == ["0.000123", "0", "0"]
    figure = plots.logged([("a", pd.DataFrame({"x": [0.99991, 0.99992]}))], {"x": "x"}, {"a": "k"})
    figure.draw_without_rendering()
    assert not figure.axes[0].yaxis.get_offset_text().get_text()
