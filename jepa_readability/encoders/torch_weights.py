"""Weights under the original I-JEPA's PyTorch names, as this package's parameters."""

from collections.abc import Mapping

import numpy as np

Weights = Mapping[str, np.ndarray]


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
    """Parameters for `Encoder`. Raises `KeyError` on a missing weight."""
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
