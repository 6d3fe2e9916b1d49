import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jepa_readability.models import cpu_kernels
from jepa_readability.models.kernels import attend, dense, permute, project
from jepa_readability.models.transformer import Transformer
from jepa_readability.runtime.plan import Arithmetic, Plan, arithmetic


def assert_same_function(ours, plain, shapes, tolerance):
    """Compares the values, and the gradients along a random direction."""
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]
    direction = rng.standard_normal(jax.eval_shape(plain, *inputs).shape, np.float32)

    def both(function):
        value, pull = jax.vjp(function, *inputs)
        return value, *pull(direction)

    for a, b in zip(*(jax.jit(both, static_argnums=0)(f) for f in (ours, plain)), strict=True):
        assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 1e-2)])
@pytest.mark.parametrize(("outputs", "cpu"), [(5, True), (40, True), (5, False)])
def test_project(dtype, tolerance, outputs, cpu):
    with arithmetic(Arithmetic(linear=dtype, cpu=cpu)):
        assert_same_function(project, jnp.matmul, [(3, 7, 16), (16, outputs)], tolerance)


def test_a_bias_sums_its_gradient_in_float32():
    # As under SimCLR, each image's tokens share a gradient, and those of the images nearly cancel.
    shared = np.repeat([1, -1], 4096)[:, None] * np.linspace(1, 2, 4)
    direction = (shared + 2.0**-5).astype(jnp.bfloat16)
    x, kernel = np.ones((8192, 2), "f"), np.ones((2, 4), "f")

    def gradient(bias, direction):
        return jax.vjp(lambda bias: dense(x, kernel, bias), bias)[1](direction)[0]

    with arithmetic(Arithmetic(linear="bfloat16", cpu=False)):
        found = jax.jit(gradient)(np.zeros(4, "f"), direction)
    np.testing.assert_allclose(found, direction.astype(float).sum(0), rtol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "fused", "keys", "tolerance"),
    [
        ("float32", False, 6, 1e-5),
        ("bfloat16", False, 6, 2e-2),
        ("bfloat16", True, 6, 2e-2),
        ("bfloat16", True, None, 2e-2),
    ],
)
@pytest.mark.parametrize("cpu", [True, False])
def test_attention_ignores_padding(dtype, fused, keys, tolerance, cpu):
    def plain(q, k, v):
        weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k[:, :keys]) / 8**0.5)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v[:, :keys])

    def ours(q, k, v):
        return attend(q, k, v, keys and np.arange(9) < keys).astype("float32")

    with arithmetic(Arithmetic(attention=dtype, fused=fused, cpu=cpu)):
        assert_same_function(ours, plain, [(2, 5, 3, 8), (2, 9, 3, 8), (2, 9, 3, 8)], tolerance)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_deterministic_plan_keeps_off_cudnn(deterministic, monkeypatch):
    kernels, x = [], np.ones((1, 2, 1, 8), "f")

    def fused(q, k, v, implementation):
        kernels.append(implementation)
        return q

    monkeypatch.setattr(jax.nn, "dot_product_attention", fused)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with Plan(attention="fused", deterministic=deterministic).applied():
        attend(x, x, x)
    assert kernels == ([] if deterministic else ["cudnn"])


def test_permute():
    order = np.array([3, 0, 4, 1, 2])
    assert_same_function(lambda x: permute(x, order), lambda x: x[:, order], [(2, 5, 3)], 0)


def test_rounding_is_that_of_bfloat16():
    words = np.random.default_rng(0).integers(2**32, size=10_000, dtype=np.uint32)
    # Ties both ways, the largest number, infinity, and NaNs that a carry would turn into zeros.
    special = [0x3F808000, 0x3F818000, 0x7F7FFFFF, 0xFF800000, 0x7FFFFFFF, 0xFFFFFFFF]
    x = np.append(words, np.uint32(special)).view(np.float32)
    ours = jax.jit(cpu_kernels._rounded, static_argnums=1)(x, "bfloat16")
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(np.float32(ours), np.float32(x.astype(jnp.bfloat16)))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("skip", [0, 4])
def test_padding_may_lie_anywhere(skip, fused):
    model, valid = Transformer(2, 2), np.array([1, 0, 1, 0, 0, 1, 1, 0, 1], bool)
    x = np.random.default_rng(0).standard_normal((2, 9, 8), np.float32)
    params = jax.tree.map(lambda p: 20 * p, jax.jit(model.init)(jax.random.key(0), x))
    unpadded = jax.jit(model.apply)(params, x[:, valid])[:, valid[:skip].sum() :]
    with arithmetic(Arithmetic(fused=fused)):
        padded = jax.jit(model.apply, static_argnums=3)(params, x, valid, skip)
    np.testing.assert_allclose(padded[:, valid[skip:]], unpadded, atol=2e-3)
