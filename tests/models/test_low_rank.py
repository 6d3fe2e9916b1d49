"""The predictors that part rank from capacity in the study of the width gap."""

import jax
import numpy as np
import pytest

from experiments.width_gap import SETTINGS
from experiments.width_gap_predictors import RANK, LowRankPredictor
from jepa_readability.models import Predictor

CONTEXT = np.random.default_rng(0).normal(size=(2, 5, 64)).astype(np.float32)
PLACES = np.tile(np.arange(5), (2, 1)), np.arange(8, 32).reshape(2, 2, 6), 6


def params(predictor):
    return jax.jit(lambda key: predictor.init(key, CONTEXT, *PLACES))(jax.random.key(0))


def test_at_the_narrow_width_it_is_the_ordinary_predictor():
    ordinary, low = Predictor(RANK, 1, 2, 64), LowRankPredictor(RANK, 1, 2, 64)
    inputs = params(ordinary), CONTEXT, *PLACES
    np.testing.assert_array_equal(low.apply(*inputs), ordinary.apply(*inputs))


def test_predictions_and_the_encoder_s_gradient_have_the_narrow_rank():
    low = LowRankPredictor(64, 1, 2, 64)
    weights = params(low)
    out, back = jax.vjp(lambda context: low.apply(weights, context, *PLACES), CONTEXT)
    (gradient,) = back(np.random.default_rng(1).normal(size=out.shape).astype(np.float32))
    # A LayerNorm ignores its input's mean, which costs the gradient one direction.
    assert [np.linalg.matrix_rank(x.reshape(-1, 64)) for x in (out, gradient)] == [RANK, RANK - 1]


@pytest.mark.parametrize("name", ["width64_rank8", "width8_large"])
def test_it_has_about_the_wide_predictor_s_parameters(name):
    def count(predictor):
        return sum(x.size for x in jax.tree.leaves(jax.eval_shape(lambda: params(predictor))))

    keys = SETTINGS[name]
    size = keys["ijepa.predictor_width"], keys["ijepa.predictor_depth"], 2, 64
    low = LowRankPredictor(*size, keys.get("custom.mlp_ratio", 4))
    assert count(low) == pytest.approx(count(Predictor(64, 3, 2, 64)), rel=0.05)
