"""The objectives and the EMA, outside the trainer."""

import jax
import numpy as np
import optax
import pytest

from jepa_readability import InputError
from jepa_readability.models import Encoder
from jepa_readability.objectives import DINO, Views, init_objective, objective_loss
from jepa_readability.runtime.plan import Plan
from jepa_readability.training import OptimizerConfig, ema_params, track_ema
from jepa_readability.training.trainer import Trainer

VIEWS = Views(*np.random.default_rng(0).normal(size=(2, 4, 8, 8, 1)).astype("f"))
OBJECTIVE = DINO(Encoder(4, 8, 1, 2), 8, 4, 16)  # It has an EMA, and state.


def test_a_users_loop_takes_the_trainers_steps():
    config = OptimizerConfig(steps=3, warmup_steps=0, ema_decay=(0.5, 0.5))
    plan = Plan("float32", "float32", kernels="cpu")
    trainer = Trainer(OBJECTIVE, lambda key: VIEWS, config, plan)
    theirs, optimizer = trainer.init(0), config.optimizer(OBJECTIVE.ema)
    params, opt_state = theirs.params, optimizer.init(theirs.params)
    _, state = init_objective(OBJECTIVE, jax.random.key(0), VIEWS)
    ours = jax.jit(jax.value_and_grad(objective_loss, 1, has_aux=True), static_argnums=0)
    for step in range(3):
        inputs = params, ema_params(opt_state), state, jax.random.key(step), VIEWS
        (loss, state), gradients = ours(OBJECTIVE, *inputs)
        updates, opt_state = optimizer.update(gradients, opt_state, params)
        params = optax.apply_updates(params, updates)
        theirs, expected = jax.jit(trainer.update)(theirs, VIEWS)
        assert float(loss) == pytest.approx(float(expected), rel=1e-5)


def test_a_missing_ema_or_a_bare_batch_is_refused():
    key = jax.random.key(0)
    with pytest.raises(InputError, match="needs the EMA of encoder"):
        objective_loss(OBJECTIVE, {}, {}, {}, key, VIEWS)
    with pytest.raises(InputError, match="must be Views"):
        init_objective(OBJECTIVE, key, VIEWS.first)
    with pytest.raises(InputError, match="needs one track_ema"):
        ema_params(optax.adam(1).init({"w": 1.0}))
    with pytest.raises(InputError, match="needs the parameters"):
        track_ema(0.9, ()).update({}, track_ema(0.9, ()).init({}))
