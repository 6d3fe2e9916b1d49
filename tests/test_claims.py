import numpy as np
import pandas as pd
import pytest

from experiments.claims import SEEDS, SETTINGS
from experiments.claims_results import MAE, NARROW, WIDER, holm, outcomes
from jepa_readability.showers import report


@pytest.fixture
def published():
    """Five close runs of each setting, at the paper's medians."""
    folder = report.__file__.removesuffix("report.py")
    rows = pd.read_csv(f"{folder}published_scores.csv", comment="#")
    rows = rows.query("probe == 'attention' and probe_spots == 1000 and epochs in (0, 499)")
    rows = rows.set_index("setting").loc[list(SETTINGS)]
    movement = pd.read_csv(f"{folder}published_movement.csv", comment="#", index_col="setting")
    medians = {"attention z1": rows.z1_median, "linear z1": rows.z1_median}
    medians["linear energy"] = rows.energy_median
    medians["linear z1 less energy"] = rows.z1_median - rows.energy_median
    medians["movement movement"] = movement["median"][rows.index]
    runs = {seed: pd.DataFrame(medians) + 1e-5 * seed for seed in SEEDS}
    return pd.concat(runs).swaplevel()


def test_the_published_figures_bear_out_every_claim(published):
    found = outcomes(published)
    assert set(found.outcome) == {"holds"}
    np.testing.assert_allclose(found.corrected, 9 / 252)


def test_a_reversed_claim_fails_and_an_unfinished_one_is_undecided(published):
    found = outcomes(published.rename({NARROW: WIDER, WIDER: NARROW}).drop((MAE, SEEDS[0])))
    assert (found.outcome.iloc[0], found.outcome.iloc[6]) == ("fails", "undecided")


def test_holm():
    np.testing.assert_allclose(holm(np.array([0.04, 0.01, 0.03, 0.5])), [0.09, 0.04, 0.09, 0.5])
