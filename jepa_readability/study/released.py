"""The PyTorch checkpoints that the paper's author released."""

from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np

from jepa_readability.errors import InputError, require, require_choice
from jepa_readability.models import Encoder
from jepa_readability.models.torch_weights import encoder_params
from jepa_readability.probes.tokens import TokenFunction, frozen

_ENTRIES = {
    "default": ("target_encoder", "encoder", "model"),
    "ema": ("target_encoder",),
    "online": ("encoder", "model"),
}


def released_encoder(path: Path, copy: str, heads: int) -> TokenFunction:
    """The encoder in a checkpoint. Its weights give every size but the number of heads."""
    require_choice("The copy", copy, tuple(_ENTRIES))
    weights = _read_weights(path, _ENTRIES[copy])
    try:
        params = encoder_params(weights)
        width, layers, patch, _ = weights["patch_embed.proj.weight"].shape
        ratio = len(weights["blocks.0.mlp.fc1.bias"]) // width
    except (KeyError, ValueError) as error:
        raise InputError(
            f"{path} holds no encoder of the paper's kind ({error!r}). For another model, save its "
            "tokens and use --tokens."
        ) from error
    encoder = Encoder(patch, width, len(params["transformer"]) - 1, heads, ratio)
    example = np.zeros((1, 2 * patch, 2 * patch, layers), np.float32)
    expected = jax.eval_shape(encoder.init, jax.random.key(0), example)["params"]
    require(
        jax.tree.map(np.shape, params) == jax.tree.map(np.shape, expected)
        and "cls_token" not in weights,
        f"{path} holds another kind of Transformer. Save its tokens and use --tokens.",
    )
    function = frozen(encoder, params)
    tokens = weights["pos_embed"].shape[-2] if "pos_embed" in weights else None

    def checked(images: np.ndarray) -> np.ndarray:
        require(
            images.shape[-1] == layers and tokens in (None, encoder.grid(images.shape[1]) ** 2),
            f"{path} was trained on another image size than {images.shape[1:]}. Check --preset.",
        )
        return function(images)

    return checked


def _read_weights(path: Path, entries: tuple[str, ...]) -> dict[str, np.ndarray]:
    try:
        import torch
    except ImportError as error:
        raise InputError(f"Reading {path} needs PyTorch: pip install torch.") from error
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # PyTorch raises many kinds, and suggests unpickling.
        raise InputError(
            f"{path} is not a PyTorch checkpoint of plain tensors, or it is cut off. Name "
            "untrained, raw, a run's folder or a released checkpoint."
        ) from error
    found = checkpoint if isinstance(checkpoint, Mapping) else {}
    entry = next((name for name in entries if isinstance(found.get(name), Mapping)), None)
    held = ", ".join(map(str, list(found)[:10])) or "no named entries"
    require(entry, f"{path} has no {' or '.join(entries)} entry. It holds {held}.")
    prefix = "encoder." if entry == "model" else ""
    named = {str(key).removeprefix("module."): value for key, value in found[entry].items()}
    return {
        key.removeprefix(prefix): value.detach().float().numpy()
        for key, value in named.items()
        if key.startswith(prefix) and torch.is_tensor(value)
    }
