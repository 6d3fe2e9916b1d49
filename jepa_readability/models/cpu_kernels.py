"""Products and attention for a CPU, with float32 results and their gradients written out.

Automatic gradients would multiply in float32 even when the forward pass is in bfloat16, and would
contract over a leading axis, which sends a CPU to a much slower routine.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp


def product(a: jax.Array, b: jax.Array, dtype: str) -> jax.Array:
    precision = "highest" if dtype == "float32" else "default"
    a, b = a.astype(dtype), b.astype(dtype)
    return jnp.matmul(a, b, precision=precision, preferred_element_type=jnp.float32)


def _transposed_product(a: jax.Array, b: jax.Array, dtype: str) -> jax.Array:
    """aᵀ b. The barriers keep XLA from folding the transposes back into the product."""
    if a.shape[-1] > b.shape[-1]:
        return jax.lax.optimization_barrier(_transposed_product(b, a, dtype)).mT
    return product(jax.lax.optimization_barrier(a.astype(dtype).mT), b, dtype)


project = jax.custom_vjp(product, nondiff_argnums=(2,))


def _project_forward(x: jax.Array, kernel: jax.Array, dtype: str) -> tuple:
    return product(x, kernel, dtype), (x.astype(dtype), kernel.astype(dtype))


def _project_backward(dtype: str, saved: tuple, gradient: jax.Array) -> tuple:
    x, kernel = saved
    return product(gradient, kernel.T, dtype), _transposed_product(x, gradient, dtype)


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
    return out, (q, k, v, bias, weights.astype(dtype), total, out)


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
