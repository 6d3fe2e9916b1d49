"""Products and attention for a CPU, with float32 results and their gradients written out.

Automatic gradients would multiply in float32 even when the forward pass is in bfloat16, and would
contract over a leading axis, which sends a CPU to a much slower routine.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

_NAN = 0x7FC0  # In bfloat16.


def _rounded(x: jax.Array, dtype: str) -> jax.Array:
    """`x.astype(dtype)`, written so that XLA keeps a product of it in bfloat16, and fast."""
    if x.dtype == dtype or dtype == "float32":
        return x.astype(dtype)
    # XLA widens a product to float32 if an operand descends from a transpose, however remotely.
    # Passing through one axis erases that, and compiles to nothing.
    x = jax.lax.optimization_barrier(x.astype(jnp.float32).ravel()).reshape(x.shape)
    # To the nearest even, in integers. XLA's own conversion keeps its loop off wide vectors.
    bits = jax.lax.bitcast_convert_type(x, jnp.uint32)
    upper = jnp.where(jnp.isnan(x), _NAN, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return jax.lax.bitcast_convert_type(upper.astype(jnp.uint16), jnp.bfloat16)


def product(a: jax.Array, b: jax.Array, dtype: str, transposed: bool = False) -> jax.Array:
    """a b, or a bᵀ if `transposed`, over the last two axes."""
    batch = range(a.ndim - 2)
    return jax.lax.dot_general(
        _rounded(a, dtype),
        _rounded(b, dtype),
        (([a.ndim - 1], [b.ndim - (1 if transposed else 2)]), (batch, batch)),
        precision="highest" if dtype == "float32" else "default",
        preferred_element_type=jnp.float32,
    )


def _transposed_product(a: jax.Array, b: jax.Array, dtype: str) -> jax.Array:
    """aᵀ b. The barriers keep XLA from folding the transposes back into the product."""
    if a.shape[-1] > b.shape[-1]:
        return jax.lax.optimization_barrier(_transposed_product(b, a, dtype)).mT
    return product(jax.lax.optimization_barrier(a.mT), b, dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def project(x: jax.Array, kernel: jax.Array, dtype: str) -> jax.Array:
    return product(x, kernel, dtype)


def _project_forward(x: jax.Array, kernel: jax.Array, dtype: str) -> tuple:
    return product(x, kernel, dtype), (x, kernel)


def _project_backward(dtype: str, saved: tuple, gradient: jax.Array) -> tuple:
    x, kernel = saved
    return product(gradient, kernel, dtype, transposed=True), _transposed_product(
        x, gradient, dtype
    )


project.defvjp(_project_forward, _project_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def softmax_pool(q: jax.Array, k: jax.Array, v: jax.Array, bias: Any, dtype: str) -> jax.Array:
    """softmax(q kᵀ + bias) v over (..., tokens, size). `bias` is None, or may lack leading axes."""
    return _attend_forward(q, k, v, bias, dtype)[0]


def _attend_forward(q: jax.Array, k: jax.Array, v: jax.Array, bias: Any, dtype: str) -> tuple:
    logits = product(q, k.mT, dtype)
    logits = logits if bias is None else logits + bias
    weights = jnp.exp(logits - logits.max(-1, keepdims=True))
    total = weights.sum(-1, keepdims=True)
    # Dividing after the product touches `size` numbers per query, not one per key.
    out = product(weights, v, dtype) / total
    return out, (q, k, v, bias, weights, total, out)


def _attend_backward(dtype: str, saved: tuple, gradient: jax.Array) -> tuple:
    q, k, v, bias, weights, total, out = saved
    gradient = gradient / total
    logits = weights * (product(gradient, v.mT, dtype) - (gradient * out).sum(-1, keepdims=True))
    return (
        product(logits, k, dtype),
        _transposed_product(logits, q, dtype),
        _transposed_product(weights, gradient, dtype),
        None if bias is None else logits.sum(range(logits.ndim - bias.ndim)),
    )


softmax_pool.defvjp(_attend_forward, _attend_backward)
