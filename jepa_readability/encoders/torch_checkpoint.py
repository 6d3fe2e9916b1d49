"""PyTorch checkpoints in the original I-JEPA's layout, such as those that Kakati released."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
import numpy as np

from jepa_readability.formats.pytorch import load_weights
from jepa_readability.models import Encoder
from jepa_readability.models.transformer import positions
from jepa_readability.runtime.errors import InputError, list_names, require, require_choice, warn
from jepa_readability.runtime.options import option

_ENTRIES = {
    "default": ("target_encoder", "encoder", "model"),
    "ema": ("target_encoder",),
    "online": ("encoder", "model"),
}
_ROUNDING = 4e-3  # Of fixed positions, by bfloat16 or by the EMA's many steps.
_HEADS = {384: 6, 768: 12, 1024: 16, 1280: 16, 1408: 16}  # By width, in I-JEPA. Up to 192, 3.
_REMEDY = "For another model, save its tokens and probe those."
Weights = Mapping[str, np.ndarray]


def read_checkpoint(
    path: Path, copy: str, heads: int | None
) -> tuple[Encoder, dict, str, Callable]:
    """The encoder, its variables, their copy, and a check of its images.

    The weights give every size but the number of `heads`, which is by default the usual one.
    """
    require_choice("The copy", copy, tuple(_ENTRIES))
    entry, weights = _read_weights(path, _ENTRIES[copy])
    try:
        params = encoder_params(weights)
        width, layers, patch, _ = weights["patch_embed.proj.weight"].shape
        ratio = len(weights["blocks.0.mlp.fc1.bias"]) // width
    except (KeyError, ValueError) as error:
        raise InputError(
            f"{path} holds no encoder of the paper's kind ({error!r}). {_REMEDY}"
        ) from error
    depth = len(params["transformer"]) - 1
    extra = sorted(weights.keys() - encoder_names(depth) - {"pos_embed"})
    require(
        not extra,
        f"{path} has weights that the paper's encoder lacks: {list_names(extra)}. {_REMEDY}",
    )
    if heads is None:
        heads = 3 if width <= 192 and width % 3 == 0 else _HEADS.get(width)
    if heads is None:
        raise InputError(
            f"{path} doesn't show its number of heads. Give {option('encoder.heads')}."
        )
    encoder = Encoder(patch, width, depth, heads, ratio)
    example = np.zeros((1, 2 * patch, 2 * patch, layers), np.float32)
    expected = jax.eval_shape(encoder.init, jax.random.key(0), example)["params"]
    require(
        jax.tree.map(np.shape, params) == jax.tree.map(np.shape, expected),
        f"{path} holds another kind of Transformer. {_REMEDY}",
    )
    grid = _grid(path, weights.get("pos_embed"), width)

    def checked(images: np.ndarray) -> np.ndarray:
        side = encoder.grid(images.shape[1])
        require(
            images.shape[1:] == (side * patch, side * patch, layers) and grid in (None, side),
            f"{path} was trained on another image size than {images.shape[1:]}. Check the "
            f"images, or {option('preset')}.",
        )
        return images

    return encoder, {"params": params}, "ema" if entry == "target_encoder" else "online", checked


def _grid(path: Path, stored: np.ndarray | None, width: int) -> int | None:
    """The side of the token grid, if `stored` are the fixed positions that `Encoder` adds."""
    if stored is None:
        warn(
            f"{path} has no pos_embed, so it is given the paper's fixed positions. If it was "
            "trained with others, save its tokens and probe those."
        )
        return None
    grid = math.isqrt(stored.size // width)
    fixed = np.asarray(positions(grid, width))
    require(
        stored.shape in (fixed.shape, (1, *fixed.shape))
        and np.allclose(stored, fixed, rtol=0, atol=_ROUNDING),
        f"pos_embed in {path} holds learned or other positions than the paper's. {_REMEDY}",
    )
    return grid


def _read_weights(path: Path, entries: tuple[str, ...]) -> tuple[str, dict[str, np.ndarray]]:
    """The first of `entries` that the file has, and its encoder's weights."""
    checkpoint = load_weights(path, "Name untrained, raw, a run's folder or a released checkpoint.")
    import torch  # Only now, since `load_weights` says what to do if it is missing.

    contents = checkpoint if isinstance(checkpoint, Mapping) else {}
    entry = next((name for name in entries if isinstance(contents.get(name), Mapping)), None)
    held = ", ".join(map(str, list(contents)[:10])) or "no named entries"
    require(entry, f"{path} has no {' or '.join(entries)} entry. It holds {held}.")
    prefix = "encoder." if entry == "model" else ""
    named = {str(key).removeprefix("module."): value for key, value in contents[entry].items()}
    return str(entry), {
        key.removeprefix(prefix): value.detach().float().numpy()
        for key, value in named.items()
        if key.startswith(prefix) and torch.is_tensor(value)
    }


def _linear(weights: Weights, name: str) -> dict:
    return {"kernel": weights[f"{name}.weight"].T, "bias": weights[f"{name}.bias"]}


def _norm(weights: Weights, name: str) -> dict:
    return {"scale": weights[f"{name}.weight"], "bias": weights[f"{name}.bias"]}


def _transformer(weights: Weights, prefix: str) -> dict:
    params = {"norm": _norm(weights, f"{prefix}norm")}
    depth = len({key.split(".")[1] for key in weights if key.startswith(f"{prefix}blocks.")})
    for layer in range(depth):
        block = f"{prefix}blocks.{layer}"
        params[f"block{layer}"] = {
            **{name: _norm(weights, f"{block}.{name}") for name in ("norm1", "norm2")},
            **{name: _linear(weights, f"{block}.attn.{name}") for name in ("qkv", "proj")},
            **{name: _linear(weights, f"{block}.mlp.{name}") for name in ("fc1", "fc2")},
        }
    return params


def encoder_params(weights: Weights) -> dict:
    """`Encoder`'s parameters from the original I-JEPA's names. A missing one is a `KeyError`."""
    convolution = weights["patch_embed.proj.weight"]  # (width, layer, x, y)
    kernel = convolution.transpose(2, 3, 1, 0).reshape(-1, len(convolution))
    return {
        "embed": {"kernel": kernel, "bias": weights["patch_embed.proj.bias"]},
        "transformer": _transformer(weights, ""),
    }


def encoder_names(depth: int) -> set[str]:
    """The names that `encoder_params` reads, for this many blocks."""
    parts = ("norm1", "norm2", "attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
    blocks = (f"blocks.{layer}.{part}" for layer in range(depth) for part in parts)
    layers = ("patch_embed.proj", "norm", *blocks)
    return {f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")}
