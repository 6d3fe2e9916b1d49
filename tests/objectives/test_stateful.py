"""Objectives with randomness, state and metrics: LeJEPA, DINO, and the protocol behind them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special

from jepa_readability import InputError
from jepa_readability.objectives import DINO, LeJEPA, Objective
from jepa_readability.objectives.lejepa import epps_pulley, sigreg
from jepa_readability.objectives.protocol import METRICS, TARGET_STATS
from jepa_readability.runtime.plan import Plan
from jepa_readability.simulator import Views
from jepa_readability.training import OptimizerConfig
from jepa_readability.training.loop import Recording, train
from jepa_readability.training.run_folder import RunFolder
from jepa_readability.training.trainer import Trainer


class Linear(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(6)(x)


def views(key, share=None):
    x = jax.random.normal(key, (3, 8, 1, 5))
    return Views(x[0] + 0.1 * x[1], x[0] + 0.1 * x[2])


def trainer(objective, **plan):
    optimizer = OptimizerConfig(12, 1, ema_decay=(0.5, 0.5))
    return Trainer(objective, views, optimizer, Plan("float32", steps_per_dispatch=5, **plan))


def step(trainer, state=None):
    state = state or trainer.init(1)
    batch = trainer.batch(state.seed, state.step)
    return state, batch, *jax.device_get(jax.jit(trainer.update)(state, batch))


def test_epps_pulley_of_a_point_mass_is_its_integral():
    def integrand(t):
        gaussian = np.exp(-t * t / 2)
        return abs(np.exp(0.7j * t) - gaussian) ** 2 * gaussian

    expected = 40 * integrate.quad(integrand, -3, 3)[0]
    assert epps_pulley(jnp.full(40, 0.7)) == pytest.approx(expected, rel=2e-3)


def test_sigreg_of_a_gaussian_is_its_expectation():
    # ∫ (1 − φ²) φ dt from −3 to 3.
    expected = (2 * np.pi) ** 0.5 * (special.erf(3 / 2**0.5) - special.erf(3 * 1.5**0.5) / 3**0.5)
    z = np.random.default_rng(0).standard_normal((200, 64, 16), np.float32)
    assert sigreg(z, jax.random.key(0), 16) == pytest.approx(expected, rel=0.04)
    assert sigreg(0.1 * z, jax.random.key(0), 16) > 10 * expected


def test_lejepa_s_loss_is_the_mix_of_its_metrics():
    objective = LeJEPA(Linear(), projector_width=7, dimensions=3, sigreg_weight=0.25)
    state, batch, after, loss = step(trainer(objective))
    variables = {"params": state.params, **state.variables}
    (a, b), _ = objective.apply(variables, batch, method="project", mutable=True)
    metrics = after.variables[METRICS]
    assert metrics["invariance"] == pytest.approx(float(np.square(a - b).mean()) / 4, rel=1e-4)
    assert loss == pytest.approx(0.75 * metrics["invariance"] + 0.25 * metrics["sigreg"], rel=1e-5)


def test_dino_s_loss_and_centre_follow_their_formulas():
    objective = DINO(Linear(), head_width=7, bottleneck=4, prototypes=9)
    first = step(trainer(objective))
    assert not first[0].variables["state"]["center"].any()
    state, batch, after, loss = step(trainer(objective), first[2])

    def scores(params, images):
        variables = {"params": params, **state.variables}
        return np.float64(objective.apply(variables, images, method="scores"))

    student, teacher = ([scores(p, x) for x in batch] for p in (state.params, state.ema))
    center = np.float64(state.variables["state"]["center"])
    terms = [
        special.softmax((teacher[i] - center) / 0.04, -1)
        * special.log_softmax(student[1 - i] / 0.1, -1)
        for i in (0, 1)
    ]
    assert np.abs(teacher).max() <= 1 and center.any()
    assert loss == pytest.approx(-np.sum(terms, -1).mean(), rel=1e-4)
    expected = 0.9 * center + 0.1 * np.mean(teacher, (0, 1))
    np.testing.assert_allclose(after.variables["state"]["center"], expected, atol=1e-6)


@pytest.mark.parametrize("objective", [LeJEPA(Linear(), 7, 3), DINO(Linear(), 7, 4, 9)], ids=type)
def test_state_and_metrics_resume_bit_for_bit(tmp_path, objective):
    whole, broken, one = RunFolder(tmp_path / "a"), RunFolder(tmp_path / "b"), trainer(objective)
    for run, stop in ((whole, 12), (broken, 3), (broken, 12)):
        train(one, {1: run}, stop, recording=Recording(log_every=1))
    assert whole.metrics() == broken.metrics() and len(whole.metrics()[-1]) > 2
    np.testing.assert_equal(whole.restore(12), broken.restore(12))
    assert whole.restore(12)["variables"].keys() > {METRICS}


class Logging(Objective):
    encoder: nn.Module
    metric: str = "size"

    def embed(self, batch):
        self.log_metric(self.metric, jnp.abs(batch.first).mean())
        return self.encoder(batch.first)

    def couple(self, embeddings):
        self.log_metric("clock", self.training_step())
        self.log_metric("draw", jax.random.uniform(self.make_rng("anything")))
        return jnp.square(embeddings).mean()

    def __call__(self, batch, target):
        self.sow("extras", "unused", batch.first)
        return self.couple(self.embed(batch))


@pytest.mark.parametrize("claim", ["off", "mean", "coupled"])
def test_metrics_know_the_step_and_get_new_keys_however_the_batch_is_split(tmp_path, claim):
    one = trainer(type("Claiming", (Logging,), {"microbatching": claim})(Linear()), microbatch=2)
    runs = {seed: RunFolder(tmp_path / str(seed)) for seed in (1, 2)}
    train(one, runs, 7, recording=Recording(log_every=1))
    rows = runs[1].metrics()
    assert [row["clock"] for row in rows] == list(range(7))
    assert rows[6]["size"] == pytest.approx(float(np.abs(one.batch(1, 6).first).mean()), rel=1e-5)
    assert len({row["draw"] for run in runs.values() for row in run.metrics()}) == 14


def test_a_metric_can_t_hide_the_loss():
    with pytest.raises(InputError, match="can't be named 'loss'"):
        trainer(Logging(Linear(), "loss")).init(0)


def test_the_target_keeps_batch_statistics_of_its_own():
    class Normalised(Objective):
        ema = ("encoder",)

        def setup(self):
            self.encoder = nn.BatchNorm(use_running_average=False, momentum=0.0)

        def __call__(self, batch, target):
            return (self.encoder(batch.first) * target.encoder(batch.second + 5)).mean()

    _, batch, after, _ = step(trainer(Normalised(), microbatch=2))
    for name, x in (("batch_stats", batch.first), (TARGET_STATS, batch.second + 5)):
        np.testing.assert_allclose(
            after.variables[name]["encoder"]["mean"], np.mean(x, (0, 1)), atol=1e-5
        )
