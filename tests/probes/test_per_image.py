import numpy as np
import pytest
from scipy import sparse
from sklearn import linear_model, metrics, neighbors

from jepa_readability.data.folds import Fold
from jepa_readability.data.source import ProbeSet
from jepa_readability.data.statistics import Splits
from jepa_readability.encoders.tokens import pixels, pool
from jepa_readability.probes.classes import discriminant
from jepa_readability.probes.metrics import Prediction, scores
from jepa_readability.probes.neighbours import NearestNeighbours
from jepa_readability.probes.regression import PENALTIES, regress
from jepa_readability.probes.ridge import Ridge

SPLITS = Splits.in_order(300, 50)


def planted(width, offset=0.0):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((300, width))
    signal = x @ rng.standard_normal((width, 3)) / width**0.5 + 0.5 * rng.standard_normal((300, 3))
    features = (x * rng.uniform(0.5, 2, width) + offset).astype(np.float32)
    return features, {"number": 1e6 + 5 * signal[:, 0], "class": signal.argmax(1)}


def scalings(features, train):
    x = features.astype(float) - features[train].mean(0, float)
    return x / x[train].std(0), x / np.sqrt(x[train].var(0).mean())


def validated_ridge(features, y):
    train, validation, test = SPLITS
    fits = [
        linear_model.Ridge(200 * penalty, solver="svd").fit(x[train], y[train]).predict(x)
        for x in scalings(features, train)
        for penalty in PENALTIES
    ]
    errors = np.square(np.array(fits) - y)[:, validation].mean(1)
    errors[: len(PENALTIES)] *= 1 + 2 / 200
    return fits[errors.argmin()][test]


@pytest.mark.parametrize(("width", "offset"), [(20, 0), (20, 1000), (400, 0)])
def test_ridge_is_scikit_learn_s(width, offset):
    features, factors = planted(width, offset)
    ours = Ridge().predict(features, factors, SPLITS)["number"].plain
    np.testing.assert_allclose(ours, validated_ridge(features, factors["number"]), 0, 1e-3)


@pytest.mark.parametrize("width", [20, 400])
def test_leaving_one_out_is_scikit_learn_s(width):
    features, factors = planted(width)
    y, train, test = factors["number"], np.arange(250), np.arange(250, 300)
    models = [
        (linear_model.RidgeCV(250 * PENALTIES).fit(x[train], y[train] - 1e6), x)
        for x in scalings(features, train)
    ]
    standard, proportional = (-model.best_score_ for model, _ in models)
    model, x = models[0 if (1 + 2 / 250) * standard < proportional else 1]
    ours = Ridge().choose({"none": features}, {"y": y}, Fold(train, test))["y"].prediction.plain
    np.testing.assert_allclose(ours - 1e6, model.predict(x[test]), 0, 1e-3)


@pytest.mark.parametrize("width", [20, 400])
def test_the_discriminant_is_that_of_the_penalised_covariance_within_classes(width):
    features, factors = planted(width)
    x, y = features - features.mean(0, float), factors["class"]
    (fit,) = regress(x, sparse.csr_array(np.eye(3)[y]), np.zeros(width), [np.ones(width)])
    means = np.stack([x[y == k].mean(0) for k in range(3)])
    weights = np.linalg.solve(np.cov((x - means[y]).T, bias=True) + 0.3 * np.eye(width), means.T)
    expected = x @ weights - (means * weights.T).sum(1) / 2
    np.testing.assert_allclose(discriminant(fit, 0.3, fit.predict(x, 0.3)), expected, 0, 1e-6)


@pytest.mark.parametrize("width", [150, 400])
def test_ridge_reads_a_direction_a_thousandth_of_the_strongest(width):
    rng = np.random.default_rng(0)
    y, strong = rng.standard_normal(300), rng.standard_normal((300, 2))
    faint = np.outer(y, rng.standard_normal(width)) / 3 + rng.standard_normal((300, width))
    features = (strong @ rng.standard_normal((2, width)) + faint / 1000).astype(np.float32)
    ours = Ridge().predict(features, {"y": y}, SPLITS)["y"].plain
    np.testing.assert_allclose(ours, validated_ridge(features, y), rtol=0, atol=0.02)
    assert metrics.r2_score(y[SPLITS.test], ours) > 0.8


@pytest.mark.parametrize("offset", [0, 1000])
def test_knn_is_scikit_learn_s(offset):
    features, factors = planted(20, offset)
    features[3] *= offset > 0  # A row of zeros.
    ours, x = NearestNeighbours().predict(features, factors, SPLITS), features.astype(float)
    kinds = {"number": neighbors.KNeighborsRegressor, "class": neighbors.KNeighborsClassifier}
    for name, kind in kinds.items():
        model = kind(20, metric="cosine", weights=lambda d: np.exp(-d / 0.07)).fit(
            x[SPLITS.train], factors[name][SPLITS.train]
        )
        assert (
            np.isclose(ours[name].plain, model.predict(x[SPLITS.test]), rtol=0, atol=1e-3).mean()
            >= 0.98
        )


def test_scores_and_their_intervals():
    rng = np.random.default_rng(0)
    y, noise = rng.standard_normal((2, 2000))
    assert scores(y, Prediction(y + noise / 2))["r2"].score == pytest.approx(
        metrics.r2_score(y, y + noise / 2)
    )
    accuracy, low, high = scores(np.zeros(2000, int), Prediction(np.arange(2000) % 5 == 0))[
        "accuracy"
    ]
    assert accuracy == 0.8 and high - low == pytest.approx(
        2 * 1.96 * (0.16 / 2000) ** 0.5, rel=0.15
    )


@pytest.mark.parametrize("probe", [Ridge(), NearestNeighbours()])
def test_rounding_noise_is_not_read(probe):
    features, factors = planted(20)
    number, category, _ = probe.score(
        {"none": 1 + 1e-7 * features / 2}, ProbeSet(None, factors, SPLITS)
    ).rows
    y, classes = factors["number"], factors["class"]
    guess = np.full(50, y[SPLITS.train].mean())
    assert number["collapsed"] and number["score"] == pytest.approx(
        metrics.r2_score(y[-50:], guess)
    )
    assert category["score"] == np.mean(classes[-50:] == np.bincount(classes[:200]).argmax())


def test_pooling():
    maps = np.random.default_rng(0).random((2, 8, 8, 3), np.float32)
    tokens = np.concatenate([np.full((2, 1, 3), 9, np.float32), maps.reshape(2, 64, 3)], 1)
    blocks = maps.reshape(2, 4, 2, 4, 2, 3).mean((2, 4)).reshape(2, -1)
    for x, prefix in ((maps, 0), (tokens, 1)):
        np.testing.assert_allclose(pool(x, "mean", prefix), maps.mean((1, 2)), rtol=1e-5)
        np.testing.assert_allclose(pool(x, "grid", prefix), blocks, rtol=1e-5)
    assert (pool(tokens, "class", 1) == 9).all() and np.array_equal(
        pixels(maps), maps.reshape(2, -1)
    )
    assert pixels(np.ones((1, 256, 256, 1), np.uint8)).tolist() == [[1] * 128**2]


def test_the_validation_split_chooses_each_factor_s_pooling():
    x = np.random.default_rng(0).standard_normal((2, 300, 4), np.float32)
    # Only the test rows would favour the other pooling.
    factors = {
        "a": np.r_[x[0, :250, 0], x[1, 250:, 0]].astype(float),
        "b": x[1, :, 1].astype(float),
    }
    a, b = Ridge().score({"mean": x[0], "grid": x[1]}, ProbeSet(None, factors, SPLITS)).rows
    assert (
        (a["pooling"], b["pooling"]) == ("mean", "grid") and a["score"] < 0 and b["score"] > 0.999
    )
