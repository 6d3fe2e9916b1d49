"""Labels that the features don't hold must read as chance, however the rows are related."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.datasets import load_digits
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.neighbors import KNeighborsClassifier

from jepa_readability import InputError, probe, score
from jepa_readability.audit import audit, load
from jepa_readability.data.factors import FactorChoice
from jepa_readability.data.roles import Annotations
from jepa_readability.data.source import ProbeSet
from jepa_readability.data.splits import rounded_hashes
from jepa_readability.data.statistics import Splits
from jepa_readability.probes.metrics import Prediction, scores
from jepa_readability.probes.neighbours import NearestNeighbours
from jepa_readability.probes.ridge import Ridge


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def row(rows, metric="accuracy", target=None):
    own = rows[(rows.setting == rows.setting[0]) & (rows.metric == metric)]
    (found,) = own[own.target == (target or own.target.iloc[0])].itertuples()
    return found


def table(x, **columns):
    return pd.DataFrame(columns).join(pd.DataFrame(x).add_prefix("dim_"))


def separable(rng, count=300):
    y = np.arange(count) % 3
    return rng.normal(size=(count, 8)) + 9 * np.eye(8)[y], y


@pytest.mark.parametrize("column", ["patient", "Subject ID", "id"])
def test_a_group_stays_in_one_split(tmp_path, rng, column):
    patient = np.arange(40).repeat(30)
    x = rng.normal(size=(40, 64))[patient] + 0.3 * rng.normal(size=(1200, 64))
    file = tmp_path / "a.csv"
    table(x, **{column: patient + 100, "label": rng.integers(2, size=40)[patient]}).to_csv(
        file, index=False
    )
    found = row(probe(embeddings=file, factors=f"{file}:label"))
    assert found.low < 0.5 < found.high and found.high - found.low > 0.3  # Of 40, not 1,200.
    assert (
        audit(**load(file))["probe"]["accuracy"]
        < 0.8
        < audit(**load(file, subject="none"))["probe"]["accuracy"]
    )
    assert (
        row(probe(embeddings=file, factors=f"{file}:label", overrides={"data.group": "none"})).score
        > 0.9
    )


def test_equal_rows_never_straddle_a_split(tmp_path, rng):
    images, y = rng.random((100, 16, 16)).repeat(6, 0), rng.integers(2, size=100).repeat(6)
    np.savez(tmp_path / "a.npz", images=images, y=y)
    x = images.reshape(600, -1) * (1 + 1e-7 * rng.normal(size=(600, 256)))
    for rows in (
        probe("raw", data=tmp_path / "a.npz"),
        probe(embeddings=x, factors=y, probe="knn"),
    ):
        assert row(rows).low < 0.5 < row(rows).high
    result = audit(x, label=y)
    assert max(result["probe"]["accuracy"], result["knn"]["accuracy"]) < 0.7


def test_a_row_that_every_group_has_joins_none_and_leaks_nothing(rng):
    patient, x = np.arange(40).repeat(10), rng.normal(size=(400, 8))
    x[::10] = 0
    labels = Annotations.read(FactorChoice(), {"y": patient % 2}, {"patient": patient}, "")
    train, _, test = labels.divide(rounded_hashes([x])).splits
    assert (
        len(test) == 60 and not set(patient[train]) & set(patient[test]) and x[train].any(1).all()
    )


def test_too_few_groups_are_refused(rng):
    with pytest.raises(InputError, match=r"only 5 distinct rows.*'data.group': 'none'"):
        probe(embeddings=rng.normal(size=(5, 8)).repeat(20, 0), factors=np.arange(100) // 20 % 2)


def test_tables_are_joined_by_id(tmp_path, rng):
    (x, y), ids = separable(rng), [f"img{i}" for i in range(300)]
    table(x, id=ids).to_csv(tmp_path / "x.csv", index=False)
    labels = pd.DataFrame({"ID": ids, "species": np.array(list("abc"))[y]}).sample(
        frac=1, random_state=0
    )
    labels.to_csv(tmp_path / "y.csv", index=False)
    files = {"embeddings": tmp_path / "x.csv", "factors": tmp_path / "y.csv"}
    assert row(probe(**files)).score == 1 and row(probe(**files, join="position")).score < 0.6
    assert row(probe(embeddings=files["embeddings"], factors=labels)).score == 1
    for arrays in (
        load(files["embeddings"], label=files["factors"]),
        load(tmp_path, label="species"),
    ):
        assert audit(**arrays)["probe"]["accuracy"] == 1
    labels.replace("img7", "other").to_csv(tmp_path / "y.csv", index=False)
    with pytest.raises(InputError, match=r"match only in part.*img7"):
        probe(**files)


@pytest.mark.parametrize("name", ["Weight", "kilos"])
def test_a_target_is_never_a_feature(tmp_path, rng, name):
    x = pd.DataFrame(rng.normal(size=(300, 4)), columns=["a", "weight", "b", "c"])
    x.to_csv(tmp_path / "x.csv", index=False)
    x.weight.rename(name).to_csv(tmp_path / "y.csv", index=False)
    assert (
        abs(row(probe(embeddings=tmp_path / "x.csv", factors=tmp_path / "y.csv"), "r2").score) < 0.1
    )


def test_whole_numbers_are_quantities_or_classes(tmp_path, rng):
    age, x = rng.integers(18, 80, 600), rng.normal(size=(600, 8))
    x[:, 0] += age
    assert row(probe(embeddings=x, factors={"age": age}), "r2").score > 0.99
    assert row(probe(embeddings=x, factors={"age": age - 18}), "r2").score > 0.99
    with pytest.raises(InputError, match=r"`data.classes` or `data.numbers`"):
        probe(embeddings=x[:, 1:], factors={"age": age - 18})
    assert 0.1 < row(probe(embeddings=x, factors={"fine_label": age - 18})).score < 0.5
    y = np.arange(600) % 5
    np.savetxt(tmp_path / "y.txt", y)
    assert row(probe(embeddings=x + 20 * np.eye(8)[y + 1], factors=tmp_path / "y.txt")).score == 1


def test_a_row_with_no_value_is_left_out_for_that_factor_alone(tmp_path, rng):
    x, y = separable(rng)
    text, size = np.array(list("abc"), object)[y], x[:, 5].round(4).astype(object)
    text[rng.permutation(300)[:120]], size[3] = "NA", "?"
    columns = {"kind": text, "size": size, "other": np.r_[np.nan, x[1:, 6]], "whole": x[:, 7]}
    pd.DataFrame(columns).to_csv(tmp_path / "y.csv", index=False)
    rows = probe(embeddings=x, factors=tmp_path / "y.csv")
    found = [row(rows), *(row(rows, "r2", name) for name in ("size", "other", "whole"))]
    assert [r.missing for r in found] == [120, 1, 1, 0] and min(r.score for r in found) > 0.999
    assert audit(x, label=text)["labels"] == 3
    np.savez(
        tmp_path / "a.npz",
        images=x.reshape(300, 8, 1).repeat(4, 2),
        y=np.where(text == "NA", -1, y),
    )
    found = row(probe("raw", data=tmp_path / "a.npz"))
    assert (found.score, found.missing) == (1, 120)


def test_minus_one_beside_0_and_1_must_be_explained(rng):
    x, y = separable(rng)
    with pytest.raises(InputError, match=r"'data.missing': 'none'"):
        probe(embeddings=x, factors=y - 1)
    with pytest.raises(InputError, match="`missing='none'`"):
        audit(x, label=y - 1)
    for mark, missing in (("none", 0), (-1, 100)):
        assert (
            row(probe(embeddings=x, factors=y - 1, overrides={"data.missing": mark})).missing
            == missing
        )
        assert audit(x, label=y - 1, missing=[mark])["labels"] == 3 - bool(missing)


def test_numbers_that_are_written_otherwise_are_named(rng):
    x = rng.normal(size=(300, 4))
    with pytest.raises(InputError, match=r"'1,\d{3}\.\d\d' in row \d+"):
        probe(embeddings=x, factors={"price": [f"{v:,.2f}" for v in 1000 + 100 * x[:, 0]]})


def test_a_rare_class_shows_in_balanced_accuracy_and_auc(rng, command, tmp_path):
    y, x = rng.random(12_000) < 0.04, rng.normal(size=(12_000, 16))
    x[:, 0] += 2 * y
    rows, result = probe(embeddings=x, factors=y), audit(x, label=y)["probe"]
    for metric, best in (("balanced_accuracy", stats.norm.cdf(1)), ("auc", stats.norm.cdf(2**0.5))):
        assert row(rows, metric).score == pytest.approx(best, abs=0.04)
        assert result[metric] == pytest.approx(best, abs=0.04)
    np.savez(tmp_path / "a.npz", x=x, y=y)
    printed = command("probe", f"--embeddings={tmp_path}/a.npz", f"--factors={tmp_path}/a.npz:y")
    assert printed.index("balanced_accuracy") < printed.index("auc") < printed.index(" accuracy")


def test_the_metrics_are_scikit_learn_s(rng):
    y, chances = rng.random(500) < 0.2, rng.integers(9, size=(500, 2)).astype(float)
    found = scores(y.astype(int), Prediction(chances.argmax(1), chances))
    assert found["auc"].score == pytest.approx(roc_auc_score(y, chances[:, 1] - chances[:, 0]))
    assert found["balanced_accuracy"].score == pytest.approx(
        balanced_accuracy_score(y, chances.argmax(1))
    )


def test_six_right_of_six_may_be_luck(rng):
    x, y = separable(rng, 40)
    found = row(score(x, y, split=np.where(np.arange(40) < 6, "test", "train")).table)
    assert (found.score, found.low, found.high) == pytest.approx((1, 0.025 ** (1 / 6), 1))


def test_knn_weighs_its_neighbours_as_dino_does():
    digits, rows = load_digits(), np.random.default_rng(0).permutation(1797)
    x, y, splits = digits.data.astype(np.float32), digits.target, Splits(rows[:100], [], rows[100:])
    dino = KNeighborsClassifier(20, metric="cosine", weights=lambda d: np.exp(-d / 0.07))
    expected = dino.fit(x[splits.train], y[splits.train]).predict(x[splits.test])
    found = NearestNeighbours().predict(x, {"y": y}, splits)["y"].plain
    assert np.mean(found == expected) > 0.999
    assert np.mean(found == y[splits.test]) > 0.85


@pytest.mark.parametrize("trials", [24, pytest.param(300, marks=pytest.mark.slow)])
def test_independent_labels_stay_at_chance_and_intervals_cover_it(trials):
    covered, found = [], []
    for trial in range(trials):
        rng = np.random.default_rng(trial)
        # Each unit's rows are copies, or noisy copies that a column names. The label is the unit's.
        size, share = [1, 4, 4][trial % 3], [0.5, 0.2][trial % 2]
        unit, noisy = np.arange(240 // size * 2).repeat(size), trial % 3 == 2
        x = rng.normal(size=(480, 24))[unit] + noisy * 0.2 * rng.normal(size=(480, 24))
        columns = {"y": (rng.random(480) < share)[unit], "size": rng.normal(size=480)[unit]}
        order = np.argsort(columns["y"]) if trial % 4 < 2 else rng.permutation(480)
        x, unit, columns = (
            x[order].astype("f"),
            unit[order],
            {k: v[order] for k, v in columns.items()},
        )
        labels = Annotations.read(FactorChoice(), columns, {"patient": unit} if noisy else {}, "")
        examples = ProbeSet.of_rows(x, labels.factors, labels.divide(rounded_hashes([x])), {})
        for cls in (Ridge, NearestNeighbours):
            for r in cls().score({"none": examples.inputs[:]}, examples).rows:
                if r["metric"] in ("balanced_accuracy", "auc") and r["score"] is not None:
                    covered.append(r["low"] <= 0.5 <= r["high"])
                    found.append(r["score"])
                elif r["metric"] == "r2" and cls is Ridge:
                    covered.append(r["low"] <= 0 <= r["high"])
        if trial < 24:
            result = audit(x, label=columns["y"], subject=unit if noisy else None)
            found += [result["probe"]["auc"], result["knn"]["balanced_accuracy"]]
    assert np.mean(found) == pytest.approx(0.5, abs=0.2 / np.sqrt(trials))
    assert np.mean(covered) > 0.92 and (trials < 100 or np.mean(covered) < 0.99), np.mean(covered)


def test_one_class_in_two_spellings_is_refused():
    names = {"kind": np.array(["cat", "dog", "Cat.", "dog"] * 5)}
    with pytest.raises(InputError, match=r"both 'Cat\.' and 'cat'"):
        FactorChoice().read(names, "")
    with pytest.raises(InputError, match="has both"):
        FactorChoice().read({"kind": np.array(["cat", "\x1b[32mcat\x1b[0m", "dog"] * 5)}, "")
    assert FactorChoice(classes=("kind",)).read(names, "")[0]["kind"].max() == 2
