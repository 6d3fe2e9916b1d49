"""A user's pixels: their shape, their marks of missing data, and their scale."""

import math
from typing import Any, NamedTuple

import numpy as np

from jepa_readability.data.arrays import FIRST, LAST, shown_channel_axis
from jepa_readability.runtime.errors import blaming, require, warn
from jepa_readability.runtime.options import option

SIDES = (4, 1024)
MOST_CHANNELS = 64
_SHOWN_SIDE = 128
_COLOURS = 4  # The most channels of a picture: RGBA.
_NODATA = (-999, -9999, -32767, -32768, 9999, 32767, 65535)


def image_shape(shape: tuple[int, ...], what: str) -> tuple[int, int, int]:
    """(height, width, channels) of one image, if it is usable."""
    full = (*shape, 1)[:3]
    require(
        len(shape) in (2, 3)
        and all(SIDES[0] <= side <= SIDES[1] for side in full[:2])
        and 1 <= full[2] <= MOST_CHANNELS,
        f"An image of {what} has the shape {shape}. It must be (height, width) or (height, width, "
        f"channels), with sides of {SIDES[0]} to {SIDES[1]:,} and up to {MOST_CHANNELS} channels.",
    )
    return full  # type: ignore[return-value]


def has_channels_first(shape: tuple[int, ...], axis: int, strict: bool, what: str) -> bool:
    """Whether one image of this shape is (channels, height, width). `axis` is the user's word."""
    require(axis in (0, FIRST, LAST, 3), f"{option('data.channel_axis')} must be 1 or -1.")
    if len(shape) != 3:
        return False
    if axis:
        return axis == FIRST
    # Unlike a feature map, a picture has few channels, so a short axis at either end is theirs.
    leading, _, trailing = shape
    if trailing <= _COLOURS:
        return False
    if not strict:
        return leading in (1, 3, 4) and shape[1] > _COLOURS
    if leading <= _COLOURS:
        return True
    shown = shown_channel_axis((1, *shape))
    too_many = min(leading, trailing) > MOST_CHANNELS  # `image_shape` refuses it either way.
    require(
        shown or too_many,
        f"An image of {what} has the shape {shape}, which doesn't show where its channels are. "
        f"Give {option('data.channel_axis', FIRST)} if they come first, or {LAST} if last.",
    )
    return shown == FIRST


def filled(images: np.ndarray, nodata: str) -> np.ndarray:
    """Pixels of the value `nodata` take the mean of the rest of their image and channel."""
    if nodata in ("", "none"):
        return images
    with blaming(f"{option('data.nodata')} must be a number, nan or none, not {nodata!r}"):
        value = float(nodata)
    valid = ~np.isclose(images, value, rtol=1e-7, atol=0, equal_nan=True)
    sums, counts = images.sum((1, 2), float, where=valid), valid.sum((1, 2))
    means = np.where(counts, sums / counts.clip(1), sums.sum(0) / counts.sum(0).clip(1))
    return np.where(valid, images, means[:, None, None])


def refuse_nodata(sample: np.ndarray, span: tuple[float, float], what: str) -> None:
    """Refuses a least or greatest pixel that lies so far from the rest that it must be a mark."""
    for value in span:
        rest = sample[sample != value]
        if value == 0 or not rest.size or rest.min() == rest.max():
            continue
        low, high = float(rest.min()), float(rest.max())
        is_usual_mark = value in _NODATA or abs(value) > 1e19
        widest_gap = (high - low) * (0.5 if is_usual_mark else 100)
        require(
            max(low - value, value - high) <= widest_gap,
            f"{what} has pixels of {value:g}, and others from {low:g} to {high:g}. If that marks "
            f"missing data, give {option('data.nodata', f'{value:.9g}')}, and otherwise "
            f"{option('data.nodata', 'none')}.",
        )


def suggest_logarithm(sample: np.ndarray, span: tuple[float, float], what: str) -> None:
    lit = sample[sample > 0]
    if span[0] < 0 or not lit.size:
        return
    median = float(np.median(lit))
    if lit.max() > 1000 * median:
        warn(
            f"The pixels of {what} reach {span[1]:.3g}, but half of those above 0 are under "
            f"{median:.2g}. Try their logarithm: {option('data.log', float(f'{median:.2g}'))}."
        )


def as_shown(images: np.ndarray, span: tuple[float, float]) -> np.ndarray:
    """(..., height, width, channels) as small 8-bit RGB. Without three channels, their mean."""
    step = -(-max(images.shape[-3:-1]) // _SHOWN_SIDE)
    x = (np.asarray(images, float)[..., ::step, ::step, :] - span[0]) / (span[1] - span[0])
    x = x if x.shape[-1] == 3 else x.mean(-1, keepdims=True).repeat(3, -1)
    return (255 * x.clip(0, 1)).round().astype(np.uint8)


class Scale(NamedTuple):
    """Each channel's mean and standard deviation. Calling it standardises images."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, images: np.ndarray) -> "Scale":
        """To two digits of the spread, so that every device finds the same values."""
        channels = images.reshape(-1, images.shape[-1]).T
        moments = [(x.mean(dtype=float), x.std(dtype=float) if np.ptp(x) else 1) for x in channels]
        digits = [1 - math.floor(math.log10(std)) for _, std in moments]
        rounded = [
            [round(float(x), d) for x in pair] for pair, d in zip(moments, digits, strict=True)
        ]
        return cls(*zip(*rounded, strict=True))

    def __call__(self, images: Any) -> Any:
        mean, std = (np.array(values, np.float32) for values in self)
        return (images.astype(np.float32) - mean) / std

    def undo(self, images: Any) -> Any:
        return images * np.array(self.std, np.float32) + np.array(self.mean, np.float32)

    def sized(self, channels: int) -> "Scale":
        """For this many channels. Those that it gains are like its first."""
        return Scale(*((*x, *x[:1] * channels)[:channels] for x in self))
