"""The config keys that follow from others, unless the user sets them."""

import math
from collections.abc import Mapping
from typing import Any

from jepa_readability.runtime.config import Keys
from jepa_readability.study.presets import HEAD_DEPTHS, HEAD_WIDTHS

_WARMUP_SHARE = 0.08
_EMA_SPANS = 8  # Then under 2% of the last EMA copy is the initial weights.


def patch_for(image_shape: tuple[int, ...], grid: int) -> int:
    """The side that gives `grid` tokens down an image, but two pixels where there is room."""
    height, width, _ = image_shape
    least = 2 if height >= 8 else 1
    least = max(least, height // max(width // 2, 4))  # A narrow image has fewer columns to share.
    return min(max(math.ceil(height / grid), least), 64)


def derived(config: Mapping[str, Any], defaults: Keys) -> Keys:
    """Head sizes follow the encoder's, and the warm-up follows the steps."""
    unit = math.lcm(4, max(config["encoder.heads"], 1))
    wider, deeper = (config[k] / defaults[k] for k in ("encoder.width", "encoder.depth"))
    sizes = {key: max(round(config[key] * wider / unit), 1) * unit for key in HEAD_WIDTHS}
    sizes |= {key: max(round(config[key] * deeper), 1) for key in HEAD_DEPTHS}
    return sizes | {"train.warmup_steps": round(_WARMUP_SHARE * config["train.steps"])}


def safeguards(config: Mapping[str, Any], family: str | None) -> Keys:
    """The EMA follows a short run's length, and SimCLR's first, huge gradients can't stall Adam."""
    start, end = config["train.ema_decay"][0], config["train.ema_decay"][-1]
    fastest = round(max(1 - _EMA_SPANS / max(config["train.steps"], 1), 0), 6)
    keys: Keys = {"train.ema_decay": (min(start, fastest), end)}
    return keys | ({"train.clip": 1.0} if family == "simclr" else {})
