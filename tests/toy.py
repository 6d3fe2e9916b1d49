"""An objective that compiles in a moment, for tests of the loop."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jepa_readability.objectives import Objective
from jepa_readability.runtime.plan import Plan
from jepa_readability.training import OptimizerConfig
from jepa_readability.training.trainer import Trainer


class Toy(Objective):
    ema = ("encoder",)

    def setup(self):
        self.encoder = nn.Dense(3)

    def __call__(self, batch, target):
        return jnp.square(self.encoder(batch) - 0.5 * target.encoder(batch) - batch).mean()


class Padded(Toy):
    def prepare(self, key, data):
        return data * (jnp.arange(8)[:, None] < jax.random.randint(key, (), 2, 9))

    def buckets(self, batch):
        return jnp.array([~batch[4:].any(), True]), [lambda x: x[:4], lambda x: x]

    def __call__(self, batch, target):
        return jnp.square(self.encoder(batch) * batch - batch).sum()


def normal_batch(key, share=None):
    return jax.random.normal(key, (8, 3))


def trainer(batch=normal_batch, **plan):
    plan = {"precision": "float32", "seeds_per_device": 1, "steps_per_dispatch": 4} | plan
    return Trainer(Toy(), batch, OptimizerConfig(steps=20, warmup_steps=2), Plan(**plan))
