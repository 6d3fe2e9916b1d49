"""MAE (He et al., 2022): reconstruct the patches that the encoder didn't see."""

from typing import NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from jepa_readability.data.source import Views
from jepa_readability.models import Encoder, Predictor
from jepa_readability.models.encoder import check_size, patchify, take_tokens
from jepa_readability.objectives.protocol import Objective, Pairs
from jepa_readability.runtime.errors import require


class MaskedImages(NamedTuple):
    images: jax.Array
    visible: jax.Array  # (batch, tokens seen)
    hidden: jax.Array  # (batch, all other tokens)


class MAE(Objective):
    """Squared error on the first view's hidden patches, each standardised by itself.

    Attributes:
      encoder: what is trained. The decoder takes its number of heads.
      decoder_width: of the decoder's tokens.
      decoder_depth: the decoder's number of blocks.
      mask_ratio: the share of patches that are hidden.

    Examples:
      >>> encoder = jr.models.Encoder(width=12, depth=1)
      >>> objective = jr.objectives.MAE(encoder, decoder_depth=1)
      >>> views = jr.objectives.Views(*jnp.ones((2, 4, 32, 32, 1)))
      >>> params, _ = jr.objectives.init_objective(objective, jax.random.key(0), views)
      >>> sorted(params), objective.ema
      (['decoder', 'encoder'], ())
    """

    encoder: Encoder
    decoder_width: int = 48
    decoder_depth: int = 4
    mask_ratio: float = 0.75

    microbatching = "mean"

    @nn.nowrap
    def prepare(self, key: jax.Array, data: Views) -> MaskedImages:
        tokens = self.encoder.grid(data.first.shape[1]) ** 2
        require(
            0 < self.mask_ratio <= 1 - 1 / tokens,
            f"mae.mask_ratio ({self.mask_ratio}) must leave some tokens hidden and some visible.",
        )
        seen = int(tokens * (1 - self.mask_ratio))
        order = jnp.argsort(jax.random.uniform(key, (len(data.first), tokens)), axis=1)
        return MaskedImages(data.first, order[:, :seen], order[:, seen:])

    @nn.compact
    def reconstruct(self, batch: MaskedImages) -> jax.Array:
        """The standardised hidden patches, as predicted."""
        width, depth, heads = self.decoder_width, self.decoder_depth, self.encoder.heads
        check_size("mae.decoder_", width, depth, heads)
        cells, values = batch.images.shape[1], patchify(batch.images, self.encoder.patch).shape[-1]
        decoder = Predictor(width, depth, heads, values, name="decoder")
        tokens = self.encoder(batch.images, batch.visible)
        # Attention ignores order, so the tokens need not be put back in theirs.
        return decoder(tokens, batch.visible, batch.hidden[:, None], self.encoder.grid(cells))[:, 0]

    def targets(self, batch: MaskedImages) -> jax.Array:
        patches = take_tokens(patchify(batch.images, self.encoder.patch), batch.hidden)
        centred = patches - patches.mean(-1, keepdims=True)
        return centred * jax.lax.rsqrt(patches.var(-1, ddof=1, keepdims=True) + 1e-6)

    def __call__(self, batch: MaskedImages, target: Self) -> jax.Array:
        return jnp.square(self.reconstruct(batch) - self.targets(batch)).mean()

    def pairs(self, batch: MaskedImages, target: Self) -> Pairs:
        targets = self.targets(batch)
        # An empty patch standardises to zeros, which have no direction.
        return Pairs.of_tokens(self.reconstruct(batch), targets, batch.hidden, targets.any(-1))
