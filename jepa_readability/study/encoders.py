"""Where an encoder's name, path or object becomes a `Candidate`."""

import os
import sys
from collections.abc import Collection, Mapping
from typing import Any

import flax.linen as nn

from jepa_readability.data.exposure import Exposure
from jepa_readability.encoders import candidates
from jepa_readability.encoders.flax_modules import FlaxEncoder
from jepa_readability.encoders.model import Layers
from jepa_readability.encoders.saved import is_checkpoint
from jepa_readability.models import Encoder
from jepa_readability.runtime.config import Keys, coerce, section
from jepa_readability.runtime.errors import require, require_choice, require_whole, type_name
from jepa_readability.runtime.files import local_path
from jepa_readability.runtime.options import option
from jepa_readability.study.derived import patch_for
from jepa_readability.study.presets import PRESETS, REFERENCES

KINDS = {
    "untrained": "the untrained encoder",
    "raw": "raw patches",
    "run": "a run",
    "checkpoint": "a checkpoint file",
    "flax": "a loaded encoder",
    "function": "your own function",
    "tokens": "saved tokens",
    "embeddings": "saved embeddings",
    "module": "a PyTorch module",
    "hub": "a Hugging Face model",
}
ON_DISK = ("run", "checkpoint")
PYTORCH = ("module", "hub")
TWINNED = (*ON_DISK, "flax", *PYTORCH)  # Those whose architecture can be given new weights.
# The kinds that each argument is for.
_TAKERS = {
    "seed": ("untrained", *TWINNED),
    "checkpoint": ("run",),
    "copy": ON_DISK,
    "drop_tokens": ("function", "tokens", "embeddings", "module"),
    "layers": ("untrained", *TWINNED, "function"),
    "image_size": PYTORCH,
    "trust_code": ("run",),
    **dict.fromkeys(("mask", "join", "channel_axis"), ("embeddings",)),
}
_HUB = "hf:"


def kind_of(encoder: object) -> str:
    """One of `KINDS`."""
    if isinstance(encoder, str | os.PathLike):
        return _kind_of_name(encoder)
    require(
        callable(encoder) and not isinstance(encoder, type),
        f"The encoder must be a name, a path or a function, not {type_name(encoder)}.",
    )
    if isinstance(encoder, nn.Module):
        require(
            encoder.scope is not None,
            f"{type_name(encoder)} has no weights. Give `module.bind(variables)`.",
        )
    if isinstance(encoder, FlaxEncoder | Encoder):
        return "flax"
    torch = sys.modules.get("torch")
    return "module" if torch and isinstance(encoder, torch.nn.Module) else "function"


def _kind_of_name(name: str | os.PathLike) -> str:
    if name in REFERENCES:
        return str(name)
    if str(name).startswith(_HUB):
        return "hub"
    path = local_path(name)
    require(
        path.exists(),
        f"{path} doesn't exist. Name untrained, raw, a run, a checkpoint or {_HUB}NAME.",
    )
    pretrained = (path / "config.json").is_file() and any(path.glob("*.safetensors"))
    require(not pretrained, f"{path} is not a run. For a pretrained model, write {_HUB}{path}.")
    return "checkpoint" if is_checkpoint(path) else "run"


def refuse_idle_arguments(kinds: Collection[str], given: Mapping[str, Any]) -> None:
    """Refuses an argument that is not None, unless one of these kinds of encoder takes it."""
    for argument, value in given.items():
        takers = _TAKERS[argument]
        require(
            value is None or set(kinds) & set(takers),
            f"{option(argument)} is for {' or '.join(KINDS[kind] for kind in takers)}, not for "
            f"{' or '.join(KINDS[kind] for kind in kinds)}. Leave it out.",
        )
    if (side := given.get("image_size")) is not None:
        require_whole(option("image_size"), side, 4, 2048)


def layer_numbers(layers: Any) -> Layers:
    if layers is None or (isinstance(layers, str) and layers == "all"):
        return layers
    numbers = sorted(set(coerce(f"Unless it is `all`, each of {option('layers')}", layers, (0,))))
    require(
        numbers and numbers[0] >= 1,
        f"Layers count from 1. Give {option('layers', 'all')}, or such as "
        f"{option('layers', '1,6')}.",
    )
    return numbers


def preset_encoder(preset: str, image_shape: tuple[int, ...], chosen: Keys) -> Encoder:
    """The built-in encoder of this preset, for a user's images."""
    require_choice("The preset", preset, tuple(PRESETS))
    patch = patch_for(image_shape, PRESETS[preset].grid)
    keys = {"encoder.patch": patch} | PRESETS[preset].keys | chosen
    return Encoder(**section(keys, "encoder"))


def pixels_for(image_shape: tuple[int, ...]) -> candidates.Pixels:
    """The reference for a user's images. Only a probe of tokens sees its patches."""
    return candidates.Pixels(patch_for(image_shape, PRESETS["paper"].grid))


def as_candidate(
    encoder: Any, *, drop_tokens: int, image_size: int | None, layers: Layers
) -> candidates.Candidate:
    """For a function, a module, a loaded encoder or `hf:NAME`."""
    kind = kind_of(encoder)
    if kind == "hub":
        return candidates.Torch(str(encoder).removeprefix(_HUB), image_size=image_size)
    if kind == "module":
        return candidates.Torch(encoder, drop_tokens, image_size)
    if kind == "function":
        return candidates.Function(encoder, drop_tokens, listed=layers is not None)
    if isinstance(encoder, Encoder):
        module, variables = encoder.unbind()
        # From the user's own loop, which draws from a dataset's training rows.
        encoder = FlaxEncoder(module, dict(variables), exposure=Exposure())
    return candidates.TrainedFlax(encoder)
