import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from jepa_readability.audit import audit, probe, retrieval, summaries


def linear_probe(x, label, **split):
    return probe.linear_probe(probe.labelled_examples(x, label, **split))


def test_probe_is_close_to_logistic_regression():
    rng = np.random.default_rng(0)
    label = rng.choice(3, 2000, p=[0.6, 0.3, 0.1])
    x = rng.standard_normal((2000, 10)) + 0.5 * rng.standard_normal((3, 10))[label] + 1000
    instance = np.arange(2000) // 2
    examples = probe.labelled_examples(x, label, instance=instance)
    parts = examples.parts[np.argsort(examples.rows)]
    assert (parts[::2] == parts[1::2]).all()
    model = make_pipeline(StandardScaler(), LogisticRegression())
    chances = cross_val_predict(model, x, label, cv=PredefinedSplit(parts), method="predict_proba")
    truth, guess, balanced = label, chances.argmax(1), chances / np.bincount(label)
    wanted = (
        metrics.accuracy_score(truth, guess),
        metrics.balanced_accuracy_score(truth, balanced.argmax(1)),
        metrics.roc_auc_score(truth, balanced / balanced.sum(1)[:, None], multi_class="ovr"),
        np.mean(truth == 0),
    )
    found = probe.linear_probe(examples)
    np.testing.assert_allclose(found[:4], wanted, atol=0.01)
    assert found.test_rows == 2000
    # One shuffle may happen to find a direction that parts the classes.
    controls = [probe.linear_probe(examples, seed).shuffled_balanced_accuracy for seed in range(20)]
    assert np.mean(controls) == pytest.approx(1 / 3, abs=0.04)


def test_splitting_by_instance_stops_memorised_labels():
    rng = np.random.default_rng(0)
    instance = np.arange(100).repeat(8)
    x, label = rng.standard_normal((100, 128))[instance], rng.integers(2, size=100)[instance]
    x += 0.1 * rng.standard_normal(x.shape)
    assert linear_probe(x, label).accuracy > 0.95
    assert linear_probe(x, label, instance=instance).accuracy < 0.75


def test_one_class_has_no_probe():
    assert linear_probe(np.eye(20), np.zeros(20)) is None


@pytest.mark.parametrize(
    "module, name, broken, check",
    [
        (summaries, "ceiling", np.log2, "ceiling"),
        (retrieval, "device_counts", lambda *a: np.zeros((5, 512)), "among 2,048"),
    ],
)
def test_self_test_catches_a_broken_estimator(monkeypatch, module, name, broken, check):
    monkeypatch.setattr(module, name, broken)
    with pytest.raises(summaries.SelfTestError, match=check):
        summaries.self_test.__wrapped__()


@pytest.mark.parametrize("offset", [0, 3000])
def test_knn_is_a_vote_of_the_20_nearest_by_cosine(offset):
    rng = np.random.default_rng(0)
    label = rng.integers(3, size=600)
    x = rng.standard_normal((600, 10)) + 0.5 * rng.standard_normal((3, 10))[label] + offset
    x = np.float32(x * rng.uniform(0.1, 10, (600, 1)))
    test, train = np.arange(100), np.arange(100, 600)
    distances = cdist(x[test], x[train], "cosine")
    weights = np.exp(-distances / 0.07) * (distances.argsort().argsort() < 20)
    shares = weights @ np.eye(3)[label[train]]
    votes = shares.argmax(1)
    found = audit(x, label=label, split=["test"] * 100 + ["train"] * 500)["knn"]
    assert found["accuracy"] == pytest.approx(np.mean(votes == label[test]), abs=0.006)
    balanced = metrics.balanced_accuracy_score(
        label[test], (shares / np.bincount(label[train])).argmax(1)
    )
    assert found["balanced_accuracy"] == pytest.approx(balanced, abs=0.006)
    assert found["accuracy"] > found["majority"] + 0.2


@pytest.mark.parametrize("labels", [1, 3])
def test_multi_hot_labels_get_one_probe_each(labels):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((800, 6))
    hot = x[:, :labels] + rng.standard_normal((800, labels)) > 0.5
    each = [audit(x, label=column) for column in hot.T]
    found = audit(x, label=np.c_[hot, np.zeros(800)])  # A label that no row has is left out.
    assert (found["labels"], found["probe"]["classes"]) == (labels + 1, labels)
    for part, key in [
        *(("probe", k) for k in ("accuracy", "auc", "majority")),
        ("knn", "accuracy"),
    ]:
        assert found[part][key] == pytest.approx(np.mean([r[part][key] for r in each]), abs=0.02)


def test_one_hot_labels_are_classes():
    x, label = np.random.default_rng(0).standard_normal((90, 4)), np.arange(90) % 3
    assert audit(x, label=np.eye(3)[label]) == audit(x, label=label)


def test_the_control_is_defined_where_a_fold_has_one_class():
    rng, instance = np.random.default_rng(0), np.arange(20).repeat(5)
    hot = np.eye(20, 3, dtype=bool) | np.eye(20, 3, -3, dtype=bool) | np.eye(20, 3, -9, dtype=bool)
    found = audit(
        rng.normal(size=(100, 8)),
        label=hot[instance] | (instance == 19)[:, None],
        instance=instance,
    )
    assert 0 < found["probe"]["shuffled_auc"] < 1


def test_loose_clusters_are_not_taken_for_copies_in_silence(warned):
    rng = np.random.default_rng(0)
    fine = rng.permutation(600) % 30
    x = rng.normal(size=(30, 32))[fine] + 0.2 * rng.normal(size=(600, 32))
    assert audit(x, label=fine % 2)["probe"] is None and "30 tight clusters" in warned[-1]
    assert audit(x, label=fine % 2, subject=np.arange(600))["probe"]["accuracy"] > 0.9
