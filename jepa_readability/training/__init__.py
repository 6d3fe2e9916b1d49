"""The optimiser with its EMA, which works in any loop; and the one trainer of every study."""

import importlib
from typing import Any

__all__ = ["OptimizerConfig", "ema_params", "track_ema"]


def __getattr__(name: str) -> Any:
    # Imported on first use, since a folder's layout is here too, and needs no JAX.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.optimizer"), name)
