"""From a user's images to what a PyTorch model expects. Importing this needs PyTorch."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch

Span = tuple[float, float]


def black_and_white(span: Span) -> Span:
    """The values that become 0 and 1, for images whose least and greatest pixel are `span`."""
    low, high = span
    for white in (1, 255):
        if low >= 0 and white / 4 < high <= white:
            return 0, white
    return min(low, 0), high


def channel_weights(given: int, wanted: int) -> np.ndarray:
    """(given, wanted): each new channel is the mean over its equal share of the given ones."""
    fine = np.eye(given, dtype=np.float32).repeat(wanted, 1)
    return fine.reshape(given, wanted, given).mean(2)


@dataclasses.dataclass(frozen=True)
class Inputs:
    """What a model asks of its images. None leaves that property as it is.

    Attributes:
      span: the values that are scaled to 0 and 1, before `mean` and `std` apply.
    """

    channels: int | None = None
    size: tuple[int, ...] | None = None
    span: Span | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    interpolation: str = "bilinear"

    def __call__(self, images: np.ndarray, device: torch.device) -> torch.Tensor:
        """(images, y, x, channels) to (images, channels, y, x), with no crop."""
        x = torch.tensor(np.asarray(images, np.float32), device=device)
        if self.span:
            x = (x - self.span[0]) / (self.span[1] - self.span[0])
        if self.channels not in (None, x.shape[-1]):
            x = x @ x.new_tensor(channel_weights(x.shape[-1], self.channels))
        if self.mean is not None and self.std is not None:
            mean, std = (x.new_tensor(v).flatten() for v in (self.mean, self.std))
            if len(mean) not in (1, x.shape[-1]):  # An RGB model that was given other channels.
                mean, std = mean.mean(), std.mean()
            x = (x - mean) / std
        x = x.permute(0, 3, 1, 2).contiguous()
        if self.size not in (None, tuple(x.shape[2:])):
            x = torch.nn.functional.interpolate(
                x, self.size, mode=self.interpolation, antialias=True
            )
        return x

    def describe(self, shape: tuple[int, ...]) -> str:
        """What happens to images of this shape, in a sentence."""
        steps = []
        if self.span:
            steps.append("pixels from {:.3g} to {:.3g} become 0 to 1".format(*self.span))
        if self.channels not in (None, shape[-1]):
            steps.append(f"its {self.channels} channels are made from {shape[-1]}")
        if self.size not in (None, shape[:2]):
            steps.append("images are resized to {} × {}".format(*self.size))
        steps.append(
            "it names no mean and deviation, so none is applied"
            if self.mean is None or self.std is None
            else "its own mean and deviation are applied"
        )
        return f"For this model, {'; '.join(steps)}."
