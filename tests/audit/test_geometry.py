import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize

from jepa_readability.audit.moments import moments
from jepa_readability.audit.spectra import alpha_req, rank_within, spectra
from jepa_readability.audit.variance import shares


def bank(seed, count, width, offset=1.0):
    rng = np.random.default_rng(seed)
    category, instance = rng.integers(3, size=count), rng.integers(count // 4, size=count)
    rows = rng.standard_normal((count, width)) / np.arange(1, width + 1) ** 0.7
    rows += 0.3 * rng.standard_normal((3, width))[category] + offset
    rows += 0.2 * rng.standard_normal((count, width))[instance]
    return rows.astype(np.float32), {"category": category, "instance": instance}


def perplexity(values):
    return np.exp(stats.entropy(np.maximum(values, 0)))


def means(rows, names):
    return pd.DataFrame(rows).groupby(names).transform("mean").to_numpy()


# More rows than a block, fewer rows than columns, and a mean far above the spread.
BANKS = [(5000, 24, 1), (60, 100, 1), (900, 300, 1), (500, 24, 1000)]


@pytest.mark.parametrize("count, width, offset", BANKS)
def test_spectra_agree_with_float64(count, width, offset):
    stored, names = bank(0, count, width, offset)
    rows = stored.astype(np.float64)

    def variances(x):
        return PCA(svd_solver="full").fit(x).explained_variance_

    top = variances(rows)[: min(256, count - 1)]
    centres = means(rows, names["instance"])
    within = np.cov((rows - centres).T, bias=True) + 1e-4 * np.eye(width)
    size, spread = np.linalg.norm(rows.mean(0)), np.linalg.norm(rows - rows.mean(0), axis=1).mean()
    wanted = {
        "rank": np.mean([perplexity(variances(rows[names["category"] == k])) for k in range(3)]),
        "pooled_rank": perplexity(variances(rows)),
        "rankme": perplexity(linalg.svdvals(rows)),
        "alpha_req": -stats.linregress(np.log(np.arange(len(top)) + 1), np.log(top)).slope,
        "lidar": perplexity(linalg.eigh(np.cov(centres.T, bias=True), within, eigvals_only=True)),
        "dc_ratio": size / spread,
        "dc_energy": size**2 / (size**2 + spread**2),
        "spectrum": top / variances(rows).sum(),
    }
    for key, value in spectra(stored, **names).items():
        np.testing.assert_allclose(value, wanted[key], rtol=1e-5, err_msg=key)


@pytest.mark.parametrize("count, width, offset", BANKS)
def test_shares_agree_with_float64(count, width, offset):
    stored, names = bank(0, count, width, offset)
    rows = normalize(stored.astype(np.float64))
    wanted = [means(rows, codes).var(0).sum() / rows.var(0).sum() for codes in names.values()]
    np.testing.assert_allclose(shares(stored, **names)[:2], wanted, rtol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_geometry_ignores_rotation_scale_row_order_and_block_size(seed):
    rows, names = bank(seed, 400, 12)
    order = np.random.default_rng(seed).permutation(400)

    def measures(rows, names):
        found = spectra(rows, **names) | shares(rows, **names)._asdict()
        return {key: value for key, value in found.items() if key != "spectrum"}

    base = measures(rows, names)
    turned = rows @ stats.ortho_group.rvs(12, random_state=seed)
    assert measures(turned, names) == pytest.approx(base, rel=1e-4)
    moved = {key: value[order] for key, value in names.items()}
    assert measures(rows[order], moved) == pytest.approx(base, rel=1e-4)
    for scale in (1e-20, 1e20):  # Only LiDAR's ridge has a scale of its own.
        found = measures(rows * np.float32(scale), names)
        assert found | {"lidar": base["lidar"]} == pytest.approx(base, rel=1e-4)
    np.testing.assert_allclose(moments(rows, block=7).eigenvalues, moments(rows).eigenvalues)


def test_rounding_adds_nothing_to_the_rankme_of_wide_rows_of_low_rank():
    rng = np.random.default_rng(0)
    rows = np.float32(rng.standard_normal((600, 2)) @ rng.standard_normal((2, 384)))
    assert spectra(rows)["rankme"] == pytest.approx(2, abs=0.01)


def test_alpha_req_recovers_a_power_law():
    assert alpha_req(np.arange(1.0, 500) ** -1.3) == pytest.approx(1.3)


def test_constant_rows_use_no_direction():
    rng = np.random.default_rng(0)
    rows = np.float32(rng.standard_normal(32) * (1 + 1e-7 * rng.standard_normal((90, 32))))
    names = {"category": np.arange(90) % 3, "instance": np.arange(90) // 3}
    found = spectra(rows, **names)
    assert (found["rank"], found["pooled_rank"], found["lidar"]) == (0, 0, 0)
    assert found["dc_energy"] == pytest.approx(1)
    assert shares(rows, **names) == (0, 0, True)


def test_a_category_of_one_row_has_no_rank_to_average():
    rows, _ = bank(0, 100, 8)
    assert rank_within(rows, np.arange(100) == 0) == pytest.approx(rank_within(rows[1:]))
