import json

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier

import jepa_readability as jr
from experiments.scores import intervals
from tests.study.stored import TESTS, images_command

X, Y = (x[:600] for x in load_digits(return_X_y=True))
IMAGES = X.reshape(-1, 8, 8)


def own(result, setting="embeddings"):
    return result.predictions[result.predictions.setting == setting]


def test_every_row_is_tested_once_in_stratified_folds_as_scikit_learn_would():
    model = LogisticRegression(C=1e-3)
    found = own(jr.score(X, Y, probe=model))
    assert found.row.tolist() == list(range(600))
    counts = pd.crosstab(found.truth, found.fit).to_numpy()
    assert counts.shape == (10, 6) and np.ptp(counts, axis=1).max() == 1
    expected = cross_val_predict(model, X.astype("f"), Y, cv=PredefinedSplit(found.fit))
    np.testing.assert_array_equal(found.prediction, expected)


def test_many_rows_are_tested_in_one_fold():
    x = np.random.default_rng(0).normal(size=(30_000, 12))
    assert len(own(jr.score(x, x[:, 0]))) == 5000


def test_shots_are_that_many_rows_of_each_class_and_never_the_tested_ones():
    fits = []

    class Spy(jr.probes.ImageProbe):
        def predict(self, features, factors, splits):
            fits.append((np.bincount(factors["y"][splits.train]), splits))
            return {"y": np.zeros(len(splits.test), int)}

    assert len(own(jr.score(X, {"y": Y}, probe=Spy(), shots=3))) == 3 * 600
    assert len({tuple(splits.train) for _, splits in fits}) == 18
    for counts, splits in fits:
        assert counts.tolist() == [3] * 10 and not len(splits.validation)
        assert not set(splits.train) & set(splits.test)


def test_knn_with_one_shot_is_the_nearest_neighbour():
    split = np.where(np.arange(600) < 10, "train", "test")  # The first ten are 0 to 9.
    expected = KNeighborsClassifier(1, metric="cosine").fit(X[:10], Y[:10]).score(X[10:], Y[10:])
    assert jr.score(X, Y, split=split, probe="knn").table.score[0] == pytest.approx(expected)
    assert 0.6 < jr.score(X, Y, probe="knn", shots=1).table.score[0] < 0.85


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"shots": 0}, "between 1"),
        ({"shots": 60}, "rows to train on"),
        ({"shots": 2, "probe": "mlp"}, "to validate on"),
        ({"shots": 2, "factors": X.sum(1) / 7}, "is a number"),
    ],
)
def test_shots_that_cannot_be_drawn_are_refused(arguments, cause):
    with pytest.raises(jr.InputError, match=cause):
        jr.score(**{"embeddings": X, "factors": Y} | arguments)


@pytest.mark.slow
def test_intervals_cover_and_the_paired_test_keeps_its_level_under_folds():
    found = intervals.measure(intervals.POPULATIONS["a number"], 200, seed=2)
    assert 0.9 < found["covered"] < 0.995 and 0.005 < found["rejected"] < 0.1


def test_a_factor_of_each_step_is_scored_over_steps_and_split_by_episode(tmp_path):
    rng = np.random.default_rng(0)
    latents = rng.normal(size=(60, 1, 12)) * 3 + rng.normal(size=(60, 16, 12))
    factors = {"position": latents[..., :2], "luck": rng.normal(size=60)}
    result = jr.score(latents, factors)
    scores = result.table.query("setting == 'embeddings'").set_index("target").score
    assert list(scores.index) == ["position_0", "position_1", "luck"]
    assert scores.iloc[:2].min() > 0.999 and scores["luck"] < 0.05
    found = own(result).query("target == 'position_1'")
    np.testing.assert_allclose(found.truth, latents[..., 1].ravel())
    assert (found.groupby(found.row // 16).fit.nunique() == 1).all()

    mask = np.arange(16) < rng.integers(4, 17, (60, 1))
    masked = own(jr.score(latents, {"x": latents[..., 0]}, mask=mask))
    assert masked.row.tolist() == np.flatnonzero(mask).tolist()
    np.savez(file := tmp_path / "a.npz", latents=latents, position=latents[..., :2])
    rows = jr.probe(embeddings=f"{file}:latents", factors=f"{file}:position")
    assert rows.score[:2].tolist() == pytest.approx(scores.iloc[:2].tolist())


def rows_as_tokens(images):
    return images[..., 0].reshape(-1, 4, 2, 4, 2).swapaxes(2, 3).reshape(-1, 16, 4)


@pytest.mark.parametrize("kind", ["folds", "own split", "sample", "shots", "knn"])
def test_saved_embeddings_are_in_order_and_score_the_same(tmp_path, kind):
    factors = {"digit": np.array(list("abcdefghij"))[Y], "subject": X[:, :32].sum(1) - 100}
    split = np.where(np.arange(600) % 3, "train", "test") if kind == "own split" else None
    if kind == "shots":
        del factors["subject"]
    data = jr.Dataset(IMAGES, factors, split=split, numbers=list(factors)[1:])
    options = {"shots": {"shots": 2}, "knn": {"probe": "knn"}}.get(kind, {})
    sample, file = {"events": 300} if kind == "sample" else {}, tmp_path / "a.safetensors"
    first = jr.probe(rows_as_tokens, data=data, save=file, **options, **sample)
    again = jr.probe(embeddings=file, factors=file, **options)
    columns = ["target", "metric", "pooling", "score", "low", "high"]
    pd.testing.assert_frame_equal(
        again[again.setting == "embeddings"][columns], first[first.setting == "trained"][columns]
    )
    if kind == "folds":
        np.testing.assert_array_equal(
            safetensors.numpy.load_file(file)["subject"], factors["subject"]
        )
        assert jr.probe(embeddings=file, factors={"own": X[:, 20] / 3}).score[0] > 0.99


def test_one_command_compares_encoders_and_its_file_gives_the_same(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data, encoder = images_command(tmp_path)[1], TESTS / "format1_encoder.safetensors"
    words = "probe", data, f"--encoder={encoder}", "--encoder=raw"
    found = json.loads(command(*words, "--json", "--save=a.safetensors", "--predictions=a.csv"))
    assert {(x["first"], x["second"]) for x in found["comparisons"]} == {(str(encoder), "raw")}
    assert "raw" in found["finding"] and (tmp_path / found["plot"]).stat().st_size
    table = pd.read_csv("a.csv").query("setting == 'raw' and target == 'kind'")
    assert np.mean(table.truth == table.prediction) == found["references"]["raw"]["kind"]

    words = "probe", "--embeddings=a.safetensors", "--factors=a.safetensors"
    assert json.loads(command(*words, "--json"))["comparisons"] == found["comparisons"]
    np.savez("b.npz", x=X, half=X[:, :12], y=Y)
    printed = command(
        "probe", "--embeddings=b.npz:x", "--embeddings=b.npz:half", "--factors=b.npz:y"
    )
    assert "It is better than b.npz:half" in " ".join(printed.split())


def test_a_run_is_never_tested_on_an_image_that_it_trained_on(tmp_path):
    images, labels = IMAGES[:240], {"digit": Y[:240]}
    data = jr.Dataset(images, labels)
    short = {
        "settings": ["simclr"],
        "seeds": [1],
        "train.steps": 4,
        "measure.steps": [2],
        "audit.every": 0,
    }
    jr.run(tmp_path / "study", data=data, config=short, stages=["train"])
    run, trained = tmp_path / "study/settings/simclr/seed1", set(data.splits.train)
    exported = jr.export_encoder(run, tmp_path / "a.safetensors")
    assert set(jr.evaluate(run, data).predictions.row) == set(data.splits.test)
    assert {"step 2", "step 4"} < set(jr.probe(run, data=data, checkpoint=[2, 4]).setting)

    grown = jr.Dataset(IMAGES[np.r_[500, :240]], {"digit": Y[np.r_[500, :240]]})
    for encoder in (run, exported):
        tested = set(jr.evaluate(encoder, grown).predictions.row - 1)
        assert len(tested) >= 40 and not tested & trained
    retyped = jr.Dataset(images.astype("u1"), labels)
    assert not set(jr.evaluate(run, retyped).predictions.row) & trained
    other = jr.Dataset(IMAGES[240:], {"digit": Y[240:]})
    assert len(set(jr.evaluate(run, other).predictions.row)) == 360
    with pytest.raises(jr.InputError, match="trained on nearly all"):
        jr.evaluate(run, jr.Dataset(images[data.splits.train], Y[data.splits.train]))

    (run.parent / "trained_on.bin").unlink()  # As in a folder of an earlier release.
    assert set(jr.evaluate(run, data).predictions.row) == set(data.splits.test)
    with pytest.raises(jr.InputError, match="Repeat its `run`"):
        jr.evaluate(run, grown)
