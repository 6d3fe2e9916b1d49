"""Four steps of the original PyTorch I-JEPA, which were computed in float64."""

import jax
import numpy as np
import pytest

from jepa_readability.encoders.torch_checkpoint import _linear, _transformer, encoder_params
from jepa_readability.models import Encoder
from jepa_readability.objectives import IJEPA, Objective
from jepa_readability.objectives.ijepa import MaskedViews
from jepa_readability.objectives.masks import Masks
from jepa_readability.runtime.plan import Plan
from jepa_readability.simulator import Views
from jepa_readability.training import OptimizerConfig
from jepa_readability.training.gradients import loss_and_gradients
from jepa_readability.training.trainer import State, Trainer

OBJECTIVE = IJEPA(Encoder(width=24, depth=2), predictor_width=12, predictor_depth=2)
RECIPE = OptimizerConfig(6, 2, (2e-3, 1e-2, 1e-5), (0.04, 0.4), (0.9, 1.0))


def predictor_params(weights):
    """Parameters for `Predictor`."""
    return {
        "mask_token": weights["mask_token"][0],
        "embed": _linear(weights, "predictor_embed"),
        "transformer": _transformer(weights, "predictor_"),
        "out": _linear(weights, "predictor_proj"),
    }


class Untrimmed(IJEPA):
    buckets = Objective.buckets


@pytest.fixture(scope="module")
def reference(shared):
    return dict(np.load(shared / "reference/ijepa_steps.npz"))


def under(reference, prefix):
    return {
        k.removeprefix(prefix): v.astype("f") for k, v in reference.items() if k.startswith(prefix)
    }


def params_of(reference, stage):
    return {
        "encoder": encoder_params(under(reference, f"{stage}/encoder/")),
        "predictor": predictor_params(under(reference, f"{stage}/predictor/")),
    }


def batch_of(reference, padding=0):
    views = (
        reference[k].transpose(0, 2, 3, 1).astype("f") for k in ("context_image", "target_image")
    )
    context = np.pad(reference["context_index"], [(0, 0), (0, padding)], constant_values=5)
    targets = np.pad(reference["target_index"], [(0, 0), (0, 0), (0, padding)], constant_values=9)
    return MaskedViews(Views(*views), Masks(context, targets, np.full(4, 18), np.full(4, 12)))


def assert_close(ours, theirs, tolerance):
    def check(path, a, b):
        name = jax.tree_util.keystr(path)
        if name.endswith(
            "['qkv']['bias']"
        ):  # The key's true gradient is 0, so Adam moves it by noise.
            a, b = (np.asarray(x).reshape(3, -1)[::2] for x in (a, b))
        assert np.abs(a - b).max() <= tolerance * np.abs(b).max(), name

    jax.tree.map_with_path(check, ours, theirs)


def test_schedules(reference):
    for name in ("learning_rate", "weight_decay", "ema_decay"):
        found = getattr(RECIPE, f"{name}_at")(np.arange(4))
        np.testing.assert_allclose(found, reference[name], rtol=1e-5)


def test_tokens_and_predictions(reference):
    params, batch = params_of(reference, "start"), batch_of(reference)
    target = encoder_params(under(reference, "start/target_encoder/"))
    encode = jax.jit(OBJECTIVE.encoder.apply)
    found = {
        "target_tokens": encode({"params": target}, batch.views.second),
        "context_tokens": encode(
            {"params": params["encoder"]}, batch.views.first, batch.masks.context
        ),
        "prediction": jax.jit(lambda p: OBJECTIVE.apply({"params": p}, batch, method="predict"))(
            params
        ),
    }
    assert_close(found, {name: reference[name] for name in found}, 2e-5)


@pytest.mark.parametrize(("padding", "microbatch"), [(0, 0), (3, 2)])
def test_loss_and_gradients_whatever_the_padding(reference, padding, microbatch):
    ema = {"encoder": encoder_params(under(reference, "start/target_encoder/"))}
    loss, gradients, _ = jax.jit(loss_and_gradients, static_argnums=(0, 4))(
        Untrimmed(OBJECTIVE.encoder, 12, 2),
        params_of(reference, "start"),
        ema,
        batch_of(reference, padding),
        microbatch,
    )
    assert loss == pytest.approx(reference["loss"][0], rel=1e-5)
    assert_close(gradients, params_of(reference, "gradient"), 1e-4)


def test_four_steps(reference):
    trainer = Trainer(Untrimmed(OBJECTIVE.encoder, 12, 2), None, RECIPE, Plan("float32"))
    params = params_of(reference, "start")
    opt_state = RECIPE.optimizer(OBJECTIVE.ema).init(params)
    target = {"encoder": encoder_params(under(reference, "start/target_encoder/"))}
    opt_state["ema"] = opt_state["ema"]._replace(params=target)
    state, update = State(np.int32(0), np.int32(0), params, opt_state), jax.jit(trainer.update)
    for expected in reference["loss"]:
        state, loss = update(state, batch_of(reference))
        assert loss == pytest.approx(expected, rel=1e-4)
    assert_close(state.params, params_of(reference, "end"), 2e-3)
    assert_close(
        state.ema["encoder"], encoder_params(under(reference, "end/target_encoder/")), 2e-3
    )
