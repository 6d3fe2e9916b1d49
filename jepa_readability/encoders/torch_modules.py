"""A PyTorch module as a `Model`, and its untrained twin. Importing this needs PyTorch."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from jepa_readability.encoders import hub
from jepa_readability.encoders.model import NO_TOKENS, Model, Output, as_map, states
from jepa_readability.runtime.errors import InputError, blaming, cause, require, warn

Span = tuple[float, float]
_BATCH = 16
_USUAL_PREFIXES = (1, 2, 4, 5, 8, 9)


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
class Preprocessing:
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


@dataclasses.dataclass(frozen=True)
class TorchModel:
    """Any module from images (images, channels, y, x). Its layers are its `blocks` and its output.

    Attributes:
      drop_tokens: how many class and register tokens it has, if it doesn't say.
    """

    module: Any
    drop_tokens: int = 0

    def preprocessing(self) -> Preprocessing:
        """What the model says of its images."""
        first = next((m for m in self.module.modules() if hasattr(m, "weight")), None)
        # Modules may be declared out of order, so only the channels of a picture are believed.
        stem = isinstance(first, nn.Conv2d) and first.in_channels in (1, 3)
        return Preprocessing(getattr(first, "in_channels", None) if stem else None)

    def preprocessing_for(self, example: np.ndarray, span: Span, side: int | None) -> Preprocessing:
        """For images like `example`, whose least and greatest pixel are `span`."""
        steps = self.preprocessing()
        # A plain module says nothing of its units, so floats are taken to be in them already.
        if type(self) is not TorchModel or example.dtype == np.uint8:
            steps = dataclasses.replace(steps, span=black_and_white(span))
        if side:
            steps = dataclasses.replace(steps, size=(side, side))
        print(steps.describe(example.shape), file=sys.stderr)
        return steps

    def blocks(self) -> dict[str, nn.Module]:
        """The members of its outermost lists of modules, or else its children."""
        if isinstance(self.module, torch.jit.ScriptModule):  # It takes no hooks.
            return {}
        return dict(_listed(self.module, "")) or dict(self.module.named_children())

    def layers(self, x: torch.Tensor) -> list[tuple[str, Any]]:
        with _recording(self.blocks(), len(x)) as seen:
            last = _first_tensor(self.module(x))
        repeated = seen and seen[-1][1].shape == last.shape and torch.equal(seen[-1][1], last)
        return seen if repeated else [*seen, ("output", last)]

    def prefix(self, tokens: int, size: tuple[int, ...]) -> int:
        """How many of a layer's tokens are class and register tokens."""
        module = self.module
        if self.drop_tokens or hasattr(module, "num_prefix_tokens"):
            return self.drop_tokens or module.num_prefix_tokens
        has_class_token = getattr(module, "cls_token", None) is not None
        if has_class_token and hasattr(module, "num_register_tokens"):
            return 1 + module.num_register_tokens
        extra = tokens - math.isqrt(tokens) ** 2
        if size[0] != size[1] or extra not in _USUAL_PREFIXES:
            return 0
        _say_prefix(tokens, extra)
        return extra

    def new_module(self) -> nn.Module:
        """A copy in which no trained value is left."""
        with blaming("The module can't be copied for its twin", "Pass a function that calls it."):
            twin = copy.deepcopy(self.module)
        weights = {k: x for k, x in twin.named_parameters() if x.is_floating_point()}
        for weight in weights.values():
            weight.fill_(math.nan)
        for part in reversed(list(twin.modules())):  # Children first, as when it was built.
            for method in ("reset_parameters", "_reset_parameters"):
                getattr(part, method, lambda: None)()
        for name, weight in weights.items():
            if weight.isnan().any() and weight.ndim > 1:
                weight.normal_(0, 0.02)
            elif weight.isnan().any():
                weight.fill_(not name.endswith(("bias", "beta")))
        return twin

    def twin(self, seed: int) -> "TorchModel":
        device, _ = _placement(self.module)
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        with torch.random.fork_rng(gpus), torch.no_grad():
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu].manual_seed(seed)
            return dataclasses.replace(self, module=self.new_module().to(device))

    def model(self, inputs: Preprocessing) -> Model:
        def outputs(images: np.ndarray) -> list[Output]:
            device, dtype = _placement(self.module)
            x = inputs(images, device).to(dtype)
            try:
                with _evaluating(self.module):
                    layers = self.layers(x)
            except (InputError, torch.OutOfMemoryError):
                raise
            except Exception as error:  # The user's own code may raise anything.
                raise InputError(
                    f"{type(self.module).__name__} fails on images of {tuple(x.shape)} "
                    f"({cause(error)}). Check their channels, and --image_size."
                ) from error
            size = tuple(x.shape[2:])
            require(not self.drop_tokens or any(y.ndim == 3 for _, y in layers), NO_TOKENS)
            return [
                Output(y, self.prefix(y.shape[1], size), name)
                if y.ndim == 3
                else Output(as_map(y, size[0] == size[1]), 0, name)
                for name, y in layers
            ]

        return Model(outputs, _BATCH)


@dataclasses.dataclass(frozen=True)
class TimmModel(TorchModel):
    """Its layers are those that it lists as features, the last being `forward_features`."""

    name: str = ""  # On the hub or on disk, if it was loaded from there.

    def preprocessing(self) -> Preprocessing:
        config = getattr(self.module, "pretrained_cfg", None) or self.module.default_cfg
        # One that was built for another size keeps its first config.
        built = getattr(getattr(self.module, "patch_embed", None), "img_size", None)
        stem = next((m for m in self.module.modules() if isinstance(m, nn.Conv2d)), None)
        return Preprocessing(
            stem.in_channels if stem else config["input_size"][0],
            tuple(built or config["input_size"][1:]),
            mean=config.get("mean"),
            std=config.get("std"),
            interpolation="bicubic" if config.get("interpolation") == "bicubic" else "bilinear",
        )

    def blocks(self) -> dict[str, nn.Module]:
        known = dict(self.module.named_modules())
        names = [feature["module"] for feature in getattr(self.module, "feature_info", ())]
        return {name: known[name] for name in names if name in known} or super().blocks()

    def layers(self, x: torch.Tensor) -> list[tuple[str, Any]]:
        with _recording(self.blocks(), len(x)) as seen:
            last = _first_tensor(self.module.forward_features(x))
        return [*seen[:-1], ("output", last)]

    def new_module(self) -> nn.Module:
        return hub.timm_model(self.name, pretrained=False) if self.name else super().new_module()


class TransformersModel(TorchModel):
    """Its layers are its `hidden_states`, the last being `last_hidden_state`."""

    @property
    def vision(self) -> Any:
        """Without a task's head, or a tower for text."""
        base = self.module.base_model
        return getattr(base, "vision_model", base)

    def preprocessing(self) -> Preprocessing:
        config = self.vision.config
        require(
            "pixel_values" in inspect.signature(self.vision.forward).parameters,
            f"{type(self.module).__name__} takes no images. Save its embeddings, and give "
            "--embeddings.",
        )
        saved = hub.preprocessing(self.module.config.name_or_path)
        cropped = saved.get("do_center_crop", True) and saved.get("crop_size")
        size = cropped or saved.get("size") or getattr(config, "image_size", None)
        if isinstance(size, Mapping):
            size = [size.get(side) or size["shortest_edge"] for side in ("height", "width")]
        mean, std = (saved.get(f"image_{key}") for key in ("mean", "std"))
        if not saved.get("do_normalize", True):
            mean, std = 0, 1
        if mean is not None and std is not None:
            # They are in the units that it rescales 8-bit pixels to.
            rescaled = saved.get("do_rescale", True)
            white = 255 * (saved.get("rescale_factor", 1 / 255) if rescaled else 1)
            mean, std = np.divide(mean, white), np.divide(std, white)
        return Preprocessing(
            getattr(config, "num_channels", 3),
            tuple(np.broadcast_to(size, 2).tolist()) if size else None,
            mean=mean,
            std=std,
            interpolation="bicubic" if saved.get("resample") == 3 else "bilinear",
        )

    def layers(self, x: torch.Tensor) -> list[tuple[str, Any]]:
        model, options = self.vision, dict[str, Any]()
        takes = inspect.signature(model.forward).parameters
        built = np.broadcast_to(getattr(model.config, "image_size", 0), 2).tolist()
        if "interpolate_pos_encoding" in takes and list(x.shape[2:]) != built:
            options["interpolate_pos_encoding"] = True
        if "noise" in takes and hasattr(model.config, "mask_ratio"):
            # A masked autoencoder hides and shuffles patches even in evaluation mode.
            model.config.mask_ratio, patches = 0.0, self._patches(tuple(x.shape[2:]))
            options["noise"] = torch.arange(patches, device=x.device).float().expand(len(x), -1)
        result = model(pixel_values=x, output_hidden_states=True, return_dict=True, **options)
        return [("", y) for y in states(result)]

    def _patches(self, size: tuple[int, ...]) -> int:
        return int(np.prod(np.floor_divide(size, getattr(self.vision.config, "patch_size", 1))))

    def prefix(self, tokens: int, size: tuple[int, ...]) -> int:
        extra = tokens - self._patches(size)
        return extra if extra >= 0 and not self.drop_tokens else super().prefix(tokens, size)

    def new_module(self) -> nn.Module:
        return type(self.module)(copy.deepcopy(self.module.config))


def adapt(source: Any, drop_tokens: int = 0) -> TorchModel:
    """The adapter for a module, or for the name of a model on the hub or on disk."""
    if isinstance(source, str):
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        if hub.is_timm(source):
            return TimmModel(hub.timm_model(source).to(device), name=source)
        return TransformersModel(hub.transformers_model(source).to(device))
    if isinstance(source, nn.DataParallel | nn.parallel.DistributedDataParallel):
        source = source.module
    source = getattr(source, "_orig_mod", source)  # Of `torch.compile`.
    if isinstance(source, getattr(sys.modules.get("transformers"), "PreTrainedModel", ())):
        # A copy, since transformers leaves hooks in a model that it has recorded.
        return TransformersModel(copy.deepcopy(source), drop_tokens)
    described = getattr(source, "pretrained_cfg", None) or getattr(source, "default_cfg", None)
    timm = hasattr(source, "forward_features") and "input_size" in (described or ())
    return (TimmModel if timm else TorchModel)(source, drop_tokens)


def _listed(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(module, nn.Sequential | nn.ModuleList) and type(child) is not nn.ModuleList:
            yield path + name, child
        else:
            yield from _listed(child, f"{path}{name}.")


def _first_tensor(result: Any) -> torch.Tensor:
    result = states(result[0] if isinstance(result, list | tuple) else result)[-1]
    require(torch.is_tensor(result), f"A module must return a tensor, not {type(result).__name__}.")
    return result


def _placement(module: nn.Module) -> tuple[torch.device, torch.dtype]:
    tensors = itertools.chain(module.parameters(), module.buffers(), [torch.zeros(0).float()])
    first = next(tensor for tensor in tensors if tensor.is_floating_point())
    return first.device, first.dtype


@contextlib.contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    # A GPU's convolutions default to TF32, which rounds faint directions away.
    cudnn = torch.backends.cudnn
    owner, name, exact = (cudnn, "allow_tf32", False)
    if hasattr(cudnn, "conv"):  # Since PyTorch 2.9, which refuses a mix of the two switches.
        owner, name, exact = (cudnn.conv, "fp32_precision", "ieee")  # type: ignore[assignment]
    before = getattr(owner, name)
    try:
        setattr(owner, name, exact)
        with torch.no_grad():
            module.eval()
            yield
    finally:
        setattr(owner, name, before)
        for part, mode in modes.items():
            part.training = mode


@contextlib.contextmanager
def _recording(blocks: Mapping[str, nn.Module], batch: int) -> Iterator[list[tuple[str, Any]]]:
    """The blocks' outputs by name, in the order of their calls."""
    seen: list[tuple[str, Any]] = []

    def hook(name: str, block: nn.Module) -> Callable:
        attention = (m for m in block.modules() if isinstance(m, nn.MultiheadAttention))
        tokens_first = any(not m.batch_first for m in attention)

        def record(_block: nn.Module, _arguments: tuple, result: Any) -> None:
            y = result[0] if isinstance(result, list | tuple) else result
            if torch.is_tensor(y) and 2 <= y.ndim <= 4:
                y = y.transpose(0, 1) if tokens_first and y.shape[1:-1] == (batch,) else y
                seen.append((name, y.clone()))  # The next block may work in place.

        return record

    with contextlib.ExitStack() as stack:
        for name, block in blocks.items():
            stack.enter_context(block.register_forward_hook(hook(name, block)))
        yield seen


@functools.cache
def _say_prefix(tokens: int, extra: int) -> None:
    warn(
        f"The first {extra} of {tokens} tokens are taken for class and register tokens. If that "
        "is wrong, give drop_tokens."
    )
