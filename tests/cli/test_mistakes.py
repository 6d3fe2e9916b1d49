import io
import re
import sys

import pytest

from jepa_readability.cli import graph, status
from jepa_readability.cli.main import COMMANDS, main
from jepa_readability.graph.papers.presets import DEFAULTS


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
        ("--config.measure.probes=svm", "measure.probes"),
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


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run --dry_run --workdir=w --minutes=60", "--minutes needs --executor"),
        ("run --dry_run --workdir=w --jobs=0", "--jobs needs --executor"),
        ("run --dry_run --workdir=w --executor=local --sbatch=a=b", "needs --executor=slurm"),
        ("run --dry_run --workdir=w --executor=pbs", "slurm, local"),
        ("run --dry_run --workdir=w --executor=", "--executor is empty"),
        ("run --dry_run --workdir=w --preset=", "--preset is empty"),
        ("run --dry_run --workdir=w --stages=report --stop_at=5", "--stop_at needs"),
        ("run --dry_run --workdir=w --stages=report --shard=0/2", "--shard needs"),
        ("run --dry_run --workdir=w --config.mae.mask_ratio=0.5", "reads mae.mask_ratio"),
        ("run --dry_run --workdir=w --config.measure.steps=301", "ends at step 300"),
        ("run --dry_run --workdir=w --settings=simclr_shared --config.measure.copies=ema", "EMA"),
        ("run --list --dry_run --seeds=3", "no use for --seeds, --dry_run"),
        ("graph --list --config.model.width=8", "no use for --config.model.width"),
        ("graph --corpus=c.csv --write_texts=t.json --workdir=w", "no use for --workdir"),
        ("graph --workdir=w --steps=0 --config.train.steps=6", "only one"),
        ("graph --workdir=w --corpus=c.csv --features=", "--features is empty"),
        ("graph --workdir=w --corpus=c.csv --columns=id=a,id=b", "twice"),
        ("graph --workdir=w --seeds=x --config.model.anchors=4", "model.loss is hyperbolic"),
        ("status a --workdir=b", "once"),
        ("report a --workdir=b", "once"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(refusal, tmp_path, monkeypatch, line, cause):
    monkeypatch.chdir(tmp_path)
    assert cause in refusal(*line.split())
    assert not list(tmp_path.iterdir())


def test_a_key_of_the_scale_that_nothing_reads_is_named(tmp_path, capsys):
    keys = "--config.masks.targets=2", "--config.probe.steps=9", "--config.probe.events=360"
    main(["run", "--dry_run", f"--workdir={tmp_path}", "--settings=raw", *keys])
    assert "No setting or probe here reads masks.targets, probe.steps." in capsys.readouterr().err


def test_output_survives_an_encoding_without_its_symbols(monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr(sys, "stdout", stdout)
    monkeypatch.setattr(status, "execute", lambda *_: print("2 × σ"))
    main(["status"])
    assert stdout.buffer.getvalue().decode("cp1252") == "2 × \\u03c3\n"


@pytest.mark.parametrize("error", [RuntimeError("RESOURCE_EXHAUSTED: 9 GB"), MemoryError()])
def test_graph_s_advice_on_memory_names_keys_that_it_takes(refusal, monkeypatch, error):
    def exhausted(*_):
        raise error

    monkeypatch.setattr(graph, "execute", exhausted)
    keys = re.findall(r"\w+\.\w+", refusal("graph"))
    assert keys and set(keys) <= DEFAULTS.keys()
