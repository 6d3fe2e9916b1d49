"""A calorimeter whose images have known factors, as pure functions of a key."""

from jepa_readability.data.source import Views
from jepa_readability.simulator.views import (
    Events,
    Streams,
    Viewing,
    sample_events,
    sample_views,
    streams,
)
from jepa_readability.simulator.world import Material, World

__all__ = [
    "Events",
    "Material",
    "Streams",
    "Viewing",
    "Views",
    "World",
    "sample_events",
    "sample_views",
    "streams",
]
