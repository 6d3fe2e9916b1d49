"""The two operations that take nearly all the time, with their gradients written out.

Automatic gradients would multiply in float32 even when the forward pass is in bfloat16, and would
contract over a leading axis, which sends a CPU to a much slower routine.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Arithmetic(NamedTuple):
    """How the kernels compute. Sums, and everything outside the kernels, stay in float32."""

    linear: str = "float32"  # What the operands of linear layers are rounded to.
    attention: str = "float32"  # Likewise for attention.
    fused: bool = False  # Whether unpadded attention goes to JAX's own kernel: cuDNN on a GPU.


arithmetic = jax.make_user_context(Arithmetic())
"""`with arithmetic(value):` applies to whatever is traced inside."""


def _product(a: jax.Array, b: jax.Array, dtype: str) -> jax.Array:
    precision = "highest" if dtype == "float32" else "default"
    a, b = a.astype(dtype), b.astype(dtype)
    return jnp.matmul(a, b, precision=precision, preferred_element_type=jnp.float32)


def _transposed_product(a: jax.Array, b: jax.Array, dtype: str) -> jax.Array:
    """aᵀ b. The barriers keep XLA from folding the transposes back into the product."""
    if a.shape[-1] > b.shape[-1]:
        return jax.lax.optimization_barrier(_transposed_product(b, a, dtype)).mT
    return _product(jax.lax.optimization_barrier(a.astype(dtype).mT), b, dtype)


def project(x: jax.Array, kernel: jax.Array, *_: Any, **__: Any) -> jax.Array:
    """`x @ kernel`, in the form of the `dot_general` that `nn.Dense` takes."""
    rows = _project(x.reshape(-1, x.shape[-1]), kernel, arithmetic.value.linear)
    return rows.reshape(*x.shape[:-1], -1)


_project = jax.custom_vjp(_product, nondiff_argnums=(2,))


def _project_forward(x: jax.Array, kernel: jax.Array, dtype: str) -> tuple:
    return _product(x, kernel, dtype), (x.astype(dtype), kernel.astype(dtype))


def _project_backward(dtype: str, saved: tuple, gradient: jax.Array) -> tuple:
    x, kernel = saved
    return _product(gradient, kernel.T, dtype), _transposed_product(x, gradient, dtype)


_project.defvjp(_project_forward, _project_backward)


def attend(q: jax.Array, k: jax.Array, v: jax.Array, valid: jax.Array | None = None) -> jax.Array:
    """Attention over (batch, tokens, heads, size). Keys where `valid` is false are ignored."""
    _, dtype, fused = arithmetic.value
    # cuDNN takes only 16-bit heads of these sizes, and fails on a shared mask under `vmap`.
    if fused and valid is None and dtype == "bfloat16" and q.shape[-1] in range(8, 129, 8):
        kernel: Any = "cudnn" if jax.default_backend() == "gpu" else "xla"
        q, k, v = (x.astype(dtype) for x in (q, k, v))
        return jax.nn.dot_product_attention(q, k, v, implementation=kernel).astype(jnp.float32)
    q, k, v = (x.swapaxes(1, 2) for x in (q * q.shape[-1] ** -0.5, k, v))
    bias = None if valid is None else jnp.where(valid, 0.0, -1e9)
    return softmax_pool(q, k, v, bias, dtype).swapaxes(1, 2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def softmax_pool(q: jax.Array, k: jax.Array, v: jax.Array, bias: Any, dtype: str) -> jax.Array:
    """softmax(q kᵀ + bias) v over (..., tokens, size). `bias` is None, or may lack leading axes."""
    return _attend_forward(q, k, v, bias, dtype)[0]


def _attend_forward(q: jax.Array, k: jax.Array, v: jax.Array, bias: Any, dtype: str) -> tuple:
    logits = _product(q, k.mT, dtype)
    logits = logits if bias is None else logits + bias
    weights = jnp.exp(logits - logits.max(-1, keepdims=True))
    total = weights.sum(-1, keepdims=True)
    # Dividing after the product touches `size` numbers per query, not one per key.
    out = _product(weights, v, dtype) / total
    return out, (q, k, v, bias, weights.astype(dtype), total, out)


def _attend_backward(dtype: str, saved: tuple, gradient: jax.Array) -> tuple:
    q, k, v, bias, weights, total, out = saved
    gradient = gradient / total
    logits = weights * (_product(gradient, v.mT, dtype) - (gradient * out).sum(-1, keepdims=True))
    return (
        _product(logits, k, dtype),
        _transposed_product(logits, q, dtype),
        _transposed_product(weights, gradient, dtype),
        None if bias is None else logits.sum(range(logits.ndim - bias.ndim)),
    )


softmax_pool.defvjp(_attend_forward, _attend_backward)
