from pathlib import Path

import jax
import pytest

from experiments.width_gap import config_of
from experiments.width_gap_results import NARROW, WIDE
from jepa_readability import InputError
from jepa_readability.showers.presets import PUBLISHED
from jepa_readability.study.sweep import make_sweep
from jepa_readability.training import migrate

EXPERIMENTS = Path(__file__).parents[2] / "experiments"


def first(*arguments, **keywords):
    return make_sweep(*arguments, **keywords).settings[0]


@pytest.mark.parametrize(
    ("name", "predictor"), [("default", 94_320), ("deeper", 179_136), ("wider", 354_432)]
)
def test_parameter_counts_are_the_papers(name, predictor):
    trainer = first("paper", [f"ijepa_shared_{name}"]).trainer
    params = trainer.shapes.params
    counts = {part: sum(x.size for x in jax.tree.leaves(tree)) for part, tree in params.items()}
    assert counts == {"encoder": 677_472, "predictor": predictor}


def test_the_29_settings_are_distinct_and_known_as_published_only_at_the_papers_scale():
    assert len(PUBLISHED) == 29
    for setting in make_sweep("paper", PUBLISHED).settings:
        assert setting.published_as("attention") == setting.name
    assert first("desk").published_as("attention") is None
    hasty = first("paper", overrides={"probe.patience": 500})
    assert (hasty.published_as("attention"), hasty.published_as("movement")) == (None, hasty.name)


def test_a_flag_beats_the_file_which_beats_the_setting_which_beats_the_preset():
    file = {"preset": "desk", "settings": ["ijepa_shared_grainy"], "train": {"batch": 8}}
    assert first(config=file).config["views.spots"] == 100
    file |= {"views.spots": 200}
    assert first(config=file).config["views.spots"] == 200
    config = first(config=file, overrides={"views.spots": "3e2"}).config
    assert [config[k] for k in ("views.spots", "train.batch", "encoder.width")] == [300, 8, 64]


def test_heads_scale_with_the_encoder():
    names = [f"ijepa_shared_{name}" for name in ("default", "deeper", "wider")]
    objectives = [s.objective for s in make_sweep("desk", names).settings[:3]]
    assert [(o.predictor_width, o.predictor_depth) for o in objectives] == [
        (32, 1),
        (32, 2),
        (64, 1),
    ]


def test_the_gap_preset_is_the_trial_that_fresh_seeds_confirmed():
    quick = {"measure.probes": ["linear"], "audit.every": 2000, "plan.steps_per_dispatch": 200}
    confirmed = [first(config=config_of("confirm", name) | quick) for name in (NARROW, WIDE)]
    assert [s.config for s in make_sweep("gap").settings] == [s.config for s in confirmed]


@pytest.mark.parametrize("rules", migrate.RULES[:2])
def test_a_gap_study_of_an_earlier_release_keeps_its_seeds_probes_and_audits(rules):
    sweep = make_sweep("gap", rules=rules)
    assert sweep.seeds == (1, 2)
    assert {s.config.measure.probes for s in sweep.settings} == {("linear", "attention")}
    assert {s.config.audit.every for s in sweep.settings} == {500}


def test_a_grid_of_encoders_gets_a_reference_for_each():
    config = {"settings": {"mine": {"base": "byol_shared"}}, "grid": {"encoder.width": [64, 32]}}
    names = {s.name for s in make_sweep(config=config).settings}
    assert {"mine+encoder.width=32", "untrained", "untrained+encoder.width=32"} < names


@pytest.mark.parametrize("count", [1, 3, 4, 50])
def test_shards_share_out_every_run_once(count):
    sweep = make_sweep(seeds=[1, 2, 3])
    runs = [(s.name, n) for i in range(count) for s, seeds in sweep.share(i, count) for n in seeds]
    assert len(runs) == len(set(runs)) == 3 * 3 + 3 + 1


@pytest.mark.parametrize(
    "path", [p for p in sorted(EXPERIMENTS.rglob("*.py")) if "def get_config" in p.read_text()]
)
def test_each_experiment_resolves_and_states_its_command(path):
    assert all(s.objective for s in make_sweep(config=path).settings if s.trains)
    assert f"--config={path.relative_to(EXPERIMENTS.parent)}" in path.read_text()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x = 1", "must define get_config"),
        ("import nothing", "ModuleNotFound"),
        ("get_config = lambda: {'grid': [1]}", "grid must be a dict"),
    ],
)
def test_a_broken_config_file_is_named(tmp_path, source, cause):
    (tmp_path / "config.py").write_text(source)
    with pytest.raises(InputError, match=cause):
        make_sweep(config=tmp_path / "config.py")


def test_a_subclass_of_a_built_in_objective_takes_its_config(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from jepa_readability.objectives import IJEPA\nclass Mine(IJEPA):\n    weight: float = 1"
    )
    setting = first(
        "desk", overrides={"objective": f"{tmp_path}/mine.py:Mine", "custom.weight": "2"}
    )
    mine = setting.objective
    assert (mine.weight, mine.predictor_width, mine.masking.sampler) == (2, 32, "unbiased")
    assert {"custom.weight", "masks.sampler", "objective_source"} < set(setting.identity)
