import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jepa_readability import InputError
from jepa_readability.models import Encoder
from jepa_readability.objectives import BYOL, DINO, SimCLR
from jepa_readability.objectives.protocol import apply_with_state, init_params
from jepa_readability.simulator import Views
from jepa_readability.training import checks
from jepa_readability.training.gradients import loss_and_gradients
from jepa_readability.training.loop import train
from jepa_readability.training.run_folder import RunFolder
from jepa_readability.training.stack import Stack
from jepa_readability.training.trainer import Layout
from tests import toy


class Plus100(SimCLR):
    def __call__(self, batch, target):
        return super().__call__(batch, target) + 100


def test_a_subclass_is_trained_with_its_own_loss():
    encoder = Encoder(width=8, depth=1, heads=1)
    views = Views(*np.random.default_rng(0).random((2, 4, 8, 8, 1), np.float32))
    params = jax.jit(init_params, static_argnums=0)(SimCLR(encoder), jax.random.key(0), views)
    split = jax.jit(loss_and_gradients, static_argnums=(0, 4))
    parent, child = (split(cls(encoder), params, {}, views, 2)[0] for cls in (SimCLR, Plus100))
    assert child == pytest.approx(parent + 100)


def test_a_claim_lapses_only_if_the_loss_may_have_changed():
    class Centring:
        def project(self, images):
            return (x := super().project(images)) - x.mean(0)

    class Mixed(Centring, BYOL): ...

    class Grandchild(Plus100): ...

    class Audited(SimCLR):
        temperature: float = 0.5

        def pairs(self, batch, target):
            return None

    assert [c.microbatching for c in (Mixed, Grandchild, Audited)] == ["off", "off", "coupled"]


class Mean(toy.Toy):
    microbatching = "mean"


class Spread(toy.Toy):
    microbatching = "mean"

    def __call__(self, batch, target):
        return super().__call__(batch, target) + self.encoder(batch).var(0).sum()


class OnlyTheGradient(toy.Toy):
    microbatching = "mean"

    def __call__(self, batch, target):
        spread = self.encoder(batch).var(0).sum()
        return super().__call__(batch, target) + spread - jax.lax.stop_gradient(spread)


@pytest.mark.parametrize("wrong", [Spread, OnlyTheGradient])
def test_a_false_claim_is_refused_before_training(wrong, tmp_path):
    trainer, run = toy.trainer(microbatch=2), RunFolder(tmp_path)
    with pytest.raises(InputError, match=f"{wrong.__name__} claims microbatching"):
        train(dataclasses.replace(trainer, objective=wrong()), {1: run})
    assert not run.steps() and not run.metrics()
    assert (
        checks.check_splitting(dataclasses.replace(trainer, objective=Mean())).layout(1).shards == 4
    )


def test_a_false_claim_keeps_a_batch_on_one_device():
    trainer = dataclasses.replace(toy.trainer(), objective=Spread())
    assert checks.check_splitting(trainer).layout(1) == (1, 1, 1)


class Dropping(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dropout(0.5, deterministic=False)(nn.Dense(6)(x))


class Normalising(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm(use_running_average=False)(nn.Dense(6)(x))


@pytest.mark.parametrize("encoder", [Dropping, Normalising])
def test_a_built_in_objective_stays_whole_around_an_encoder_that_needs_it(encoder):
    trainer = toy.trainer(lambda key: Views(*jax.random.normal(key, (2, 8, 1, 5))), microbatch=2)
    checked = checks.check_splitting(
        dataclasses.replace(trainer, objective=DINO(encoder(), 7, 4, 9))
    )
    state, batch = checked.init(1), checked.batch(1, 0)
    whole, _ = apply_with_state(
        checked.objective, state.params, state.ema, batch, state.context(True)
    )
    assert checked.layout(1) == (1, 1, 1)
    assert jax.jit(checked.update)(state, batch)[1] == pytest.approx(float(whole), rel=1e-5)


class Wide(Mean):
    microbatching = "mean"

    def __call__(self, batch, target):
        waves = jnp.tanh(self.encoder(batch) @ jnp.linspace(0, 1, 3 * 20_000).reshape(3, -1))
        return jnp.square(jnp.cumsum(waves, 1)).mean()


@pytest.mark.parametrize(
    ("share", "together", "split"), [(1, 3, False), (0.4, 1, False), (0.2, 1, True)]
)
def test_the_plan_shrinks_until_it_fits(monkeypatch, caplog, share, together, split):
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    trainer = dataclasses.replace(toy.trainer(seeds_per_device=3), objective=Wide())
    limit = share * Stack(trainer, Layout(1, 3)).memory()
    monkeypatch.setattr(checks, "memory_limit", lambda: limit)
    fitted = checks.fit_memory(trainer, 3)
    assert (fitted.layout, bool(fitted.trainer.plan.microbatch)) == ((1, together, 1), split)
    assert fitted.memory() <= limit
    fitted.load([jax.device_get(trainer.init(1))])
    with jax.log_compiles():
        fitted.advance([1] * together)
    assert "XLA compilation" not in caplog.text
