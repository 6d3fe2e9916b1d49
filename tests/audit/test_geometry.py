import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize

from jepa_readability.audit.geometry import alpha_req, lidar, rank_within, shares
from jepa_readability.audit.geometry import spectra as pooled_spectra
from jepa_readability.audit.linalg import covariance, moments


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


def spectra(rows, category=None, instance=None):
    spread = covariance(rows)
    codes = None if instance is None else np.unique(instance, return_inverse=True)[1]
    named = {"rank": rank_within(rows, category), "lidar": lidar([rows], codes)}
    return pooled_spectra(spread, spread.moments(axes=True)) | named


def weighted_slope(eigenvalues):
    """By the normal equations, over ranks 11 to 100."""
    ranks = np.arange(11, min(len(eigenvalues), 100) + 1)
    x = np.stack([-np.log(ranks), np.ones(len(ranks))])
    return np.linalg.solve(x / ranks @ x.T, x / ranks @ np.log(eigenvalues[ranks - 1]))[0]


def plain_lidar(rows, instance):
    centres = means(rows, instance)
    within = (rows - centres).T @ (rows - centres) / (len(rows) - len(set(instance)))
    within += 1e-4 * np.eye(len(within))
    return perplexity(linalg.eigh(np.cov(centres.T), within, eigvals_only=True))


# More rows than a block, fewer rows than columns, and a mean far above the spread.
BANKS = [(5000, 24, 1), (60, 100, 1), (900, 300, 1), (500, 24, 1000)]


@pytest.mark.parametrize("count, width, offset", BANKS)
def test_spectra_agree_with_float64(count, width, offset):
    stored, names = bank(0, count, width, offset)
    rows = stored.astype(np.float64)

    def variances(x):
        return PCA(svd_solver="full").fit(x).explained_variance_

    size, spread = np.linalg.norm(rows.mean(0)), np.linalg.norm(rows - rows.mean(0), axis=1).mean()
    wanted = {
        "rank": np.mean([perplexity(variances(rows[names["category"] == k])) for k in range(3)]),
        "pooled_rank": perplexity(variances(rows)),
        "rankme": perplexity(linalg.svdvals(rows)),
        "alpha_req": weighted_slope(variances(rows)[: count - 1]),
        "lidar": plain_lidar(rows, names["instance"]),
        "dc_ratio": size / spread,
        "dc_energy": size**2 / np.mean(np.sum(rows**2, 1)),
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
    rows, names = bank(seed, 400, 24)
    order = np.random.default_rng(seed).permutation(400)

    def measures(rows, names):
        return spectra(rows, **names) | shares(rows, **names)._asdict()

    base = measures(rows, names)
    turned = rows @ stats.ortho_group.rvs(24, random_state=seed)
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


def test_alpha_req_is_null_where_only_rounding_is_left_to_fit():
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((600, 3)) @ rng.standard_normal((3, 128))
    assert spectra(rows.astype(np.float16))["alpha_req"] is None
    assert alpha_req(np.ones(19)) is None


# Several blocks of instances; rows fewer than the width in one view, and in both together.
@pytest.mark.parametrize("count, width", [(5000, 8), (60, 100), (30, 100)])
@pytest.mark.parametrize("each", [1, 2])
def test_lidar_takes_a_query_and_its_candidate_as_views_of_one_instance(count, width, each):
    candidate, _ = bank(0, count, width)
    query = candidate + 0.3 * bank(1, count, width)[0]
    instance = np.arange(count) % (count // each)
    wanted = plain_lidar(np.vstack([query, candidate]).astype(float), np.tile(instance, 2))
    found = lidar([query, candidate], None if each == 1 else instance)
    assert found == pytest.approx(wanted, rel=1e-5)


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
