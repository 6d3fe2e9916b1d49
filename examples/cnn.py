"""An encoder of your own: a small CNN with batch norm."""

import flax.linen as nn
import jax


class CNN(nn.Module):
    """Images (batch, height, width, channels) to a feature map. `encoder.KEY` sets a field."""

    channels: tuple[int, ...] = (16, 32, 64)

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for width in self.channels:
            x = nn.Conv(width, (3, 3), strides=2, use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        return x
