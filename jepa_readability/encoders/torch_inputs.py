"""From stored pixels to what a pretrained model expects. Importing this needs PyTorch."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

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


def has_alpha(images: np.ndarray) -> bool:
    """Whether the last of 2 or 4 channels is opacity that says nothing, or next to nothing."""
    if images.shape[-1] not in (2, 4):
        return False
    last = images[..., -1]
    is_mostly_opaque = (
        images.shape[-1] == 4 and images.dtype == np.uint8 and np.mean(last == 255) > 0.9
    )
    return bool(is_mostly_opaque or not np.ptp(last))


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """What a model asks of its images. None leaves that property as it is.

    Attributes:
      size: what the whole image is resized to, in place of the model's own resizing and cropping.
      span: the values that are scaled to 0 and 1.
      alpha: whether the last channel is dropped.
      processor: a transformers image processor, which does all the rest.
      transform: timm's resizing and cropping, before `mean` and `std` apply.
      unrounded: whether even whole levels avoid the processor's rounding to 8 bits. Otherwise that
        rounding would tell clean images from those with the faintest plant.
    """

    channels: int | None = None
    size: tuple[int, ...] | None = None
    span: Span | None = None
    alpha: bool = False
    processor: Any = None
    transform: Callable[[torch.Tensor], torch.Tensor] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    interpolation: str = "bilinear"
    unrounded: bool = False

    def __call__(self, images: np.ndarray, device: torch.device) -> torch.Tensor:
        """(images, y, x, channels) to (images, channels, y, x)."""
        x = torch.tensor(np.asarray(images[..., :-1] if self.alpha else images, np.float32))
        if self.span:
            x = (x - self.span[0]) / (self.span[1] - self.span[0])
        if self.channels not in (None, x.shape[-1]):
            x = x @ x.new_tensor(channel_weights(x.shape[-1], self.channels))
        x = x.permute(0, 3, 1, 2).contiguous()
        if self.processor:
            return self._processed(255 * x).to(device)
        x = (
            self._resized(x, self.size)
            if self.size or not self.transform
            else self.transform(x).clamp(0, 1)
        )
        if self.mean is not None and self.std is not None:
            mean, std = (x.new_tensor(v).reshape(-1, 1, 1) for v in (self.mean, self.std))
            if len(mean) not in (1, x.shape[1]):  # An RGB model that was given other channels.
                mean, std = mean.mean(), std.mean()
            x = (x - mean) / std
        return x.to(device)

    def _resized(self, x: torch.Tensor, size: tuple[int, ...] | None) -> torch.Tensor:
        if size in (None, tuple(x.shape[2:])):
            return x
        return torch.nn.functional.interpolate(x, size, mode=self.interpolation, antialias=True)

    def _processed(self, x: torch.Tensor) -> torch.Tensor:
        if self.size:
            return self.run_processor(
                self._resized(x, self.size), do_resize=False, do_center_crop=False
            )
        whole = x.round().clamp(0, 255)
        if not self.unrounded and torch.allclose(x, whole, rtol=0, atol=1e-3):
            return self.run_processor(whole.byte())
        # A processor resizes in 8 bits, which would round faint differences away.
        noise = torch.rand(x[:1].shape, generator=torch.Generator().manual_seed(0))
        pattern = (64 + 128 * noise).round()
        ours, theirs = self._resized_first(pattern), self.run_processor(pattern.byte())
        if ours.shape == theirs.shape and (ours - theirs).std() < 0.3 * theirs.std((2, 3)).mean():
            return self._resized_first(x)
        # It also crops as it resizes. All its steps are linear, so the remainder goes through by
        # itself, magnified.
        gain = 100 / (x - whole).abs().amax((1, 2, 3), keepdim=True).clamp(1e-3)
        magnified = self.run_processor((128 + gain * (x - whole)).round().byte())
        grey = self.run_processor(torch.full_like(x[:1], 128).byte())
        return self.run_processor(whole.byte()) + (magnified - grey) / gain

    def _resized_first(self, x: torch.Tensor) -> torch.Tensor:
        size = self.run_processor(x[:1].byte(), do_center_crop=False).shape[2:]
        return self.run_processor(self._resized(x, tuple(size)), do_resize=False)

    def run_processor(self, x: torch.Tensor, **steps: bool) -> torch.Tensor:
        options = {"return_tensors": "pt", "input_data_format": "channels_first"}
        return self.processor(list(x.numpy()), **options, **steps)["pixel_values"].float()

    def describe(self, shape: tuple[int, ...]) -> str:
        """What happens to images of this shape, in a sentence."""
        steps = ["the alpha channel is dropped"] if self.alpha else []
        channels = shape[-1] - self.alpha
        if self.span:
            steps.append("pixels from {:.3g} to {:.3g} become 0 to 1".format(*self.span))
        if self.channels not in (None, channels):
            steps.append(f"its {self.channels} channels are made from {channels}")
        if self.size not in (None, shape[:2]):
            steps.append("images are resized to {} × {}".format(*self.size))
        elif not self.size and (self.processor or self.transform):
            steps.append("it resizes and crops images in its own way")
        steps.append(
            "its own mean and deviation are applied"
            if self.processor or self.mean is not None
            else "it names no mean and deviation, so none is applied"
        )
        return f"For this model, {'; '.join(steps)}."
