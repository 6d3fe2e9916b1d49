"""A PyTorch module as a `Model`, and its untrained twin. Importing this needs PyTorch."""

import contextlib
import copy
import dataclasses
import importlib
import inspect
import itertools
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from jepa_readability.encoders import hub
from jepa_readability.encoders.layers import Output, check_prefix
from jepa_readability.encoders.model import Model, as_map, states
from jepa_readability.encoders.tokens import is_square
from jepa_readability.encoders.torch_inputs import Preprocessing, Span, black_and_white, has_alpha
from jepa_readability.runtime.errors import InputError, blaming, cause, note, require
from jepa_readability.runtime.options import option

_BATCH = 16
_EXTRA_TOKENS = re.compile(r"(?!mask|det)\w*tokens?|cls|class_embedding|registers?")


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

    def preprocessing_for(
        self, images: np.ndarray, span: Span, side: int | None, crops: bool
    ) -> Preprocessing:
        """For images like these, whose least and greatest pixel are `span`."""
        steps = self.preprocessing()
        changes: dict[str, Any] = {"alpha": has_alpha(images) and steps.channels in (1, 3)}
        # A plain module says nothing of its units, so floats are taken to be in them already.
        if type(self) is not TorchModel or images.dtype == np.uint8:
            changes["span"] = black_and_white(span)
        crops &= max(images.shape[1:3]) < 2 * min(images.shape[1:3])  # Else it would lose half.
        if side or (crops and (steps.processor or steps.transform)):
            changes["size"] = (side, side) if side else None
        steps = dataclasses.replace(steps, **changes)
        note(steps.describe(images.shape[1:]))
        return steps

    def blocks(self) -> dict[str, nn.Module]:
        """The members of its outermost lists of modules, or else its children."""
        if isinstance(self.module, torch.jit.ScriptModule):  # It takes no hooks.
            return {}
        return dict(_listed(self.module, "")) or dict(self.module.named_children())

    def layers(self, x: torch.Tensor) -> list[Output]:
        with _recording(self.blocks(), len(x)) as seen:
            last = _first_tensor(self.module(x))
        repeated = (
            seen and seen[-1].values.shape == last.shape and torch.equal(seen[-1].values, last)
        )
        return seen if repeated else [*seen, Output(last, name="output")]

    @property
    def vision(self) -> Any:
        """The part that sees images."""
        return self.module

    def prefix(self, tokens: int, square: bool) -> int:
        """How many of a layer's tokens are class and register tokens, as their weights show."""
        if self.drop_tokens or hasattr(self.module, "num_prefix_tokens"):
            return self.drop_tokens or self.module.num_prefix_tokens
        weights = self.vision.named_parameters()
        extra = sum(
            x.numel() // x.shape[-1]
            for k, x in weights
            if _EXTRA_TOKENS.fullmatch(k.rpartition(".")[2])
        )
        # Some models add their class token only in a later stage.
        if extra >= tokens:
            return 0
        only_patches = square and is_square(tokens) and not is_square(tokens - extra)
        return 0 if only_patches else extra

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

    def twin(self, seed: int, images: np.ndarray, inputs: Preprocessing) -> "TorchModel":
        """With new weights under which every branch counts, and batch norm set on these images."""
        device, dtype = _placement(self.module)
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        with torch.random.fork_rng(gpus), torch.no_grad():
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu].manual_seed(seed)
            twin = dataclasses.replace(self, module=self.new_module().to(device, dtype))
            _open_branches(twin.module)
        norms = [m for m in twin.module.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
        with _evaluating(twin.module):
            for norm in norms:
                norm.reset_parameters()
                norm.momentum, norm.training = None, True  # A plain mean over the batches.
            for batch in np.array_split(images, max(len(images) // _BATCH, 1)) if norms else ():
                twin.layers(inputs(batch, device).to(dtype))
        return twin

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
                    f"({cause(error)}). Check their channels, and {option('image_size')}."
                ) from error
            square = x.shape[2] == x.shape[3]
            check_prefix(self.drop_tokens, [y.values for y in layers])
            return [
                y._replace(prefix=self.prefix(y.values.shape[1], square))
                if y.values.ndim == 3
                else y._replace(values=as_map(y.values, square))
                for y in layers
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
        size = tuple(built or config["input_size"][1:])
        data = importlib.import_module("timm.data")
        own = data.resolve_data_config({"input_size": (3, *size)}, config)
        return Preprocessing(
            stem.in_channels if stem else config["input_size"][0],
            size,
            transform=data.create_transform(**own, normalize=False),
            mean=config.get("mean"),
            std=config.get("std"),
            interpolation="bicubic" if config.get("interpolation") == "bicubic" else "bilinear",
        )

    def blocks(self) -> dict[str, nn.Module]:
        known = dict(self.module.named_modules())
        names = [feature["module"] for feature in getattr(self.module, "feature_info", ())]
        return {name: known[name] for name in names if name in known} or super().blocks()

    def layers(self, x: torch.Tensor) -> list[Output]:
        with _recording(self.blocks(), len(x)) as seen:
            last = _first_tensor(self.module.forward_features(x))
        return [*seen[:-1], Output(last, name="output")]

    def new_module(self) -> nn.Module:
        return hub.timm_model(self.name, pretrained=False) if self.name else super().new_module()


class TransformersModel(TorchModel):
    """Its layers are its `hidden_states`, the last being `last_hidden_state`."""

    @property
    def vision(self) -> Any:
        """Without a task's head, or a tower for text."""
        base = self.module.base_model
        for part in (getattr(base, "vision_model", base), self.module):
            if any(
                name.startswith("pixel_values")
                for name in inspect.signature(part.forward).parameters
            ):
                return part
        raise InputError(
            f"{type(self.module).__name__} takes no images. Save its embeddings, and give "
            f"{option('embeddings')}."
        )

    def preprocessing(self) -> Preprocessing:
        config, processor = self.vision.config, hub.image_processor(self.module.config.name_or_path)
        channels = getattr(config, "num_channels", None) or getattr(config, "in_chans", 3)
        size = getattr(config, "image_size", None) or getattr(config, "crop_size", None)
        smooth = getattr(processor, "resample", None) == 3
        steps = Preprocessing(
            channels, processor=processor, interpolation="bicubic" if smooth else "bilinear"
        )
        if processor:
            size = steps.run_processor(torch.zeros(1, channels, 64, 64, dtype=torch.uint8)).shape[
                2:
            ]
        return dataclasses.replace(
            steps, size=tuple(np.broadcast_to(size, 2).tolist()) if size else None
        )

    def layers(self, x: torch.Tensor) -> list[Output]:
        model, config = self.vision, self.vision.config
        takes, options = inspect.signature(model.forward).parameters, dict[str, Any](pixel_values=x)
        if "pixel_values_videos" in takes:  # An image is the shortest clip, standing still.
            clip = x[:, None].expand(-1, config.tubelet_size, -1, -1, -1)
            options = {"pixel_values_videos": clip, "skip_predictor": True}
        built = np.broadcast_to(getattr(config, "image_size", 0), 2).tolist()
        if "interpolate_pos_encoding" in takes and list(x.shape[2:]) != built:
            options["interpolate_pos_encoding"] = True
        if "noise" in takes and hasattr(config, "mask_ratio"):
            # A masked autoencoder hides and shuffles patches even in evaluation mode.
            config.mask_ratio = 0.0
            patches = np.prod(np.floor_divide(x.shape[2:], config.patch_size))
            options["noise"] = torch.arange(patches, device=x.device).float().expand(len(x), -1)
        result = model(output_hidden_states=True, return_dict=True, **options)
        # Most models list their embedding before their layers, but not all.
        stages = getattr(config, "depths", None) or getattr(config, "depth", None) or ()
        depths = (len(stages), sum(stages)) if isinstance(stages, Sequence) else (stages,)
        hidden = list(result.get("hidden_states") or ())
        embedded = len(hidden) - 1 in (getattr(config, "num_hidden_layers", None), *depths)
        last = Output(result["last_hidden_state"], pooler=self._pooler(result))
        return [*map(Output, hidden[embedded:-1]), last]

    def _pooler(self, result: Any) -> torch.Tensor | None:
        """The embedding that a model such as CLIP or SigLIP sets beside text."""
        if not hasattr(self.vision, "post_layernorm") or result.get("pooler_output") is None:
            return None
        return getattr(self.module, "visual_projection", nn.Identity())(result["pooler_output"])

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


def _open_branches(module: nn.Module) -> None:
    """Scales and matrices that start at or near zero would turn a residual branch off."""
    for name, weight in module.named_parameters():
        if weight.numel() and weight.abs().max() < 1e-3 and not name.endswith(("bias", "beta")):
            if weight.squeeze().ndim > 1:
                weight.normal_(0, 0.02)
            elif "token" not in name:
                weight.fill_(1)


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
def _recording(blocks: Mapping[str, nn.Module], batch: int) -> Iterator[list[Output]]:
    """The blocks' outputs by name, in the order of their calls."""
    seen: list[Output] = []

    def hook(name: str, block: nn.Module) -> Callable:
        attention = (m for m in block.modules() if isinstance(m, nn.MultiheadAttention))
        tokens_first = any(not m.batch_first for m in attention)

        def record(_block: nn.Module, _arguments: tuple, result: Any) -> None:
            y = result[0] if isinstance(result, list | tuple) else result
            if torch.is_tensor(y) and 2 <= y.ndim <= 4:
                y = y.transpose(0, 1) if tokens_first and y.shape[1:-1] == (batch,) else y
                seen.append(Output(y.clone(), name=name))  # The next block may work in place.

        return record

    with contextlib.ExitStack() as stack:
        for name, block in blocks.items():
            stack.enter_context(block.register_forward_hook(hook(name, block)))
        yield seen
