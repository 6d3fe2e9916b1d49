from pathlib import Path

import pandas as pd
import pytest

import jepa_readability as jr

RESULTS = Path(__file__).parents[2] / "experiments/results"


@pytest.mark.parametrize("name", ["ijepa_shared_default", "ijepa_shared_wider"])
@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_a_shipped_encoder_gives_the_committed_linear_scores(name):
    rows = pd.read_csv(RESULTS / "trajectory.csv").query("setting == @name and probe == 'linear'")
    committed = rows.query("step == step.max() and noise == 0").set_index("target").score
    found = jr.probe(RESULTS / f"{name}.safetensors", overrides={"probe.noise": [0]})
    # Another processor rounds differently, which moves a median a little.
    assert dict(found.set_index("target").score) == pytest.approx(dict(committed), abs=0.003)
