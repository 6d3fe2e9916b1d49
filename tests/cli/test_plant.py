import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jepa_readability
from jepa_readability.report import planted
from jepa_readability.report.layers import as_json
from tests import tiny

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = ["encoder.width=8", "encoder.depth=1", "train.batch=16", "audit.every=0", "measure.steps="]
SMALL = ["--seeds=1", *(f"--config.{key}" for key in SMALL)]


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez(
        "noise.npz", images=np.random.default_rng(0).integers(256, size=(600, 8, 8), dtype="u1")
    )
    return "noise.npz"


def test_layers_that_keep_blur_and_drop_the_pattern_are_told_apart(data, tmp_path):
    def layers(images):
        x, rng = images.reshape(len(images), -1), np.random.default_rng(int(images.sum()))
        return [x, x + rng.normal(0, 1000, x.shape), np.ones_like(x), rng.normal(size=x.shape)]

    plant = "pattern:0,0.1,0.3,1,3"
    rows = jepa_readability.probe(layers, data=data, layers="all", plant=plant, plot="curve.png")
    found = as_json(rows)
    assert found["finding"].startswith(
        "At amplitude 3: In layer 1, the planted value is kept. In layer 2, the plant is faint, "
        "whatever the pooling. In layer 3, the network has lost the plant. In layer 4, the plant "
        "is undecided. About"
    )
    # In white noise of 64 pixels, R² is s / (1 + s) for s = 64 a² / 3.
    assert found["thresholds"]["raw"] == pytest.approx((3 / 64) ** 0.5, rel=0.2)
    unplanted = rows[(rows.amplitude == 0) & (rows.setting != "ceiling")]
    assert unplanted.score.max() < 0.05 and (tmp_path / "curve.png").exists()


def test_a_sweep_on_the_command_line(data, command):
    words = "probe", f"--data={data}", "--encoder=untrained", "--plant=sweep", "--events=120"
    assert "The weakest stripes that layer 6 shows" in command(*words)
    assert {row["frequency"] for row in json.loads(command(*words, "--json"))["rows"]} == {1, 2, 3}
    assert Path("planted.png").exists()


def test_one_s_own_plant_on_the_command_line(data, command):
    plant = f"--plant={EXAMPLES}/corner.py:Corner:0,30"
    text = command("probe", f"--data={data}", "--encoder=untrained", plant)
    assert "In layer 6, the planted value is kept" in text and Path("planted.png").exists()


@pytest.mark.slow
def test_a_study_sweeps_amplitudes_on_unlabelled_images(data, command, refusal):
    words = "run", f"--data={data}", "--workdir=study", "--settings=simclr_redrawn", *SMALL
    words += "--config.train.steps=2", "--config.measure.probes=ridge,movement"
    assert "At amplitude 2: In" in command(*words, "--plant=bits:0,2")
    rows = pd.read_csv("study/results.csv").query(
        "metric != 'movement_pooled' and target == 'planted'"
    )
    scores = rows.set_index([rows.setting.str.partition("+")[0], "probe", "amplitude"]).score
    assert scores["ceiling", "ridge", 2] == 15 / 16 > 0.05 > scores["raw", "ridge", 0]
    assert scores["untrained", "movement", 2] > 0 == scores["untrained", "movement", 0]
    assert "holds another config" in refusal(*words, "--plant=pattern:0,2")


@pytest.mark.slow
def test_the_supervised_reference_and_the_pixels_spectrum_read_a_texture(data, command):
    words = (
        "run",
        f"--data={data}",
        "--workdir=study",
        "--settings=raw,untrained,supervised",
        *SMALL,
    )
    words += "--config.encoder.width=32", "--config.encoder.patch=4", "--config.train.steps=600"
    command(*words, "--plant=texture:3", "--config.measure.probes=ridge")
    scores = (
        pd.read_csv("study/results.csv").query("target == 'planted'").set_index("setting").score
    )
    assert scores["supervised"] > 0.6 and scores["raw"] > 0.3
    assert "What is planted" in Path("study/report.html").read_text()


def test_showers_take_a_plant():
    plant = "pattern:0,0.3"
    rows = jepa_readability.probe("raw", preset="tour", events=360, plant=plant)
    scores = rows[rows.target == "planted"].set_index(["setting", "amplitude"]).score
    assert scores["raw", 0] < 0.1 and 0.9 < scores["raw", 0.3] <= scores["ceiling", 0.3] + 0.01


@pytest.mark.slow
def test_a_study_of_showers_plants_bits(tmp_path):
    keys = tiny.CONFIG | {"measure.probes": "ridge,linear,movement"}
    arguments = {"settings": ["ijepa_redrawn_default"], "seeds": [1], "config": keys}
    rows = jepa_readability.run(tmp_path, plant="bits:2", **arguments)
    assert {"planted", "z1", "movement"} <= set(rows.target) and "ceiling" in set(rows.setting)
    assert "What is planted" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_the_supervised_reference_learns_the_shapes_of_showers(tmp_path):
    keys = {"train.steps": 1000, "probe.events": 1200, "measure.references": ()}
    jepa_readability.run(
        tmp_path, preset="tour", settings=["supervised"], seeds=[1], overrides=keys
    )
    log = pd.read_json(tmp_path / "settings/supervised/seed1/metrics.jsonl", lines=True)
    # A constant guess of unit normals loses 1 in each filled slot, and 3 of 4 are filled.
    assert log.loss.tail(10).mean() < 0.6


def test_a_simulator_takes_fields_that_can_be_swept(tmp_path, command):
    (tmp_path / "dot.py").write_text("""
import jax
class Dot:
    def __init__(self, noise=1.0): self.noise = noise
    def sample(self, key): return {"x": jax.random.normal(key)}
    def render(self, key, factors):
        return factors["x"] + self.noise * jax.random.normal(key, (4, 4))
""")
    config = {"grid": {"simulator.noise": [4.0, 8.0]}, "settings": ["raw"], "probe.events": 6000}
    config["measure.probes"] = "ridge"
    data, stages = f"{tmp_path}/dot.py:Dot", ["measure"]
    rows = jepa_readability.run(tmp_path / "study", data=data, config=config, stages=stages)
    expected = 16 / (16 + rows["simulator.noise"] ** 2)
    assert len(rows) == 2 and rows.score.tolist() == pytest.approx(expected.tolist(), abs=0.06)


def test_a_threshold_is_where_the_score_stays_above_half_the_top():
    lines = {"ceiling": [0.5, 0.7, 0.8], "late": [0.5, 0.2, 0.6], "never": [0, 0.1, 0.3]}
    rows = [(k, x, y) for k in lines for x, y in zip((0.01, 0.1, 10), lines[k], strict=True)]
    found = planted.thresholds(pd.DataFrame(rows, columns=["encoder", "amplitude", "score"]))
    assert found == pytest.approx({"ceiling": 0.01, "late": 1, "never": np.nan}, nan_ok=True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("probe --encoder=raw --probe=linear --plant=pattern:1", "reads particles"),
        ("probe --embeddings=noise.npz --factors=noise.npz --plant=pattern:1", "no saved file"),
        ("probe --data=noise.npz --encoder=raw --plant=stripes:1", "pattern, texture, bits"),
        ("probe --data=noise.npz --encoder=hf:any --plant=bits:2", "adds channels"),
        ("probe --data=noise.npz --encoder=raw --plant=sweep --probe=knn", "reader of its own"),
        ("run --workdir=study --data=noise.npz --plant=sweep", "is for `probe`"),
        ("run --workdir=study --data=noise.npz --settings=supervised", "Give --plant"),
        ("run --workdir=study --data=noise.npz --config.simulator.noise=1", "simulator.noise"),
    ],
)
def test_a_plant_that_can_t_be_used_is_refused(data, refusal, words, message):
    assert message in refusal(*words.split())
    assert not Path("study").exists()
