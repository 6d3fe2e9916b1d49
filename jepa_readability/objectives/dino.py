"""DINO (Caron et al., 2021): match an EMA teacher's sharpened assignment of the other view."""

from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jepa_readability.data.source import Views
from jepa_readability.models import Encoder
from jepa_readability.models.transformer import gelu, weight_init
from jepa_readability.objectives.losses import unit
from jepa_readability.objectives.protocol import Objective, Pairs
from jepa_readability.runtime.errors import require_range


class CroppedViews(NamedTuple):
    first: jax.Array
    second: jax.Array
    crops: jax.Array  # (examples, crops, height, width, channels)


class PrototypeHead(nn.Module):
    """An MLP, and then the cosine between its output and each prototype."""

    hidden: int
    bottleneck: int
    prototypes: int

    @nn.compact
    def __call__(self, x: jax.Array, frozen: Any = False) -> jax.Array:
        for i, width in enumerate((self.hidden, self.hidden, self.bottleneck)):
            x = nn.Dense(width, kernel_init=weight_init, precision="highest")(gelu(x) if i else x)
        prototypes = self.param("prototypes", weight_init, (self.prototypes, self.bottleneck))
        prototypes = jnp.where(frozen, jax.lax.stop_gradient(prototypes), prototypes)
        return jnp.matmul(unit(x), unit(prototypes).T, precision="highest")


class DINO(Objective):
    """Cross-entropy from softmax((teacher − centre) / τ_t) to softmax(student / τ_s), both ways.

    Attributes:
      encoder: from images to tokens (batch, tokens, width), whose mean the head reads.
      head_width: the head's hidden width.
      bottleneck: the width of its output, and of a prototype.
      prototypes: how many; the softmax is over them.
      teacher_temperature: τ_t.
      student_temperature: τ_s.
      center_momentum: the decay of the centre, a moving average of the teacher's scores.
      local_crops: how many crops of half the side the student also sees.
      frozen_steps: for how long the prototypes take no gradient at first.

    Examples:
      >>> encoder = jr.models.Encoder(width=12, depth=1)
      >>> objective = jr.objectives.DINO(encoder, prototypes=16)
      >>> views = jr.objectives.Views(*jnp.ones((2, 4, 32, 32, 1)))
      >>> params, _ = jr.objectives.init_objective(objective, jax.random.key(0), views)
      >>> sorted(params), objective.ema
      (['encoder', 'head'], ('encoder', 'head'))
    """

    encoder: nn.Module
    head_width: int = 384
    bottleneck: int = 64
    prototypes: int = 1024
    teacher_temperature: float = 0.04
    student_temperature: float = 0.1
    center_momentum: float = 0.9
    local_crops: int = 0
    frozen_steps: int = 0

    ema = ("encoder", "head")
    microbatching = "mean"  # The mean of the parts' new centres is the whole batch's.

    def setup(self) -> None:
        for name in ("head_width", "bottleneck", "prototypes"):
            require_range(f"dino.{name}", getattr(self, name), 1, 65536)
        for name in ("teacher_temperature", "student_temperature"):
            require_range(f"dino.{name}", getattr(self, name), 1e-3, 100)
        require_range("dino.center_momentum", self.center_momentum, 0, 1)
        self.head = PrototypeHead(self.head_width, self.bottleneck, self.prototypes)
        self.center = self.variable("state", "center", jnp.zeros, self.prototypes)

    @nn.nowrap
    def prepare(self, key: jax.Array, data: Views) -> Views | CroppedViews:
        require_range("dino.local_crops", self.local_crops, 0, 16)
        if not self.local_crops:
            return data
        count, *sides, channels = data.first.shape
        size = [-(-side // 2) for side in sides]
        if isinstance(self.encoder, Encoder):  # Whole patches, of the same shape.
            grid = self.encoder.grid(sides[0])
            size = [
                max(grid // 2, 2) * patch for patch in (self.encoder.patch, -(-sides[1] // grid))
            ]
        corners = jax.random.randint(
            key, (count, self.local_crops, 2), 0, np.subtract(sides, size) + 1
        )

        def crop(image: jax.Array, corner: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice(image, (*corner, 0), (*size, channels))

        # They are cut from the two views in turn.
        views = jnp.stack(data, 1)[:, np.arange(self.local_crops) % 2]
        return CroppedViews(*data, jax.vmap(jax.vmap(crop))(views, corners))

    def scores(self, images: jax.Array) -> jax.Array:
        return self.head(self.encoder(images).mean(1), self.training_step() < self.frozen_steps)

    def __call__(self, batch: Views | CroppedViews, target: Self) -> jax.Array:
        student = self.scores(jnp.concatenate([batch.first, batch.second]))
        teacher = target.scores(jnp.concatenate([batch.second, batch.first]))
        labels = jax.nn.softmax((teacher - self.center.value) / self.teacher_temperature)
        if not self.is_initializing():
            self.center.value += (1 - self.center_momentum) * (teacher.mean(0) - self.center.value)
        self.log_metric("teacher_entropy", jax.scipy.special.entr(labels).sum(-1).mean())
        loss = optax.softmax_cross_entropy(student / self.student_temperature, labels).mean()
        if not isinstance(batch, CroppedViews):
            return loss
        # Each crop meets both of the teacher's views, and every such pair counts alike.
        count, crops = batch.crops.shape[:2]
        local = self.scores(jnp.concatenate(batch.crops.swapaxes(0, 1))) / self.student_temperature
        both = jnp.tile((labels[:count] + labels[count:]) / 2, (crops, 1))
        return (loss + crops * optax.softmax_cross_entropy(local, both).mean()) / (1 + crops)

    def pairs(self, batch: Views, target: Self) -> Pairs:
        center = self.center.value
        return Pairs(self.scores(batch.first) - center, target.scores(batch.second) - center)
