import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jepa_readability import InputError
from jepa_readability.models import Encoder
from jepa_readability.objectives import BYOL, SimCLR
from jepa_readability.objectives.protocol import init_params
from jepa_readability.simulator import Views
from jepa_readability.training import RunFolder, checks, train
from jepa_readability.training.gradients import loss_and_gradients
from jepa_readability.training.trainer import stack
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
    checks.check_microbatching(dataclasses.replace(trainer, objective=Mean()))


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
    limit = share * trainer.memory((1, 3))
    monkeypatch.setattr(checks, "memory_limit", lambda: limit)
    fitted = checks.fit_memory(trainer, 3)
    assert (fitted.layout(3), bool(fitted.plan.microbatch)) == ((1, together), split)
    assert fitted.memory((1, together)) <= limit
    states = stack([jax.device_get(fitted.init(1))], (1, together))
    with jax.log_compiles():
        fitted.advance(states, np.ones((1, together), np.int32))
    assert "XLA compilation" not in caplog.text
