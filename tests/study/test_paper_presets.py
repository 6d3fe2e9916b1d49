import dataclasses

import jax
import numpy as np
import pytest

from jepa_readability.graph.papers.evaluate import EmbeddedCorpus
from jepa_readability.graph.papers.presets import LADDER, SEALED_CANDIDATES, SETTINGS, resolve
from jepa_readability.graph.papers.study import PaperSetting
from jepa_readability.graph.papers.synthetic import Synthetic
from jepa_readability.runtime.errors import InputError


def configs(names, overrides=None, synthetic=False):
    keys = resolve(names, overrides or {}, synthetic)[0]
    return {name: PaperSetting.create(name, k).identity for name, k in keys.items()}


def setting(name, overrides=None):
    return PaperSetting.create(name, configs([name], overrides)[name])


def test_named_settings_are_valid_and_distinct():
    found = configs(SETTINGS)
    assert found.pop("sealed") in [found[name] for name in SEALED_CANDIDATES]
    assert len({repr(config) for config in found.values()}) == len(found)
    for name, config in found.items():
        assert (config.get("model.leaks") == "none") == name.startswith("sealed")
    assert all(found[name]["model.leaks"] == "both" for name in LADDER)


@pytest.mark.parametrize("kind", ["repaired", "sealed"])
def test_regression_changes_only_the_loss(kind):
    repair = "repaired" if kind == "repaired" else "sealed_repaired"
    found = configs([repair, f"{kind}_regression"])
    assert found[f"{kind}_regression"] == found[repair] | {"model.loss": "cosine"} != found[repair]


@pytest.mark.parametrize(
    "name", ["vicreg", "hyperbolic_mean", "hyperbolic_4", "mixed_infonce", "rel_hetero_vicreg"]
)
def test_the_ladder_s_losses_fit_their_models(name):
    data = EmbeddedCorpus(*Synthetic(papers=30, width=8).generate(), "synthetic")
    objective = dataclasses.replace(setting(name, {"model.depth": 0}), data=data).objective
    graphs = data.graphs
    loss, _ = jax.eval_shape(
        lambda: objective.init_with_output(jax.random.key(0), graphs, method=lambda m, b: m(b, m))
    )
    assert (loss.shape, loss.dtype) == ((), np.float32)


def test_overrides_beat_settings_but_leave_the_control_its_recipe():
    overrides = {"model.center": "false", "train.steps": "1e3", "inputs": "raw"}
    found = configs(["repaired"], overrides)
    assert [found["repaired"][key] for key in overrides] == [False, 1000, "raw"]
    control = found["positive_control"]
    assert (control["train.steps"], control["inputs"]) == (1000, "standardised")
    assert resolve(None, {"synthetic.papers": "99"}, True)[1] == dataclasses.replace(
        Synthetic(), papers=99
    )


def test_schedules():
    constant, cosine = (setting(name).optimizer for name in ("baseline", "repaired"))
    updates = np.array([15, 30, 315, 600]) - 1
    np.testing.assert_allclose(constant.learning_rate_at(updates), 1e-3)
    np.testing.assert_allclose(cosine.learning_rate_at(updates), [5e-4, 1e-3, 5e-4, 0], atol=1e-9)


@pytest.mark.parametrize(
    ("names", "overrides", "message"),
    [
        (["repair"], {}, "Did you mean repaired"),
        ([], {}, "at least one setting"),
        (None, {"depth": 1}, "Did you mean model.depth"),
        (None, {"model.depth": 4}, "between 0 and 3"),
        (None, {"model.width": 30}, "multiple of 4"),
        (None, {"train.steps": 0}, "train.steps must be between"),
        (None, {"model.leaks": "both"}, "tells its protocol"),
        (["sealed"], {"model.cue": "walk"}, "needs cue=aspect"),
        (["sealed"], {"model.target": "rel_hetero"}, "holds visible text"),
        (["rel_hetero"], {"model.anchors": 0}, "mean is always 0"),
        (None, {"synthetic.papers": 50}, "not `corpus`"),
    ],
)
def test_mistakes(names, overrides, message):
    with pytest.raises(InputError, match=message):
        configs(names, overrides)
