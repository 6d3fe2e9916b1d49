import pytest

from jepa_readability.cli.main import COMMANDS


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_flags_and_an_example(command, name):
    text = command(name, "--help")
    assert f"jepa-readability {name}" in text and "\nflags:\n  --" in text


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--settings=ijepa_shared_wide", "Did you mean ijepa_shared_wider"),
        ("--preset=huge", "quick, desk, paper"),
        ("--seeds=1,x", "whole number"),
        ("--seeds=-1", "between 0"),
        ("--stages=tain", "train, measure, report"),
        ("--stop_at=0", "stop_at"),
        ("--shard=2/2", "index"),
        ("--sbatch=partition=gpu", "--executor"),
        ("--colour=red", "colour"),
        ("--config=absent.py", "no config file"),
        ("--config.train.step=5", "Did you mean train.steps"),
        ("--config.train.steps=0", "train.steps"),
        ("--config.train.batch=1e9", "train.batch"),
        ("--config.train.learning_rate=0.1", "(start, peak, end)"),
        ("--config.world.cells=30", "encoder.patch"),
        ("--config.world.energy_min=1e9", "world.energy_min"),
        ("--config.world.spread=nan", "must be a number"),
        ("--config.encoder.heads=3", "multiple"),
        ("--config.views.condition=same", "views.condition"),
        ("--config.masks.context_min=60", "masks.context_min"),
        ("--config.measure.probes=mlp", "measure.probes"),
        ("--config.probe.events=10", "probe.events"),
        ("--config.plan.deterministic=maybe", "true or false"),
        ("--config.custom.weight=1", "no setting names one"),
        ("--config.objective=absent.py:Mine", "no file"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(refusal, tmp_path, flag, cause):
    assert cause in refusal("run", f"--workdir={tmp_path}/study", flag)
    assert not list(tmp_path.iterdir())


def test_unusable_folders(refusal, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    for folder, cause in [
        (tmp_path / "results.csv/inside", "Can't write"),
        (tmp_path, "someone else's"),
        ("gs://bucket/study", "only local paths"),
    ]:
        assert cause in refusal("run", "--settings=raw", f"--workdir={folder}")
    assert "not a study's folder" in refusal("report", tmp_path)
    assert (tmp_path / "results.csv").read_text() == "mine"
