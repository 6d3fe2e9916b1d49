"""The Transformer over a paper's two visible patches."""

import chex
import flax.linen as nn
import jax

from jepa_readability.graph.papers.encoder import MLP, Linear
from jepa_readability.models.transformer import layer_norm

HEADS = 4


def attend_in_pairs(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Exact self-attention over (2 tokens, rows, heads, size).

    A softmax over two is a sigmoid. As thousands of 2 × 2 products it would take half the step.
    """
    chex.assert_axis_dimension(q, 0, 2)
    logits = (q * (k[0] - k[1])).sum(-1, keepdims=True) * q.shape[-1] ** -0.5
    return v[1] + jax.nn.sigmoid(logits) * (v[0] - v[1])


class Mixer(nn.Module):
    """Two post-norm blocks without positions, from (2, rows, width) to the tokens' mean."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        for i in range(2):
            q, k, v = (
                Linear(width, name=f"{name}{i}")(x).reshape(2, -1, HEADS, width // HEADS)
                for name in ("query", "key", "value")
            )
            attended = Linear(width, name=f"out{i}")(attend_in_pairs(q, k, v).reshape(x.shape))
            x = layer_norm(f"attention_norm{i}")(x + attended)
            x = layer_norm(f"mlp_norm{i}")(x + MLP((2 * width, width), name=f"mlp{i}")(x))
        return (x[0] + x[1]) / 2
