"""A quick part of `experiments.scores.reader`, whose peers are scikit-learn's."""

import numpy as np
import pytest
from sklearn.datasets import load_digits

import jepa_readability as jr
from experiments.scores import reader

DIGITS = reader.Problem(*load_digits(return_X_y=True))
PROBLEMS = {
    "ordered": lambda rng: reader.ordered(rng, 600, 32),
    "many classes": lambda rng: reader.clusters(rng, np.arange(900) % 100, 16, 1.5),
    "sparse": reader.sparse,
    "badly scaled": reader.badly_scaled,
    "skewed": reader.skewed,
    "one shot": lambda _: DIGITS._replace(shots=1),
    "five shots": lambda _: DIGITS._replace(shots=5),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_default_probe_is_as_good_as_scikit_learn_s_best(name):
    found = reader.compare(PROBLEMS[name](np.random.default_rng(0)), 0)
    assert found["ours"] > found["best"] - 0.02, found


def test_a_column_that_is_silent_in_training_does_not_blow_up():
    x = np.random.default_rng(0).normal(size=(300, 8))
    x[:, 1] *= 1e-6
    x[-1, 1], y = 1, x[:, 0] + x[:, 2] * 0.1 + np.sin(np.arange(300.0) ** 2) / 10
    split = np.where(np.arange(300) < 200, "train", "test")
    for probe in ("ridge", "mlp"):
        assert (
            jr.score(
                x * np.logspace(0, 3, 8) ** (np.arange(8) > 1), y, split=split, probe=probe
            ).table.score[0]
            > 0.8
        )


def test_no_label_of_a_test_row_has_a_part_in_its_prediction():
    rng = np.random.default_rng(0)
    tokens = rng.normal(size=(240, 4, 6))
    y = tokens[:, 0, 0] + tokens[:, :, 1].mean(1) + rng.normal(size=240)
    first = jr.score(tokens, y).predictions.query("setting == 'embeddings'")
    held = (first.fit == 2).to_numpy()
    second = jr.score(tokens, np.where(held, -9 * y, y)).predictions.query(
        "setting == 'embeddings'"
    )
    np.testing.assert_array_equal(first.prediction[held], second.prediction[held])
    assert not np.allclose(first.prediction[~held], second.prediction[~held])


def test_a_constant_class_token_is_never_the_pooling():
    rng = np.random.default_rng(0)
    tokens, y = rng.normal(size=(150, 3, 8)), rng.integers(5, size=150)
    tokens[:, 1:] += 4 * np.eye(8)[y, None]
    tokens[:, 0] = 1
    first = jr.score(tokens, y, drop_tokens=1).table.iloc[0]
    assert first.pooling == "mean" and first.score > 0.95
