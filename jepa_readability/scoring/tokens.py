"""Tokens that were made elsewhere, of examples whose split is fixed."""

from typing import Any

import numpy as np

from jepa_readability.data.arrays import to_numpy
from jepa_readability.data.source import ProbeSet
from jepa_readability.encoders.layers import Layer
from jepa_readability.encoders.tokens import UNPOOLED, check_shape, usable_blocks
from jepa_readability.probes.features import FeatureProbe
from jepa_readability.probes.per_image import ImageProbe
from jepa_readability.runtime import devices
from jepa_readability.runtime.errors import require
from jepa_readability.scoring.embeddings import EmbeddingArray
from jepa_readability.scoring.result import Result
from jepa_readability.scoring.score import LONE
from jepa_readability.scoring.scorecard import Scorecard


def score_tokens(given: Any, prefix: int, examples: ProbeSet, probe: FeatureProbe) -> Result:
    """`given` is (examples, tokens, width), on a square grid after the first `prefix` tokens."""
    array = to_numpy("`tokens`", given)
    require(np.can_cast(array.dtype, np.float64), f"Tokens must be real, not {array.dtype}.")
    grid = array[:, prefix:] if array.ndim == 3 else array
    check_shape(grid.shape, examples.splits.test.stop)
    devices.announce("float32")

    is_pooled = isinstance(probe, ImageProbe)
    card, where = Scorecard(probe, audits=is_pooled), {"setting": LONE, "step": None}
    if is_pooled:
        for _ in usable_blocks(grid):  # It refuses values that no probe could use.
            pass
        layer = EmbeddingArray("`tokens`", array, prefix).layer(np.arange(len(array)), probe.reads)
        card.score(where, layer, examples)
        card.score_constant({}, examples)
    else:  # A probe of particles reads a mapped file in place.
        card.score(where, Layer(1, "", {UNPOOLED: grid}, grid), examples)
    return card.result([LONE], seed=0)
