"""I-JEPA (Assran et al., 2023): predict an EMA encoder's tokens at hidden positions."""

import functools
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jepa_readability.data.source import Views
from jepa_readability.models import Encoder, Predictor
from jepa_readability.models.encoder import check_size, take_tokens
from jepa_readability.models.transformer import normalise
from jepa_readability.objectives.masks import Masking, Masks, bucket_lengths, sample_masks
from jepa_readability.objectives.protocol import Objective, Pairs
from jepa_readability.runtime.plan import arithmetic


class MaskedViews(NamedTuple):
    views: Views
    masks: Masks


def _to_bucket(lengths: tuple[int, int], batch: MaskedViews) -> MaskedViews:
    return MaskedViews(batch.views, batch.masks.truncate(*lengths))


class IJEPA(Objective):
    """Huber loss between predictions from view 1's context and view 2's normalised EMA tokens.

    loss = mean Huber(predictor(encoder(view 1's context)) − LayerNorm(EMA encoder(view 2))), with
    δ = 1, over the tokens of the target blocks and their dimensions.

    Attributes:
      encoder: what is trained. The predictor takes its number of heads.
      predictor_width: of the predictor's tokens.
      predictor_depth: the predictor's number of blocks.
      masking: how the context and target blocks are drawn.

    Examples:
      >>> encoder = jr.models.Encoder(width=12, depth=1)
      >>> objective = jr.objectives.IJEPA(encoder, predictor_depth=1)
      >>> views = jr.objectives.Views(*jnp.ones((2, 4, 32, 32, 1)))
      >>> params, _ = jr.objectives.init_objective(objective, jax.random.key(0), views)
      >>> sorted(params), objective.ema
      (['encoder', 'predictor'], ('encoder',))
    """

    encoder: Encoder
    predictor_width: int = 48
    predictor_depth: int = 3
    masking: Masking = Masking()

    ema: ClassVar[tuple[str, ...]] = ("encoder",)
    microbatching = "mean"

    def setup(self) -> None:
        width, depth, heads = self.predictor_width, self.predictor_depth, self.encoder.heads
        check_size("ijepa.predictor_", width, depth, heads)
        self.predictor = Predictor(width, depth, heads, self.encoder.width)

    @nn.nowrap
    def prepare(self, key: jax.Array, data: Views) -> MaskedViews:
        grid = self.encoder.grid(data.first.shape[1])
        return MaskedViews(data, sample_masks(key, len(data.first), self.masking, grid))

    @nn.nowrap
    def buckets(self, batch: MaskedViews) -> tuple[jax.Array, Sequence[Callable]]:
        events, cells = batch.views.first.shape[:2]
        shared = not arithmetic.value.cpu  # A CPU gives each seed a device of its own.
        options = bucket_lengths(self.masking, self.encoder.grid(cells), events, shared)
        lengths = jnp.array([batch.masks.context_length[0], batch.masks.target_length[0]])
        fits = (lengths <= jnp.array(options)).all(1)
        return fits, [functools.partial(_to_bucket, option) for option in options]

    def predict(self, batch: MaskedViews) -> jax.Array:
        """Predictions (batch, blocks, tokens, width) from the first view's context."""
        images, masks = batch.views.first, batch.masks
        visible = jnp.arange(masks.context.shape[1]) < masks.context_length[0]
        context = self.encoder(images, masks.context, visible)
        valid = jnp.concatenate([visible, _target_mask(masks)])
        grid = self.encoder.grid(images.shape[1])
        return self.predictor(context, masks.context, masks.targets, grid, valid)

    def targets(self, batch: MaskedViews) -> jax.Array:
        """The second view's normalised tokens at the predicted positions."""
        return take_tokens(normalise(self.encoder(batch.views.second)), batch.masks.targets)

    def __call__(self, batch: MaskedViews, target: Self) -> jax.Array:
        error = optax.huber_loss(self.predict(batch), target.targets(batch))
        return error.mean(where=_target_mask(batch.masks)[:, None])

    def pairs(self, batch: MaskedViews, target: Self) -> Pairs:
        index, mask = batch.masks.targets, _target_mask(batch.masks)
        return Pairs.of_tokens(self.predict(batch), target.targets(batch), index, mask)


class CollapsingIJEPA(IJEPA):
    """A control that is meant to fail: with no EMA and no stop-gradient, the target gives way."""

    ema = ()
    microbatching = "mean"

    def __call__(self, batch: MaskedViews, target: Self) -> jax.Array:
        return super().__call__(batch, self)


def _target_mask(masks: Masks) -> jax.Array:
    return jnp.arange(masks.targets.shape[-1]) < masks.target_length[0]
