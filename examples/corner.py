"""A plant of your own: the value brightens or darkens one corner.

jepa-readability probe --data=photos/ --encoder=untrained --plant=examples/corner.py:Corner:0.3,1,3
"""

import jax

from jepa_readability import Plant


class Corner(Plant):
    def render(self, key: jax.Array, image: jax.Array, value: jax.Array) -> jax.Array:
        height, width, _ = image.shape
        return image.at[: height // 4, : width // 4].add(self.amplitude * value)
