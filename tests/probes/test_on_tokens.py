import numpy as np
import pandas as pd
import pytest

import jepa_readability
from jepa_readability.report.layers import as_text

ROWS = 2400


def scores(tokens, factors, probe, **arguments):
    rows = jepa_readability.probe(embeddings=tokens, factors=factors, probe=probe, **arguments)
    return rows, rows[(rows.setting == "embeddings") & rows.metric.isin(["r2", "accuracy"])]


def test_noise_hides_a_faint_factor_as_the_closed_form_says():
    y = np.random.default_rng(1).normal(size=ROWS)
    # Tokens of mean 0 and variance 1, which y moves by 0.01 along a unit vector.
    tokens = np.tile([1.0, -1, 1, -1], (ROWS, 4, 1)) + 0.005 * y[:, None, None] * [1, 1, -1, -1]
    levels = (0.0, 0.02, 0.3)
    whole, rows = scores(tokens, {"y": y}, "linear", overrides={"probe.noise": levels})
    expected = [0.01**2 / (0.01**2 + level**2 / 4) for level in levels]
    assert rows.normalised_score.tolist() == pytest.approx(expected, abs=0.07)
    assert "by the noise added" in as_text(whole)


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_attention_finds_the_marked_token_that_pooling_loses():
    rng = np.random.default_rng(0)
    tokens, marked = rng.normal(size=(ROWS, 9, 8)), rng.integers(9, size=ROWS)
    tokens[..., 1] = 4 * (np.arange(9) == marked[:, None])
    y = tokens[np.arange(ROWS), marked, 0]
    factors = {"y": np.where(np.arange(ROWS) % 7, 100 + y, np.nan), "none": rng.normal(size=ROWS)}
    factors["sign"] = np.where(y > 0, "up", "down")
    found = scores(tokens, factors, "attention", steps=300)[1].set_index("target").score
    assert found.y > 0.8 and found["sign"] > 0.85 and found["none"] < 0.03
    assert scores(tokens, factors, "ridge")[1].score.iloc[0] < 0.2


@pytest.mark.slow
def test_a_study_of_images_draws_its_noise_curve(tmp_path):
    np.savez(tmp_path / "x.npz", images=np.random.default_rng(0).random((240, 8, 8)))
    keys = {"measure.probes": "linear,attention", "probe.steps": 2, "encoder.depth": 1}
    arguments = {"settings": ["untrained"], "seeds": [1], "plant": "pattern:1", "overrides": keys}
    jepa_readability.run(tmp_path / "study", data=tmp_path / "x.npz", **arguments)
    rows = pd.read_csv(tmp_path / "study/results.csv")
    assert rows.groupby("probe").size().to_dict() == {"attention": 1, "linear": 5}
    assert (tmp_path / "study/figures/noise.png").exists()
