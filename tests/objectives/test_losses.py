import jax
import numpy as np
import pytest
from scipy import special

from jepa_readability.models import Encoder
from jepa_readability.objectives import BYOL, IJEPA, MAE, Masking, SimCLR
from jepa_readability.objectives.ijepa import CollapsingIJEPA
from jepa_readability.objectives.protocol import apply, init_params
from jepa_readability.runtime.plan import Plan
from jepa_readability.simulator import Views
from jepa_readability.training import OptimizerConfig
from jepa_readability.training.gradients import loss_and_gradients
from jepa_readability.training.trainer import State, Trainer

ENCODER = Encoder(width=8, depth=1, heads=2)
MASKING = Masking("unbiased", 2, (0.1, 0.3), context_min=2)
OBJECTIVES = {
    "ijepa": IJEPA(ENCODER, 8, 1, MASKING),
    "simclr": SimCLR(ENCODER, 16),
    "byol": BYOL(ENCODER, 16, 12),
    "mae": MAE(ENCODER, 8, 1),
}


def case(objective):
    """Parameters, different EMA parameters, and a batch of six noisy pairs."""
    rng = np.random.default_rng(0)
    first = rng.random((6, 16, 16, 2), np.float32) * rng.random((6, 1, 1, 2), np.float32)
    views = Views(first, first + 0.05 * rng.random(first.shape, np.float32))
    batch = jax.device_get(jax.jit(objective.prepare)(jax.random.key(0), views))
    shapes = jax.eval_shape(lambda: init_params(objective, jax.random.key(0), batch))
    params, other = (
        jax.tree.map(lambda s: 0.4 * rng.standard_normal(s.shape, np.float32), shapes) for _ in "ab"
    )
    return params, {name: other[name] for name in objective.ema}, batch


def dense(p, x):
    return np.asarray(x, np.float64) @ p["kernel"] + p["bias"]


def mlp(p, x):
    hidden = dense(p["fc1"], x)
    return dense(p["fc2"], hidden * special.ndtr(hidden))


def norm(p, x):
    return (x - x.mean(-1)[..., None]) / np.sqrt(x.var(-1)[..., None] + 1e-6) * p["scale"] + p[
        "bias"
    ]


def transformer(p, x):
    block = p["block0"]
    q, k, v = np.moveaxis(dense(block["qkv"], norm(block["norm1"], x)).reshape(-1, 3, 2, 4), 0, 2)
    read = special.softmax(q @ k.mT / 2, -1) @ v
    x = x + dense(block["proj"], np.hstack(read))
    return norm(p["norm"], x + mlp(block, norm(block["norm2"], x)))


CODES = np.array(
    [
        [f(i * w) for i in (c, r) for f in (np.sin, np.cos) for w in (1, 0.01)]
        for r, c in np.ndindex(4, 4)
    ]
)


def patches(image):
    return np.array(
        [image[4 * r : 4 * r + 4, 4 * c : 4 * c + 4].ravel() for r, c in np.ndindex(4, 4)]
    )


def encode(p, image, seen=slice(None)):
    return transformer(p["transformer"], (dense(p["embed"], patches(image)) + CODES)[seen])


def project(p, images):
    return np.array([mlp(p["projector"], encode(p["encoder"], image).mean(0)) for image in images])


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def simclr_loss(params, _, batch):
    z = unit(project(params, np.concatenate(batch)))
    logits = z @ z.T / 0.2
    return np.mean(
        [special.logsumexp(np.delete(r, i)) - r[(i + 6) % 12] for i, r in enumerate(logits)]
    )


def byol_loss(params, ema, batch):
    gaps = [
        unit(mlp(params["predictor"], project(params, a))) - unit(project(ema, b))
        for a, b in (batch, batch[::-1])
    ]
    return np.square(gaps).sum(-1).mean()


def mae_loss(params, _, batch):
    errors, decoder = [], params["decoder"]
    for image, seen, hidden in zip(*batch, strict=True):
        assert sorted([*seen, *hidden]) == list(range(16)) and len(hidden) == 12
        x = np.tile(decoder["mask_token"].astype(float), (16, 1))
        x[seen] = dense(decoder["embed"], encode(params["encoder"], image, seen))
        guess = dense(decoder["out"], transformer(decoder["transformer"], x + CODES))[hidden]
        y = patches(image)[hidden]
        errors.append(guess - (y - y.mean(1)[:, None]) / np.sqrt(y.var(1, ddof=1)[:, None] + 1e-6))
    return np.square(errors).mean()


@pytest.mark.parametrize("formula", [simclr_loss, byol_loss, mae_loss])
def test_losses_match_numpy(formula):
    objective = OBJECTIVES[formula.__name__.removesuffix("_loss")]
    arguments = case(objective)
    found = jax.jit(apply, static_argnums=0)(objective, *arguments)
    assert found == pytest.approx(formula(*arguments), rel=2e-5)


def whole_gradient(objective, *arguments):
    return jax.jit(jax.value_and_grad(apply, 1), static_argnums=0)(objective, *arguments)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_trimmed_microbatches_give_the_whole_batchs_gradient(name):
    arguments = OBJECTIVES[name], *case(OBJECTIVES[name])
    fast = jax.jit(loss_and_gradients, static_argnums=(0, 4))(*arguments, 2)
    ours, plain = (
        np.concatenate(jax.tree.leaves(x), axis=None) for x in (fast, whole_gradient(*arguments))
    )
    np.testing.assert_allclose(ours, plain, atol=1e-4 * np.abs(plain[1:]).max())


@pytest.mark.parametrize("name", OBJECTIVES)
def test_each_objective_learns(name):
    objective, recipe = (
        OBJECTIVES[name],
        OptimizerConfig(300, 10, (1e-3, 2e-2, 1e-3), (0, 0), (1, 1)),
    )
    params, _, batch = case(objective)
    trainer = Trainer(objective, None, recipe, Plan("float32"))

    @jax.jit
    def losses(params):
        start = State(0, 0, params, recipe.optimizer(objective.ema).init(params))
        return jax.lax.scan(lambda state, _: trainer.update(state, batch), start, length=300)[1]

    found = losses(params)
    assert found[-1] < (0.7 if name == "mae" else 0.3) * found[0]


def test_only_the_collapsing_control_sends_gradient_through_its_target():
    control = CollapsingIJEPA(ENCODER, 8, 1, MASKING)
    params, ema, batch = case(control)
    (loss, free), (same, stopped) = (
        whole_gradient(objective, params, ema, batch)
        for objective in (control, OBJECTIVES["ijepa"])
    )
    assert ema == {} and loss == pytest.approx(float(same), rel=1e-6)
    assert not np.allclose(*(g["encoder"]["embed"]["bias"] for g in (free, stopped)), atol=1e-4)
