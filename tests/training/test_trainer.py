import dataclasses
import re

import jax
import numpy as np
import pytest
from jax.tree_util import Partial

from jepa_readability.runtime.plan import Plan
from jepa_readability.study.sweep import make_sweep
from jepa_readability.training.gradients import loss_and_gradients
from jepa_readability.training.stack import Stack
from jepa_readability.training.trainer import Layout
from tests import tiny, toy

ACCELERATOR = Plan(attention="fused", steps_per_dispatch=20)


def shower_trainer(setting=tiny.SETTING, plan=None):
    plan = {f"plan.{key}": value for key, value in dataclasses.asdict(plan).items()} if plan else {}
    # Heads of size 8, which the fused attention takes.
    plan |= {"encoder.heads": 1, "ijepa.predictor_width": 8, "mae.decoder_width": 8}
    return make_sweep("quick", [setting], overrides=tiny.CONFIG | plan).settings[0].trainer


def losses(trainer, seeds, layout, steps=20):
    stack = Stack(trainer, Layout(*layout)).load([jax.device_get(trainer.init(s)) for s in seeds])
    size = trainer.plan.steps_per_dispatch
    found = [stack.advance([size] * len(seeds))["loss"] for _ in range(steps // size)]
    return dict(zip(seeds, np.hstack(found), strict=False))


@pytest.fixture(scope="module")
def alone():
    trainer = shower_trainer()
    return trainer, losses(trainer, [3], (1, 1))[3]


def test_a_seed_does_not_depend_on_its_neighbours_or_the_devices(alone):
    trainer, expected = alone
    found = losses(trainer, [5, 3], (2, 1))
    np.testing.assert_allclose(found[3], expected, rtol=1e-4)
    assert not np.allclose(found[5], expected, rtol=1e-3)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 2e-2)])
@pytest.mark.slow
def test_the_accelerators_plan_agrees_and_compiles_once(alone, precision, tolerance, caplog):
    trainer = shower_trainer(plan=dataclasses.replace(ACCELERATOR, precision=precision))
    found = losses(trainer, [1, 2, 4, 7, 3], (3, 2))
    np.testing.assert_allclose(found[3], alone[1], rtol=tolerance)
    stack = Stack(trainer, Layout(3, 2)).load([jax.device_get(trainer.init(9))])
    with jax.log_compiles():
        for steps in (1, 7):
            donated = stack._states
            stack.advance([steps] * 6)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(0)
        assert "Compiling" in caplog.text
    assert donated.params["encoder"]["embed"]["kernel"].is_deleted()


def lowered(trainer, platform):
    state = trainer.shapes
    states = jax.tree.map(lambda x: jax.ShapeDtypeStruct((2, *x.shape), x.dtype), state)
    traced = jax.jit(trainer.on_device).trace(
        states, np.ones(2, np.int32), Partial(trainer.batch_function)
    )
    return traced.lower(lowering_platforms=(platform,)).as_text()


# The type of a scatter into anything as large as an image.
SCATTERED = re.compile(r"stablehlo.scatter.*?\}\) : \(tensor<(?:\d+x)*?(\d{4,}x\w+>)", re.DOTALL)
HOST_VISIT = re.compile(r"callback|stablehlo\.(send|recv|infeed|outfeed)")


@pytest.mark.parametrize(
    "setting", ["ijepa_shared_mixed", "simclr_shared", "byol_shared", "mae_singleview"]
)
def test_a_stretch_lowers_for_accelerators_and_never_visits_the_host(setting):
    for platform, plan in (("cuda", ACCELERATOR), ("tpu", Plan(renderer="product"))):
        text = lowered(shower_trainer(setting, plan), platform)
        assert re.search(r"dot_general.*xbf16>", text) and not HOST_VISIT.search(text)
        assert ("xi32>" in " ".join(SCATTERED.findall(text))) == (platform == "cuda")


@pytest.mark.parametrize(
    "setting", ["ijepa_shared_default", "simclr_shared", "byol_shared", "mae_singleview"]
)
@pytest.mark.slow
def test_every_plan_gives_the_same_loss_and_gradients(setting):
    reference = shower_trainer(setting, Plan("float32", "float32", kernels="cpu"))
    state, batch = reference.init(1), jax.jit(reference.batch)(1, 0)
    # Larger weights, so that attention is far from uniform.
    params = jax.tree.map(lambda p: 10 * p if p.ndim > 1 else p, state.params)

    def under(plan):
        def work(params, ema, batch):
            return loss_and_gradients(reference.objective, params, ema, batch, plan.microbatch)

        with plan.applied():
            loss, gradients, _ = jax.jit(work)(params, state.ema, batch)
        return loss, np.concatenate(jax.tree.leaves(gradients), axis=None)

    expected = under(reference.plan)
    for plan, tolerance in ((Plan("float32", microbatch=2), 1e-4), (ACCELERATOR, 0.1)):
        for a, b in zip(under(plan), expected, strict=True):
            assert np.linalg.norm(a - b) < tolerance * np.linalg.norm(b)


def test_a_visit_to_the_host_would_be_seen():
    def batch(key):
        x = toy.normal_batch(key)
        return jax.pure_callback(np.sin, x, x, vmap_method="sequential")

    assert HOST_VISIT.search(lowered(toy.trainer(batch), "cpu"))


def test_seeds_on_one_device_take_a_bucket_that_fits_them_all():
    trainer = dataclasses.replace(toy.trainer(), objective=toy.Padded())
    together, apart = (losses(trainer, [1, 2, 3], layout) for layout in ((1, 3), (3, 1)))
    np.testing.assert_allclose(list(together.values()), list(apart.values()), rtol=1e-5)


def test_stored_data_is_an_argument_and_not_a_constant():
    data = np.random.default_rng(0).standard_normal((50, 3), np.float32)

    def draw(data, key):
        return jax.random.choice(key, data, (8,))

    passed, closed = (
        losses(toy.trainer(f), [1, 2], (2, 1))
        for f in (Partial(draw, data), lambda k: draw(data, k))
    )
    np.testing.assert_allclose(passed[2], closed[2], rtol=1e-6)


@pytest.mark.parametrize(
    ("seeds", "most", "layout"), [(1, 3, (1, 1)), (6, 1, (4, 1)), (6, 3, (4, 2)), (13, 3, (4, 2))]
)
def test_layout(seeds, most, layout):
    assert toy.trainer(seeds_per_device=most).layout(seeds) == (*layout, 1)
