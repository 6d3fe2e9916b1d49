import jax
import ml_dtypes
import numpy as np
import pytest
from scipy import stats
from scipy.linalg import inv, sqrtm
from scipy.spatial.distance import cdist

from jepa_readability.audit import frames, linalg, retrieval, summaries
from jepa_readability.audit.retrieval import ranks, ranks_from_scores


@pytest.fixture(params=["host", "device"])
def path(request, monkeypatch):
    """Small banks stay in NumPy, so the device's tiles are forced on them too."""
    if request.param == "device":
        monkeypatch.setattr(linalg, "_SMALL", 0)


def bank(seed=0, count=300, width=16, noise=1.5):
    rng = np.random.default_rng(seed)
    candidate = rng.standard_normal((count, width)) * rng.uniform(0.5, 2, width) + 0.5
    query = candidate + noise * rng.standard_normal((count, width))
    names = {
        "category": rng.choice(["a", "b", "c"], count),
        "instance": rng.integers(90, size=count),
    }
    return query.astype(np.float32), candidate.astype(np.float32), names


def cosines(query, candidate):
    return 1 - cdist(query.astype(np.float64), candidate.astype(np.float64), "cosine")


def expected(query, candidate, category=None, instance=None):
    """Rank, pool and margin of each row, by SciPy in float64."""
    count = len(query)
    category = np.zeros(count) if category is None else category
    instance = np.arange(count) if instance is None else instance
    found = []
    for i, scores in enumerate(cosines(query, candidate)):
        others = scores[(category == category[i]) & (instance != instance[i])]
        rank = stats.rankdata(-np.append(scores[i], others))[0]
        found.append((rank, len(others) + 1, (scores[i] - others.mean()) / others.std()))
    return np.transpose(found)


def assert_same_ranks(found, wanted):
    """Cosines within about 1e-6 of each other may tie, which moves a few ranks by a half."""
    np.testing.assert_allclose(found, wanted, atol=0.5)
    assert np.mean(found == wanted) > 0.97


@pytest.mark.parametrize("named", [False, True])
def test_ranks_agree_with_scipy(path, named):
    query, candidate, names = bank(count=600)  # More than one tile of queries.
    names = names if named else {}
    rank, pool, margin = expected(query, candidate, **names)
    found = ranks(query, candidate, block=256, **names)
    assert_same_ranks(found.rank, rank)
    np.testing.assert_array_equal(found.pool, pool)
    np.testing.assert_allclose(found.margin, margin, atol=1e-4)


def test_chosen_rows_ask_the_whole_pool_in_their_own_order(path):
    query, candidate, names = bank()
    rows = [250, 3, 77, 3]
    found = ranks(query, candidate, rows=rows, **names)
    np.testing.assert_array_equal(found[:2], expected(query, candidate, **names)[:2, rows])


@pytest.mark.parametrize("seed", range(3))
def test_ranks_ignore_rotation_scale_row_order_and_block_size(path, seed):
    query, candidate, names = bank(seed)
    rng = np.random.default_rng(seed)
    base = ranks(query, candidate, **names).rank
    turn = stats.ortho_group.rvs(16, random_state=seed)
    assert_same_ranks(ranks(query @ turn, candidate @ turn, **names).rank, base)
    scales = (10 ** rng.uniform(-25, 25, (2, 300, 1))).astype(np.float32)
    assert_same_ranks(ranks(query * scales[0], candidate * scales[1], **names).rank, base)
    order = rng.permutation(300)
    moved = {key: value[order] for key, value in names.items()}
    assert_same_ranks(ranks(query[order], candidate[order], **moved).rank, base[order])
    for block in (7, 256):
        assert_same_ranks(ranks(query, candidate, block=block, **names).rank, base)


def test_duplicates_of_the_gold_item_count_half(path):
    rng = np.random.default_rng(0)
    candidate = rng.standard_normal((50, 768), np.float32).repeat(4, 0)
    query = candidate + 0.3 * rng.standard_normal(candidate.shape, np.float32)
    np.testing.assert_array_equal(ranks(query, candidate).rank, 1 + 3 / 2)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_an_all_equal_bank_never_scores(path, dtype):
    rng = np.random.default_rng(0)
    point, noise = rng.standard_normal(16), rng.standard_normal((200, 16))
    level = 0.1 * max(float(ml_dtypes.finfo(dtype).eps), 1e-6)
    # Both sides share their rounding, which a plain float64 cosine retrieves perfectly.
    for rows in (point + 0 * noise, point * (1 + level * noise)):
        rows = rows.astype(dtype)
        for found in (ranks(rows, rows), *frames.ranks_in_frames(rows, rows).values()):
            np.testing.assert_array_equal(found.rank, 201 / 2)
            np.testing.assert_array_equal(found.margin, 0)
            assert summaries.bits(found) < 0
    stretched = (point * rng.uniform(1, 9, (200, 1))).astype(dtype)
    np.testing.assert_array_equal(ranks(stretched, stretched).rank, 201 / 2)


@pytest.mark.parametrize("width", [16, 768])
def test_a_mean_1000_times_the_spread_keeps_the_ranks(path, width):
    rng = np.random.default_rng(0)
    mean, spread = 1000 * rng.standard_normal(width), rng.standard_normal((400, width))
    noise = np.sqrt(width) / 2 * rng.standard_normal((400, width))
    query, candidate = np.float32(mean + (spread + noise) / noise.std()), np.float32(mean + spread)
    rank = expected(query, candidate)[0]
    found = ranks(query, candidate).rank
    assert np.abs(found - rank).max() <= 2
    assert np.abs(np.log2(found / rank)).mean() < 0.005

    plain = linalg.unit(query) @ linalg.unit(candidate).T
    assert np.abs(np.log2(ranks_from_scores(plain, np.arange(400)).rank / rank)).mean() > 0.5


def test_tight_clusters_in_one_pool_keep_their_ranks(path):
    query, candidate, _ = bank()
    centres = 3000 * np.random.default_rng(0).standard_normal((3, 16), np.float32).repeat(100, 0)
    query, candidate = query + centres, candidate + centres
    rank = expected(query, candidate)[0]
    every = retrieval.hard_pools(candidate)
    for found in (ranks(query, candidate), retrieval.ranks_in_pools(query, candidate, every)[1000]):
        np.testing.assert_allclose(found.rank, rank, atol=1)


def test_a_zero_row_has_cosine_zero():
    rows = np.float32([[1, 0], [0, 0], [1, 3], [-1, 1]])
    query = np.float32([[0, 0], [1, 0], [1, 0], [1, 0]])
    np.testing.assert_array_equal(ranks(query, rows).rank, [2.5, 3, 2, 4])


def test_ranks_from_scores_in_blocks():
    scores = np.random.default_rng(0).integers(6, size=(40, 40))  # Many ties, as BM25 has.
    parts = [ranks_from_scores(scores[s], np.arange(40)[s]) for s in linalg.spans(40, 16)]
    wanted = stats.rankdata(-scores, axis=1).diagonal()
    np.testing.assert_array_equal(retrieval.concatenate(parts).rank, wanted)

    found = ranks_from_scores([[5, 9, 7, 1]], [0], instance=["a", "a", "b", "c"])
    assert (found.rank[0], found.pool[0]) == (2, 3)
    found = ranks_from_scores([[5, 9, 1, 7]], [0], pools=np.array([[2, -1]]))
    assert (found.rank[0], found.pool[0]) == (1, 2)


@pytest.mark.parametrize("count, width", [(300, 16), (45, 64)])
def test_frames_agree_with_numpy(path, count, width):
    query, candidate, names = bank(1, count, width, noise=5)
    found = frames.ranks_in_frames(query, candidate, **names)
    for name in "abc":
        own = names["category"] == name
        mean = candidate[own].mean(0, dtype=np.float64)
        q, c = query[own] - mean, candidate[own] - mean
        top, eye = np.linalg.svd(c)[2], np.eye(width)
        matrices = {
            "centred": eye,
            "without_pc1": eye - top[:1].T @ top[:1],
            "without_pc2": eye - top[:2].T @ top[:2],
            "zca": inv(sqrtm(np.cov(c.T, bias=True) + 1e-5 * eye)),
        }
        for frame, matrix in matrices.items():
            rank = expected(q @ matrix, c @ matrix, instance=names["instance"][own])[0]
            np.testing.assert_allclose(found[frame].rank[own], rank, atol=0.5)


@pytest.mark.parametrize("case", ["plain", "mean", "clusters", "loud", "lengths", "duplicates"])
def test_a_shared_product_gives_each_frames_own_ranks(monkeypatch, case):
    query, candidate, names = bank(count=600)
    rng = np.random.default_rng(1)
    shift = {
        "mean": 1000 * rng.standard_normal(16),
        "clusters": 3000 * rng.standard_normal((3, 16)).repeat(200, 0),
        "loud": 1000 * rng.standard_normal((600, 1)) * rng.standard_normal(16),
    }.get(case, 0)
    scale = 10 ** rng.uniform(-3, 3, (600, 1)) if case == "lengths" else 1
    query, candidate = (np.float32((x + shift) * scale) for x in (query, candidate))
    if case == "duplicates":
        candidate = candidate[np.arange(600) // 4 * 4]
    arguments = {"instance": names["instance"], "stored": True}
    apart = frames.ranks_in_frames(query, candidate, **arguments)
    monkeypatch.setattr(linalg, "_SMALL", 0)
    together = frames.ranks_in_frames(query, candidate, **arguments)
    for name, wanted in apart.items():
        np.testing.assert_allclose(together[name].rank, wanted.rank, atol=1, err_msg=name)
        assert summaries.bits(together[name]) == pytest.approx(summaries.bits(wanted), abs=0.005)
        np.testing.assert_array_equal(together[name].pool, wanted.pool)
    np.testing.assert_allclose(together["stored"].margin, apart["stored"].margin, atol=1e-3)


def test_no_frame_rescues_constant_queries():
    _, candidate, _ = bank()
    for found in frames.ranks_in_frames(np.ones_like(candidate), candidate).values():
        assert summaries.bits(found) == pytest.approx(0, abs=1e-3)


def test_hard_pools_are_nearest_neighbours_topped_up_at_random(path):
    query, candidate, names = bank()
    rng = np.random.default_rng(1)
    reference, group = rng.standard_normal((300, 16)), rng.integers(4, size=300)
    found = retrieval.hard_pools(reference, group=group, size=40, block=256, **names)
    near, nearness = cosines(reference, reference), []
    for i, pool in enumerate(found):
        allowed = (names["category"] == names["category"][i]) & (
            names["instance"] != names["instance"][i]
        )
        mates = np.flatnonzero(allowed & (group == group[i]))
        np.testing.assert_array_equal(pool[: len(mates)], mates[np.argsort(-near[i, mates])])
        assert allowed[pool].all() and len(set(pool)) == 40
        nearness += list(near[i, pool[len(mates) :]])
    assert abs(np.mean(nearness)) < 0.02  # The nearest outsiders would average about 0.3.
    np.testing.assert_array_equal(
        retrieval.hard_pools(reference, group=group, size=40, block=7, **names), found
    )

    scores = cosines(query, candidate)
    for k, result in retrieval.ranks_in_pools(
        query, candidate, found, sizes=(2, 40), **names
    ).items():
        rivals = np.take_along_axis(scores, found[:, :k], 1)
        assert_same_ranks(result.rank, 1 + (rivals > scores.diagonal()[:, None]).sum(1))
        np.testing.assert_array_equal(result.pool, k + 1)


def test_a_hard_pool_larger_than_its_category_is_the_category():
    query, candidate, names = bank()
    found = retrieval.hard_pools(candidate, rows=[5, 9], **names)
    hard = retrieval.ranks_in_pools(query, candidate, found, rows=[5, 9], **names)[1000]
    np.testing.assert_array_equal(hard[:2], expected(query, candidate, **names)[:2, [5, 9]])


def precisions(function, arguments, platform):
    """For each product in the lowered code, whether it asks for the highest precision."""
    code = jax.export.export(function, platforms=[platform])(*arguments).mlir_module()
    products = [line for line in code.splitlines() if "stablehlo.dot_general" in line]
    return ["precision = [HIGHEST, HIGHEST]" in line for line in products]


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_products_ask_accelerators_for_the_highest_precision(platform):
    rows, column = np.zeros((8, 4), np.float32), np.zeros(8, np.float32)
    side = retrieval.Side(rows, column, np.zeros(8, np.int32))
    assert precisions(linalg.device_product, (rows, rows), platform) == [True]
    assert precisions(retrieval.device_gaps, (side, side), platform) == [True]
    assert precisions(retrieval.device_counts, (side, side, column, column), platform) == [True]
    wide = np.zeros((2, 8), np.float32)
    split = frames.Split(rows, wide, np.zeros((2, 3, 8), np.float32), wide, side.instance)
    bounds = np.zeros((2, 2, 8), np.float32)
    assert precisions(frames.shared_counts, (split, split, bounds), platform) == [True]
    assert precisions(jax.jit(lambda a, b: a @ b.T), (rows, rows), platform) == [False]
