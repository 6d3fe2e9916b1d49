import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jepa_readability.models.kernels import Arithmetic, arithmetic, attend, project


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
@pytest.mark.parametrize("outputs", [5, 40])
def test_project(dtype, tolerance, outputs):
    with arithmetic(Arithmetic(linear=dtype)):
        assert_same_function(project, jnp.matmul, [(3, 7, 16), (16, outputs)], tolerance)


@pytest.mark.parametrize(
    ("dtype", "fused", "keys", "tolerance"),
    [("float32", False, 6, 1e-5), ("bfloat16", False, 6, 2e-2), ("bfloat16", True, 9, 2e-2)],
)
def test_attention_ignores_padding(dtype, fused, keys, tolerance):
    def plain(q, k, v):
        weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k[:, :keys]) / 8**0.5)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v[:, :keys])

    def ours(q, k, v):
        return attend(q, k, v, np.arange(9) < keys if keys < 9 else None)

    with arithmetic(Arithmetic(attention=dtype, fused=fused)):
        assert_same_function(ours, plain, [(2, 5, 3, 8), (2, 9, 3, 8), (2, 9, 3, 8)], tolerance)
