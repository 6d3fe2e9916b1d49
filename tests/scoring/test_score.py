import io

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn import metrics
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import LinearSVC

import jepa_readability as jr
from jepa_readability.audit import audit, load
from jepa_readability.probes.metrics import Sampling
from jepa_readability.report.scores import COLUMNS
from jepa_readability.scoring.predicted import Predicted, paired_difference

ROWS = 600
RNG = np.random.default_rng(0)
Z = RNG.normal(size=(ROWS, 8)).astype("f")
PET = np.where(Z[:, 0] + RNG.normal(size=ROWS) > 0, "dog", "cat")
SIZE = Z[:, 1] + RNG.normal(size=ROWS) / 2
SPLIT = np.array(["train", "train", "val", "test"])[np.arange(ROWS) % 4]


def scores(result, setting="embeddings"):
    rows = result.table[result.table.setting == setting]
    return rows.set_index(["target", "metric"]).score


def test_the_scores_are_those_of_the_predictions_in_the_callers_rows_and_labels():
    result = jr.score(Z, {"pet": PET, "size": SIZE})
    assert tuple(result.table.columns) == COLUMNS
    own = result.predictions.query("setting == 'embeddings'")
    pet, size = (own[own.target == name] for name in ("pet", "size"))
    assert pet.row.is_monotonic_increasing and (pet.truth == PET[pet.row]).all()
    assert scores(result)["pet", "accuracy"] == (pet.prediction == PET[pet.row]).mean()
    assert scores(result)["size", "r2"] == pytest.approx(
        metrics.r2_score(SIZE[size.row], size.prediction)
    )


@pytest.mark.parametrize("estimator", [LogisticRegression(class_weight="balanced"), LinearSVC()])
def test_a_classifier_scores_as_in_scikit_learn(estimator):
    y, train, test = SIZE > 0.8, SPLIT == "train", SPLIT == "test"
    found = scores(jr.score(Z, {"y": y}, split=SPLIT, probe=estimator))["y"]
    assert not hasattr(estimator, "coef_")
    estimator.fit(Z[train], y[train])
    for metric, scorer in (("accuracy",) * 2, ("balanced_accuracy",) * 2, ("auc", "roc_auc")):
        expected = metrics.get_scorer(scorer)(estimator, Z[test], y[test])
        assert found[metric] == pytest.approx(expected)


def test_a_regressor_scores_as_in_scikit_learn_and_must_suit_the_factor():
    model = LinearRegression().fit(Z[SPLIT == "train"], SIZE[SPLIT == "train"])
    found = scores(jr.score(Z, SIZE, split=SPLIT, probe=LinearRegression()))["factor", "r2"]
    assert found == pytest.approx(model.score(Z[SPLIT == "test"], SIZE[SPLIT == "test"]), abs=1e-5)
    with pytest.raises(jr.InputError, match="read as classes"):
        jr.score(Z, PET, probe=LinearRegression())


@pytest.mark.parametrize(("labels", "favoured"), [(np.arange(ROWS) % 3 + 1, 1), (PET, "dog")])
def test_an_estimator_meets_the_callers_own_labels(labels, favoured):
    result = jr.score(Z, labels, probe=LogisticRegression(class_weight={favoured: 1e6}))
    assert set(result.predictions.query("setting == 'embeddings'").prediction) == {favoured}


def test_a_factor_that_looks_like_an_id_is_named_or_asked_for(warned):
    factors = {"pet": PET, "time": np.arange(ROWS), "subject": SIZE}
    assert set(jr.score(Z, factors).table.target) == {"pet"}
    assert warned == [
        "Not probed, as ids: time, subject. To probe one, name it in `classes` or `numbers`."
    ]
    assert set(jr.score(Z, factors, numbers=["time", "subject"]).table.target) == set(factors)


def test_copies_stay_together_beside_an_encoder_that_hides_them_and_one_that_collapsed():
    twice, labels = np.tile(Z[:300], (2, 1)), np.tile(PET[300:], 2)
    embeddings = {"a": twice, "noisy": twice + Z[::-1] / 100, "collapsed": np.sign(Z[:, :2])}
    result = jr.score(embeddings, labels, probe=KNeighborsClassifier(1))
    assert result.table.score.max() < 0.7


def test_one_point_for_each_class_is_copies_or_a_perfect_encoder():
    label = np.arange(ROWS) % 20
    with pytest.raises(jr.InputError, match=r"are equal.*`groups='none'`"):
        jr.score(np.eye(20)[label], label)
    assert (scores(jr.score(np.eye(20)[label], label, groups="none")) == 1).all()


def test_the_seed_decides_the_split_and_a_random_estimator():
    first, again, other = (
        jr.score(Z, PET, probe=ExtraTreesClassifier(3), seed=seed).predictions for seed in (1, 1, 2)
    )
    assert first.equals(again) and not first.fit.equals(other.fit)


def test_arrays_of_any_framework_score_alike():
    expected = scores(jr.score(Z, {"size": SIZE}))
    tensor = torch.tensor(Z, requires_grad=True)
    for z, factors in (
        (tensor, {"size": torch.tensor(SIZE)}),
        (jnp.asarray(Z), {"size": SIZE.tolist()}),
        (pd.DataFrame(Z).convert_dtypes(), pd.DataFrame({"size": SIZE}, index=np.arange(ROWS) + 5)),
    ):
        pd.testing.assert_series_equal(scores(jr.score(z, factors)), expected)


def test_groups_stay_together_and_a_given_split_is_kept():
    patient = np.arange(ROWS) // 10
    fits = jr.score(Z, PET, groups=patient).predictions.query("setting == 'constant'").fit
    assert len(fits) == ROWS and (fits.groupby(patient).nunique() == 1).all()
    tested = jr.score(Z, PET, split=SPLIT).predictions.query("setting == 'constant'").row
    assert tested.tolist() == np.flatnonzero(SPLIT == "test").tolist()
    with pytest.raises(jr.InputError, match=r"both to train and to test.*`groups='none'`"):
        jr.score(Z, PET, groups=patient, split=SPLIT)
    with pytest.raises(jr.InputError, match="holds only train"):
        jr.score(Z, PET, split=["train"] * ROWS)


def test_rows_of_padding_alone_keep_the_others_in_their_places():
    mask = np.ones((ROWS, 2)) * (np.arange(ROWS) % 3 > 0)[:, None]
    found = jr.score(np.stack([Z, Z], 1), {"first": Z[:, 0]}, mask=mask).predictions
    found = found[found.setting == "embeddings"]
    assert (found.row % 3 > 0).all()
    np.testing.assert_allclose(found.prediction, Z[found.row, 0], atol=1e-3)


def test_a_comparison_is_students_paired_test_on_the_same_rows():
    result = jr.score({"all": Z, 10: Z[:, 1:], "same": Z}, {"pet": PET}, split=SPLIT)
    right = result.predictions.assign(right=lambda x: 1.0 * (x.truth == x.prediction))
    right = right.pivot_table("right", "row", "setting")
    expected = stats.ttest_rel(right["all"], right["10"])
    unlike, alike, _ = result.compare().itertuples()
    assert (unlike.first, unlike.second, alike.p_value) == ("all", "10", 1)
    assert unlike.p_value == pytest.approx(expected.pvalue)
    assert (unlike.low, unlike.high) == pytest.approx(expected.confidence_interval())
    assert "better than 10" in result.finding and "can't tell it from same" in result.finding


def test_a_difference_is_that_of_the_leading_scores():
    result = jr.score(Z, {"size": SIZE, "rare": SIZE > 1})
    leads = scores(result) - scores(result, "constant")
    expected = [leads["size", "r2"], leads["rare", "balanced_accuracy"]]
    assert result.compare().difference.tolist() == pytest.approx(expected)


def test_the_paired_test_keeps_its_level_where_groups_share_their_errors():
    rng, groups, rejected = np.random.default_rng(0), np.arange(400) // 10, []
    sampling = Sampling.of_one_fit(groups)
    for _ in range(1000):
        merits = rng.normal(size=(2, 40))[:, groups] + rng.normal(size=(2, 400))
        first, second = (Predicted(*[None] * 8, merits=x, sampling=sampling) for x in merits)
        rejected.append(paired_difference(first, second).p_value < 0.05)
    assert np.mean(rejected) == pytest.approx(0.05, abs=0.02)


def test_names_stay_text_in_a_notebook_and_in_a_figure():
    result = jr.score({"<b>$x^": Z}, {"<i>$\\bad{$": PET})
    assert "<b>" not in result._repr_html_() and "<i>" not in result._repr_html_()
    result.plot().savefig(io.BytesIO())
    assert result.plot().axes[0].lines[1].get_xdata()[0] == result.table.score[0]


@pytest.mark.parametrize("column", [None, "patient", "split"])
def test_the_audit_and_the_probe_give_one_knn_score(tmp_path, column):
    label = np.where(np.arange(ROWS) % 7, (SIZE > 0) + 1 * (SIZE > 1), -1)
    more = {None: {}, "patient": {"patient": np.arange(ROWS) // 5}, "split": {"split": SPLIT}}
    np.savez(file := tmp_path / "a.npz", z=Z[np.arange(ROWS) % 590], label=label, **more[column])
    rows = jr.probe(embeddings=file, factors=f"{file}:label", probe="knn")
    expected = rows[rows.setting == "embeddings"].set_index("metric").score.to_dict()
    found = audit(**load(file))["knn"]
    assert {metric: found[metric] for metric in expected} == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"embeddings": None}, "not NoneType"),
        ({"embeddings": "z.npy"}, "is a path"),
        ({"embeddings": [Z, Z[:, :2]]}, "give a dict of them"),
        ({"embeddings": {}}, "is empty"),
        ({"embeddings": {"a": Z, "b": Z[1:]}}, "differ in their rows"),
        ({"embeddings": {"constant": Z}}, "name of a reference"),
        ({"embeddings": np.where(Z > 3, np.nan, Z)}, "NaN"),
        ({"factors": None}, "no factor"),
        ({"factors": "labels.csv"}, "not str"),
        ({"factors": {"y": PET[1:]}}, "each of the 600 rows"),
        ({"factors": pd.DataFrame({"a": SIZE, "b": SIZE})[["a", "a"]]}, "have one name"),
        ({"embeddings": pd.DataFrame(Z), "factors": pd.Series(PET)[::-1]}, "different orders"),
        ({"groups": 3}, "`groups` must be an array"),
        ({"groups": "patient"}, "no such column"),
        ({"split": np.arange(ROWS) % 3}, "Use train, val and test"),
        ({"probe": 3}, "not int"),
        ({"probe": "svm"}, "one of"),
        ({"probe": "movement"}, "needs an encoder"),
        ({"seed": "0"}, "`seed` must be a whole number"),
        ({"classes": 3}, "must be text"),
        ({"pooling": "grid"}, "`pooling` has no effect"),
        ({"max_rows": 5}, "`max_rows` must be between"),
        ({"factors": np.arange(ROWS) % 3 - 1}, "`missing=-1`"),
    ],
)
def test_a_mistake_is_named_in_the_terms_of_python(arguments, cause):
    with pytest.raises(jr.InputError, match=cause):
        jr.score(**{"embeddings": Z, "factors": PET} | arguments)
