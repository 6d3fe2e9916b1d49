"""The few operations that take nearly all the time, and the one place that chooses how they run.

An accelerator's time goes to memory traffic, so it gets plain operations on narrow types, which its
compiler is free to fuse. A CPU's goes to products, so it gets those of `cpu_kernels`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jepa_readability.models import cpu_kernels
from jepa_readability.runtime.plan import arithmetic


def _product(a: jax.Array, b: jax.Array, dtype: str, result: str | None = None) -> jax.Array:
    precision = "highest" if dtype == "float32" else "default"
    a, b = a.astype(dtype), b.astype(dtype)
    return jnp.matmul(a, b, precision=precision, preferred_element_type=result)


def _project(x: jax.Array, kernel: jax.Array) -> jax.Array:
    product = cpu_kernels.project if arithmetic.value.cpu else _product
    rows = product(x.reshape(-1, x.shape[-1]), kernel, arithmetic.value.linear)
    return rows.reshape(*x.shape[:-1], -1)


def project(x: jax.Array, kernel: jax.Array, *_: Any, **__: Any) -> jax.Array:
    """`x @ kernel` in float32, in the form of the `dot_general` that `nn.Dense` takes."""
    return _project(x, kernel).astype(jnp.float32)


def dense(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    """`x @ kernel + bias`, which may be in a narrow type."""
    y = _project(x, kernel)
    # Broadcasting before rounding makes the bias's gradient a sum in float32, and not in y's type.
    return y + jnp.broadcast_to(bias, y.shape).astype(y.dtype)


def attend(q: jax.Array, k: jax.Array, v: jax.Array, valid: jax.Array | None = None) -> jax.Array:
    """Attention over (batch, tokens, heads, size), to the `valid` tokens: the first, if fused."""
    _, dtype, fused, _ = arithmetic.value
    # cuDNN takes only 16-bit heads of these sizes.
    if fused and dtype == "bfloat16" and q.shape[-1] in range(8, 129, 8):
        keys = None if valid is None else valid.sum()
        return _fused_attention(*(x.astype(dtype) for x in (q, k, v)), keys=keys)
    q, k, v = (x.swapaxes(1, 2) for x in (q * q.shape[-1] ** -0.5, k, v))
    bias = None if valid is None else jnp.where(valid, 0.0, -1e9)
    return softmax_pool(q, k, v, bias, dtype).swapaxes(1, 2)


def _fused_attention(*qkv: jax.Array, keys: jax.Array | int | None) -> jax.Array:
    queries, tokens = (x.shape[1] for x in qkv[:2])
    # JAX refuses cuDNN's gradient at odd lengths.
    q, k, v = (jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0)]) for x in qkv)
    keys = tokens if keys is None and tokens % 2 else keys
    lengths: dict[str, Any] = {}
    if keys is not None:
        # Under `vmap`, cuDNN's rule needs both lengths to be mapped if the queries are.
        zeros = jnp.where(q[:, 0, 0, 0] > 0, 0, 0).astype(jnp.int32)
        lengths = {"query_seq_lengths": zeros + q.shape[1], "key_value_seq_lengths": zeros + keys}
    kernel: Any = "cudnn" if jax.default_backend() == "gpu" else "xla"
    return jax.nn.dot_product_attention(q, k, v, implementation=kernel, **lengths)[:, :queries]


def softmax_pool(q: jax.Array, k: jax.Array, v: jax.Array, bias: Any, dtype: str) -> jax.Array:
    """softmax(q kᵀ + bias) v over (..., tokens, size). `bias` is None, or may lack leading axes."""
    if arithmetic.value.cpu:
        return cpu_kernels.softmax_pool(q, k, v, bias, dtype)
    logits = _product(q, k.mT, dtype, "float32")
    return _product(jax.nn.softmax(logits if bias is None else logits + bias), v, dtype)


def standardise(x: jax.Array, epsilon: float) -> jax.Array:
    """A LayerNorm with no scale or bias, whose result may be in a narrow type."""
    return _standardise(x, epsilon, "float32" if arithmetic.value.cpu else arithmetic.value.linear)


# The gradient needs only the result, which the next product keeps anyway, and not the wider x.
@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _standardise(x: jax.Array, epsilon: float, dtype: str) -> jax.Array:
    return _standardise_forward(x, epsilon, dtype)[0]


def _standardise_forward(x: jax.Array, epsilon: float, dtype: str) -> tuple:
    mean, power = x.mean(-1, keepdims=True), (x * x).mean(-1, keepdims=True)
    scale = jax.lax.rsqrt(jnp.maximum(power - mean * mean, 0) + epsilon)
    y = ((x - mean) * scale).astype(dtype)
    # The barrier keeps XLA from computing y again from the wider x.
    y = y if y.dtype == x.dtype else jax.lax.optimization_barrier(y)
    return y, (y, scale)


def _standardise_backward(_epsilon: float, _dtype: str, saved: tuple, gradient: jax.Array) -> tuple:
    y, scale, g = (x.astype(jnp.float32) for x in (*saved, gradient))
    return (scale * (g - g.mean(-1, keepdims=True) - y * (g * y).mean(-1, keepdims=True)),)


_standardise.defvjp(_standardise_forward, _standardise_backward)


def add(stream: jax.Array, update: jax.Array) -> jax.Array:
    """The residual stream after a layer. Its gradient is rounded as that layer's result is."""
    return stream + update if stream.dtype == update.dtype else _add(stream, update)


@jax.custom_vjp
def _add(stream: jax.Array, update: jax.Array) -> jax.Array:
    return stream + update


def _add_backward(_: None, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    # The barrier keeps XLA from undoing the rounding, and storing both.
    narrow = jax.lax.optimization_barrier(gradient.astype(jnp.bfloat16))
    return narrow.astype(gradient.dtype), narrow


_add.defvjp(lambda stream, update: (stream + update, None), _add_backward)


@jax.custom_vjp
def permute(x: jax.Array, order: jax.Array) -> jax.Array:
    """`x[:, order]` for a permutation. Its automatic gradient would be a slow scatter."""
    return x.at[:, order].get(mode="promise_in_bounds", wrap_negative_indices=False)


permute.defvjp(
    lambda x, order: (permute(x, order), order),
    lambda order, gradient: (permute(gradient, jnp.argsort(order)), None),
)
