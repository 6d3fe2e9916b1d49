"""What the objectives put on top of the encoder."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from jepa_readability.models.transformer import Transformer, gelu, linear, positions, weight_init


class Head(nn.Module):
    """A two-layer MLP that keeps its input's width, in float32 under every plan.

    Examples:
      >>> jr.models.Head(32).init_with_output(jax.random.key(0), jnp.ones((2, 8)))[0].shape
      (2, 8)
    """

    hidden: int
    batch_norm: bool = False  # With a ReLU, as in SimCLR's and BYOL's own heads.

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        # Pooled tokens differ little beside their shared mean, so rounding them would be costly.
        layer = functools.partial(nn.Dense, kernel_init=weight_init, precision="highest")
        hidden = layer(self.hidden, name="fc1")(x)
        if self.batch_norm:
            hidden = nn.BatchNorm(use_running_average=False, use_fast_variance=False)(hidden)
        return layer(x.shape[-1], name="fc2")(nn.relu(hidden) if self.batch_norm else gelu(hidden))


class Predictor(nn.Module):
    """Predicts hidden positions from visible tokens: I-JEPA's predictor, and MAE's decoder.

    Takes `context` (batch, c, encoder width) at `context_index` (batch, c), and `target_index`
    (batch, blocks, t). Each block is predicted on its own. `valid` (c + t,) is false on padding.
    Returns (batch, blocks, t, `outputs`).

    Examples:
      >>> predictor = jr.models.Predictor(width=8, depth=1, heads=2, outputs=12)
      >>> context, seen, hidden = jnp.ones((1, 2, 12)), jnp.array([[0, 1]]), jnp.array([[[2, 3]]])
      >>> predictor.init_with_output(jax.random.key(0), context, seen, hidden, 2)[0].shape
      (1, 1, 2, 12)
    """

    width: int
    depth: int
    heads: int
    outputs: int

    @nn.compact
    def __call__(
        self,
        context: jax.Array,
        context_index: jax.Array,
        target_index: jax.Array,
        grid: int,
        valid: jax.Array | None = None,
    ) -> jax.Array:
        batch, blocks, targets = target_index.shape
        codes = positions(grid, self.width)
        # A matrix, so that weight decay reaches it.
        mask_token = self.param("mask_token", weight_init, (1, self.width))
        visible = linear(self.width, "embed")(context) + codes[context_index]
        hidden = mask_token + codes[target_index.reshape(batch * blocks, targets)]
        x = jnp.concatenate([visible.repeat(blocks, axis=0), hidden], axis=1)
        x = Transformer(self.depth, self.heads, name="transformer")(x, valid, context.shape[1])
        return linear(self.outputs, "out")(x).reshape(batch, blocks, targets, self.outputs)
