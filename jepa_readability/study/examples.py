"""A few view pairs and masks, saved for the report to draw."""

from pathlib import Path

import jax
import numpy as np

from jepa_readability.data.showers import Showers
from jepa_readability.objectives.masks import Masking, sample_masks
from jepa_readability.runtime.files import replacing
from jepa_readability.runtime.plan import Plan
from jepa_readability.simulator import Streams, sample_events, streams

_GRAININESS = (100, 1000, 10_000)


def save_examples(
    path: Path, source: Showers, plan: Plan, masking: Masking | None, grid: int, batch: int
) -> None:
    """One event as each condition's second view shows it, and at three graininesses."""
    world, key = source.world, jax.random.key(0)
    base, other = (streams(key, np.array([number])) for number in (0, 1))  # type: ignore[arg-type]
    draw = jax.jit(
        lambda keys, spots: sample_events(keys, spots, world, plan.render_chunk).image[0]
    )
    spots = source.viewing.spots
    arrays = {
        "first": draw(base, spots),
        "shared": draw(Streams(base.event, base.shape, other.spots), spots),
        "redrawn": draw(Streams(base.event, other.shape, other.spots), spots),
        "grainy": np.stack([draw(base, n) for n in _GRAININESS]),
        "graininess": _GRAININESS,
    }
    if masking:
        sample = jax.jit(sample_masks, static_argnums=(1, 2, 3))
        masks = jax.device_get(sample(key, batch, masking, grid))
        masks = masks.truncate(masks.context_length[0], masks.target_length[0])
        arrays |= {"grid": grid, "context": masks.context[:4], "targets": masks.targets[:4]}
    with replacing(path) as file:
        np.savez_compressed(file, **arrays)  # type: ignore[arg-type]
