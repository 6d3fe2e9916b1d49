import numpy as np
import pytest
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from jepa_readability.audit import probe, retrieval, selftest, summaries


def test_probe_agrees_with_a_float64_pipeline():
    rng = np.random.default_rng(0)
    label = rng.choice(3, 2000, p=[0.6, 0.3, 0.1])
    x = rng.standard_normal((2000, 10)) + 0.5 * rng.standard_normal((3, 10))[label] + 1000
    instance = np.arange(2000) // 2
    test = probe.held_out(instance)
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(x[~test], label[~test])
    truth, guess = label[test], model.predict(x[test])
    wanted = (
        metrics.accuracy_score(truth, guess),
        metrics.balanced_accuracy_score(truth, guess),
        metrics.roc_auc_score(truth, model.predict_proba(x[test]), multi_class="ovr"),
        np.mean(truth == 0),
    )
    found = probe.linear_probe(x, label, instance=instance)
    np.testing.assert_allclose(found[:4], wanted, atol=2e-3)
    assert found.test_rows == 600
    assert found.shuffled_balanced_accuracy == pytest.approx(1 / 3, abs=0.03)


def test_splitting_by_instance_stops_memorised_labels():
    rng = np.random.default_rng(0)
    instance = np.arange(100).repeat(8)
    x, label = rng.standard_normal((100, 128))[instance], rng.integers(2, size=100)[instance]
    assert probe.linear_probe(x, label).accuracy > 0.95
    assert probe.linear_probe(x, label, instance=instance).accuracy < 0.75


def test_one_class_has_no_probe():
    assert probe.linear_probe(np.eye(20), np.zeros(20)) is None


@pytest.mark.parametrize(
    "module, name, broken, check",
    [
        (metrics, "roc_auc_score", lambda *_: 1.0, "inverted scorer"),
        (metrics, "balanced_accuracy_score", lambda a, b: np.mean(a == b), "majority guess"),
        (summaries, "ceiling", np.log2, "ceiling"),
        (retrieval, "device_counts", lambda *a: np.zeros((5, 512)), "among 2,048"),
        (probe, "linear_probe", lambda *_: None, "separable"),
    ],
)
def test_self_test_catches_a_broken_estimator(monkeypatch, module, name, broken, check):
    monkeypatch.setattr(module, name, broken)
    with pytest.raises(selftest.SelfTestError, match=check):
        selftest.self_test.__wrapped__()
