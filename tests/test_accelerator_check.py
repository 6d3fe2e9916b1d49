import jax
import jax.numpy as jnp
import pytest

from experiments.accelerator_check import run_checks
from jepa_readability.models import kernels, transformer


def summed_in_bfloat16(x, kernel, bias):
    y = kernels._project(x, kernel)
    return y + bias.astype(y.dtype)


def a_tenth_too_large(x, kernel, bias):
    """Only in the narrow type, so that the float32 reference stays right."""
    y = kernels.dense(x, kernel, bias)
    return y + 0.1 * (bias - jax.lax.stop_gradient(bias)).astype(y.dtype) * (y.dtype != jnp.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dense", "passes"),
    [(kernels.dense, True), (summed_in_bfloat16, False), (a_tenth_too_large, False)],
)
def test_the_check_fails_for_wrong_gradients_of_the_biases_alone(dense, passes, monkeypatch):
    jax.clear_caches()  # A block is traced only once.
    monkeypatch.setattr(transformer, "dense", dense)
    checks = run_checks("tour", ["simclr"])
    jax.clear_caches()
    assert checks.passed.tolist() == [passes]
