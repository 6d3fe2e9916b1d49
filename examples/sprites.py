"""A simulator of your own: one sprite on a dark, noisy ground.

command: jepa-readability run --data=examples/sprites.py:Sprites --workdir=runs/sprites
cost: about 2 minutes on 2 cores

Shape, position, size and hue are plain to see. `shading`, the slope of the sprite's brightness from
top to bottom, is faint beside them.
"""

import jax
import jax.numpy as jnp

SIDE = 24


class Sprites:
    def sample(self, key: jax.Array) -> dict[str, jax.Array]:
        """One example's factors. Floats are probed as numbers, and integers as classes."""
        discrete, continuous = jax.random.split(key)
        x, y, size, hue, shading = jax.random.uniform(continuous, (5,))
        return {
            "shape": jax.random.randint(discrete, (), 0, 3),
            "x": 0.3 + 0.4 * x,
            "y": 0.3 + 0.4 * y,
            "size": 0.25 + 0.15 * size,
            "hue": hue,
            "shading": 0.2 * (2 * shading - 1),
        }

    def render(self, key: jax.Array, factors: dict[str, jax.Array]) -> jax.Array:
        """An image (height, width, channels). `key` is for noise, which no two views share."""
        centres = (jnp.arange(SIDE) + 0.5) / SIDE
        across = (centres[None, :] - factors["x"]) / factors["size"]
        down = (centres[:, None] - factors["y"]) / factors["size"]
        # Each shape is where one norm is under 1: a disc, a square or a diamond, of equal areas.
        disc = jnp.hypot(across, down)
        square = jnp.maximum(abs(across), abs(down)) * 1.128
        diamond = (abs(across) + abs(down)) * 0.798
        norm = jnp.stack([disc, square, diamond])[factors["shape"]]
        inside = jnp.clip((1 - norm) * factors["size"] * SIDE + 0.5, 0, 1)
        colour = 0.6 + 0.3 * jnp.cos(jnp.pi * (factors["hue"] - jnp.array([0, 2 / 3, 4 / 3])))
        image = (inside * (1 + factors["shading"] * down))[..., None] * colour
        return image + 0.02 * jax.random.normal(key, image.shape)
