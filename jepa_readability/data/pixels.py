"""What is done to a user's images before an encoder sees them: scaling, and augmentations."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jepa_readability.runtime.errors import blaming, require

SIDES = (4, 1024)
MOST_CHANNELS = 64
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
    require(axis in (0, 1, -1, 3), "data.channel_axis must be 1 or -1.")
    if axis or len(shape) != 3:
        return len(shape) == 3 and axis == 1
    a, b, c = shape
    if c <= 4 or not strict:
        return a in (1, 3, 4) and min(b, c) > 4
    first, last = a <= 4 or a != b == c, a == b != c
    require(
        first or last or min(a, c) > MOST_CHANNELS,
        f"An image of {what} has the shape {shape}, which doesn't show where its channels are. "
        "Give --config.data.channel_axis=1 if they come first, or -1 if last.",
    )
    return first


def filled(images: np.ndarray, nodata: str) -> np.ndarray:
    """Pixels of the value `nodata` take the mean of the rest of their image and channel."""
    if nodata in ("", "none"):
        return images
    with blaming(f"data.nodata must be a number, nan or none, not {nodata!r}"):
        value = float(nodata)
    valid = ~np.isclose(images, value, rtol=1e-7, atol=0, equal_nan=True)
    sums, counts = images.sum((1, 2), float, where=valid), valid.sum((1, 2))
    means = np.where(counts, sums / counts.clip(1), sums.sum(0) / counts.sum(0).clip(1))
    return np.where(valid, images, means[:, None, None])


def refuse_nodata(sample: np.ndarray, span: tuple[float, float], what: str) -> None:
    """Refuses a least or greatest pixel that lies so far from the rest that it must be a mark."""
    for value in span:
        rest = sample[sample != value]
        low, high = (float(rest.min()), float(rest.max())) if rest.size else (0, 0)
        gap, usual = max(low - value, value - high), value in _NODATA or abs(value) > 1e19
        require(
            low == high or not value or gap <= (high - low) * (0.5 if usual else 100),
            f"{what} has pixels of {value:g}, and others from {low:g} to {high:g}. If that marks "
            f"missing data, give --config.data.nodata={value:.9g}, and otherwise =none.",
        )


class Scale(NamedTuple):
    """Each channel's mean and standard deviation."""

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

    def for_shape(self, shape: tuple[int, ...]) -> Callable[[np.ndarray], np.ndarray]:
        """This scaling, for images as the user has them, which must be of `shape`."""

        def scale(images: np.ndarray) -> np.ndarray:
            images = np.asarray(images)[..., None] if np.ndim(images) == 3 else np.asarray(images)
            same = images.shape[1:] == tuple(shape)
            require(same, f"This encoder is for images of {tuple(shape)}, not {images.shape[1:]}.")
            return self(images)

        return scale
