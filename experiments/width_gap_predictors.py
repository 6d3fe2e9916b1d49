"""Two I-JEPA predictors with the narrow one's rank and the wide one's number of parameters."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jepa_readability.models import Predictor
from jepa_readability.models.transformer import Transformer, linear, positions, weight_init
from jepa_readability.objectives import IJEPA

RANK = 8


class LowRankPredictor(Predictor):
    """Reads and writes through `RANK` channels, whatever its width.

    They are repeated on the way in and sliced on the way out. A second learned matrix would
    shrink the first signal, and be decayed twice.
    """

    mlp_ratio: int = 4

    @nn.compact
    def __call__(
        self,
        context: jax.Array,
        context_index: jax.Array,
        target_index: jax.Array,
        grid: int,
        valid: jax.Array | None = None,
    ) -> jax.Array:
        codes = positions(grid, self.width)
        visible = jnp.tile(linear(RANK, "embed")(context), self.width // RANK)
        visible = (visible + codes[context_index]).repeat(target_index.shape[1], axis=0)
        hidden = self.param("mask_token", weight_init, (1, self.width)) + codes[target_index]
        body = Transformer(self.depth, self.heads, self.mlp_ratio, name="transformer")
        x = body(jnp.hstack([visible, jax.lax.collapse(hidden, 0, 2)]), valid, context.shape[1])
        return linear(self.outputs, "out")(x[..., :RANK]).reshape(*target_index.shape, -1)


class LowRankIJEPA(IJEPA):
    mlp_ratio: int = 4

    def setup(self) -> None:
        size = self.predictor_width, self.predictor_depth, self.encoder.heads, self.encoder.width
        self.predictor = LowRankPredictor(*size, self.mlp_ratio)
