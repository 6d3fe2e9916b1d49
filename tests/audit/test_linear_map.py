import numpy as np
import pytest

from jepa_readability.audit import audit
from jepa_readability.audit.frames import held_out, mapped_ranks


def test_independent_noise_gives_no_bits_by_any_route():
    result = audit(*np.random.default_rng(0).standard_normal((2, 32, 16, 768), np.float32))
    for found in (result["linear_map"], *result["frames"].values()):
        assert found["bits"] == pytest.approx(0, abs=0.25)


def test_ranks_are_those_of_a_ridge_regression_that_never_saw_the_test_rows():
    context, candidate = np.random.default_rng(0).standard_normal((2, 20, 3, 12))
    test = held_out(np.arange(20))
    x, y = (side - side[~test].mean(0) for side in (context, candidate))
    x_fit, y_fit = x[~test].reshape(-1, 12), y[~test].reshape(-1, 12)
    gram = x_fit.T @ x_fit
    weights = np.linalg.solve(gram + 1e-3 * gram.diagonal().mean() * np.eye(12), x_fit.T @ y_fit)
    directions = y / np.linalg.norm(y, axis=-1, keepdims=True)
    scores = np.einsum("ikd,jkd->ikj", x @ weights, directions)
    expected = 1 + (scores > np.einsum("iki->ik", scores)[..., None]).sum(-1)

    instance, category = np.indices((20, 3)).reshape(2, -1)
    sides = context.reshape(60, 12), candidate.reshape(60, 12)
    found = mapped_ranks(*sides, rows=np.arange(60), category=category, instance=instance)
    np.testing.assert_array_equal(found.rank, expected[test].ravel())


def test_a_category_that_the_fit_never_saw_does_not_ask():
    rows, test = np.random.default_rng(0).standard_normal((40, 4)), held_out(np.arange(40))
    category = np.isin(np.arange(40), np.flatnonzero(test)[:3])
    found = mapped_ranks(rows, rows, rows=np.arange(40), category=category)
    np.testing.assert_array_equal(found.instance, np.flatnonzero(test)[3:])
