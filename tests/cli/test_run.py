import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import submitit  # noqa: F401  Imported mid-test, its logging set-up closes pytest's stderr.

import jepa_readability
from jepa_readability.cli.main import main
from jepa_readability.training.run_folder import RunFolder
from tests import tiny

ROOT = Path(__file__).parents[2]
RUN = f"settings/{tiny.SETTING}/seed1"


def words(workdir, *more, **changes):
    changes = {"measure.steps": 20, "measure.probes": "linear,movement"} | changes
    chosen = f"--settings={tiny.SETTING}", "--seeds=1,2", f"--workdir={workdir}"
    return ["run", *chosen, *tiny.flags(**changes), *more]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("study")
    main(words(workdir))
    return workdir


@pytest.fixture
def copy(study, tmp_path):
    return shutil.copytree(study, tmp_path / "copy")


@pytest.fixture
def same_devices(monkeypatch):
    """Lets other processes reuse what this one has compiled."""
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", str(jax.local_device_count()))


def test_a_study_has_scores_references_audits_and_a_page(study):
    results = pd.read_csv(study / "results.csv")
    linear = results[results.probe == "linear"]
    encoders = set(linear[["setting", "seed", "step", "copy"]].itertuples(index=False, name=None))
    trained = {(tiny.SETTING, seed, step, "ema") for seed in (1, 2) for step in (20, 40)}
    references = {("untrained", 1, 0, "none"), ("untrained", 2, 0, "none"), ("raw", 0, 0, "none")}
    assert encoders == trained | references and len(linear) == 7 * 2 * 3
    assert (linear.low < linear.high).all() and not results.collapsed.any()
    metrics = RunFolder(study / RUN).metrics()
    assert [row["step"] for row in metrics if "bits" in row] == [0, 20, 40]
    assert metrics[-1]["loss"] < metrics[1]["loss"]
    page = (study / "report.html").read_text()
    assert "too short to test" in page and "more readable than any trained" in page
    assert page.count('src="data:image/png') == len(list(study.glob("figures/*.pdf"))) == 9


def test_only_the_gap_preset_s_page_says_how_its_world_differs(copy, command):
    assert "not the paper's experiment" not in (copy / "report.html").read_text()
    versions = json.loads((copy / "versions.json").read_text())
    (copy / "versions.json").write_text(json.dumps([x | {"preset": "gap"} for x in versions]))
    command("report", f"--workdir={copy}")
    assert "not the paper's experiment" in (copy / "report.html").read_text()


def test_probe_and_load_encoder_open_a_run(study, command):
    flags = "--events=240", "--spots=30", "--checkpoint=20", "--config.probe.noise=0,0.1", "--json"
    scores = json.loads(command("probe", f"--encoder={study / RUN}", *flags))["scores"]
    stored = pd.read_csv(study / "results.csv").query("seed == 1 and step == 20 and noise == 0")
    assert scores == pytest.approx(
        stored[stored.probe == "linear"].set_index("target").score.to_dict()
    )
    images = np.random.default_rng(0).random((3, 16, 16, 4))
    default, ema, online = (
        jepa_readability.load_encoder(study / RUN, copy=c)(images)
        for c in ("default", "ema", "online")
    )
    assert ema.shape == (3, 16, 8) and np.array_equal(default, ema) and not np.allclose(ema, online)


@pytest.mark.slow
def test_killing_it_again_and_again_changes_no_result(study, tmp_path, same_devices):
    arguments = words(tmp_path, "--stages=train,measure", **{"record.save_seconds": 0})
    for sign in ("checkpoints/*tmp*", "checkpoints/25", "measurements/*.json"):
        process = subprocess.Popen([sys.executable, "-m", "jepa_readability", *arguments])
        while not any((tmp_path / RUN).glob(sign)):
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
        process.wait()
    main(arguments)
    assert (tmp_path / "results.csv").read_bytes() == (study / "results.csv").read_bytes()
    resumed, unbroken = RunFolder(tmp_path / RUN), RunFolder(study / RUN)
    assert resumed.metrics() == unbroken.metrics()
    jax.tree.map(np.testing.assert_array_equal, resumed.restore(40), unbroken.restore(40))


def test_new_seeds_are_the_only_new_work(copy, command):
    before = {p: p.stat().st_mtime_ns for p in (copy / RUN).rglob("*")}
    more = words(copy, "--seeds=1,2,3,4", "--stages=train")
    listed = [line.split() for line in command(*more, "--dry_run").splitlines()]
    assert [row[2] for row in listed if row[0] == tiny.SETTING] == ["0", "0", "40", "40"]
    command(*more, "--stop_at=10")
    states = [line.split()[2:4] for line in command("status", copy).splitlines() if "ijepa" in line]
    assert states == [["done", "40/40"]] * 2 + [["stopped", "10/40"]] * 2
    assert before == {p: p.stat().st_mtime_ns for p in (copy / RUN).rglob("*")}


def test_a_changed_config_is_refused_with_what_differs(copy, refusal):
    assert "train.steps was 40 and is now 50" in refusal(*words(copy, **{"train.steps": 50}))
    assert "probe.events was 240 and is now 360" in refusal(*words(copy, **{"probe.events": 360}))


@pytest.mark.slow
def test_jobs_give_the_same_results(study, tmp_path, command, same_devices):
    command(*words(tmp_path, "--executor=local", "--jobs=2", "--seeds=1,2,3,4"))
    launched, direct = (pd.read_csv(folder / "results.csv") for folder in (tmp_path, study))
    pd.testing.assert_frame_equal(launched[launched.seed < 3].reset_index(drop=True), direct)
    assert set(launched.seed) == {0, 1, 2, 3, 4} and (tmp_path / "report.html").exists()


@pytest.mark.slow
def test_an_objective_of_ones_own(tmp_path, command, refusal):
    own = shutil.copytree(ROOT / "experiments/own_objective", tmp_path / "own")
    flags = tiny.flags(**{"custom.covariance": 2.0, "train.learning_rate": "0.01,0.01,0.01"})
    arguments = (
        "run",
        f"--config={own}/config.py",
        f"--workdir={tmp_path}/study",
        "--seeds=1",
        *flags,
    )
    assert "vicreg" in command(*arguments, "--stages=train,measure")
    metrics = RunFolder(tmp_path / "study/settings/vicreg/seed1").metrics()
    assert (
        np.mean([r["loss"] for r in metrics[-10:]]) < metrics[1]["loss"] and "bits" in metrics[-1]
    )
    assert "custom.colour" in refusal(*arguments, "--config.custom.colour=red")
    (own / "vicreg.py").write_text((own / "vicreg.py").read_text().replace("1e-4", "1e-3"))
    assert "objective_source was" in refusal(*arguments)
