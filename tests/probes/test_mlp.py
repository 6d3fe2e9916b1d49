import numpy as np
import pytest

import jepa_readability as jr


@pytest.mark.usefixtures("optimised")
def test_it_reads_a_product_up_to_its_noise_where_ridge_reads_nothing():
    rng = np.random.default_rng(0)
    z, noise = rng.normal(size=(6000, 4)), rng.normal(size=(2, 6000))
    product = z[:, 0] * z[:, 1]
    factors = {"product": 1e6 + product + noise[0] / 2, "sign": product > 0, "nothing": noise[1]}

    def scores(probe):
        table = jr.score(100 * z + 1000, factors, probe=probe).table
        return table[table.setting == "embeddings"].groupby("target").score.first().to_dict()

    best = {"product": 1 / (1 + 1 / 4), "sign": 1, "nothing": 0}
    assert scores("mlp") == pytest.approx(best, abs=0.04)
    assert scores("ridge") == pytest.approx({"product": 0, "sign": 0.5, "nothing": 0}, abs=0.06)
