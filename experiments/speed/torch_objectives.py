"""The four objectives in plain PyTorch, at the paper's size."""

import copy

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from jepa_readability.models.transformer import positions


def _mlp(width: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


def _take(x: Tensor, index: Tensor) -> Tensor:
    return x.gather(1, index[..., None].expand(-1, -1, x.shape[-1]))


def attention(q: Tensor, k: Tensor, v: Tensor, fused: bool, bias: Tensor | None = None) -> Tensor:
    if fused:
        return functional.scaled_dot_product_attention(q, k, v, bias)
    logits = (q * q.shape[-1] ** -0.5) @ k.mT
    return (logits if bias is None else logits + bias).softmax(-1) @ v


class Block(nn.Module):
    fused = True

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width, 1e-6), nn.LayerNorm(width, 1e-6)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = _mlp(width, 4 * width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 3, -1)).permute(2, 0, 3, 1, 4)
        read = attention(q, k, v, self.fused)
        x = x + self.proj(read.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class Stack(nn.Module):
    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.embed = nn.Linear(inputs, width)
        self.blocks = nn.Sequential(
            *(Block(width) for _ in range(depth)), nn.LayerNorm(width, 1e-6)
        )
        self.register_buffer("codes", torch.tensor(np.array(positions(16, width))))


class Encoder(Stack):
    def __init__(self) -> None:
        super().__init__(64, 96, 6)

    def forward(self, images: Tensor, index: Tensor | None = None) -> Tensor:
        x = self.embed(_patches(images)) + self.codes
        return self.blocks(x if index is None else _take(x, index))


def _patches(images: Tensor) -> Tensor:
    return functional.pixel_unshuffle(images, 4).flatten(2).mT


class Predictor(Stack):
    def __init__(self, depth: int, outputs: int) -> None:
        super().__init__(96, 48, depth)
        self.token, self.out = nn.Parameter(torch.zeros(48)), nn.Linear(48, outputs)

    def forward(self, context: Tensor, seen: Tensor, hidden: Tensor) -> Tensor:
        visible = (self.embed(context) + self.codes[seen]).repeat_interleave(hidden.shape[1], 0)
        x = torch.cat([visible, self.token + self.codes[hidden.flatten(0, 1)]], 1)
        return self.out(self.blocks(x)[:, seen.shape[1] :]).reshape(
            len(seen), -1, self.out.out_features
        )


class IJEPA(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.online, self.predictor = Encoder(), Predictor(3, 96)
        self.target = copy.deepcopy(self.online).requires_grad_(False)

    def forward(self, first: Tensor, second: Tensor, seen: Tensor, hidden: Tensor) -> Tensor:
        with torch.no_grad():
            wanted = _take(functional.layer_norm(self.target(second), (96,)), hidden.flatten(1))
        guess = self.predictor(self.online(first, seen), seen, hidden)
        return functional.huber_loss(guess.float(), wanted.float())


class Projection(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.head = Encoder(), _mlp(96, 384)

    def forward(self, *views: Tensor) -> Tensor:
        return self.head(self.encoder(torch.cat(views)).mean(1))


class SimCLR(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.online = Projection()

    def forward(self, first: Tensor, second: Tensor, *_: Tensor) -> Tensor:
        z = functional.normalize(self.online(first, second).float())
        logits = (z @ z.T / 0.2).fill_diagonal_(-1e9)
        partner = torch.arange(len(z), device=z.device).roll(len(first))
        return functional.cross_entropy(logits, partner)


class BYOL(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.online, self.predictor = Projection(), _mlp(96, 384)
        self.target = copy.deepcopy(self.online).requires_grad_(False)

    def forward(self, first: Tensor, second: Tensor, *_: Tensor) -> Tensor:
        with torch.no_grad():
            wanted = self.target(second, first)
        guess = self.predictor(self.online(first, second))
        return 2 - 2 * functional.cosine_similarity(guess, wanted).mean()


class MAE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.online, self.decoder = Encoder(), Predictor(4, 64)

    def forward(self, images: Tensor, *_: Tensor) -> Tensor:
        seen, hidden = (
            torch.rand(len(images), 256, device=images.device).argsort().split([64, 192], 1)
        )
        patches = _take(_patches(images), hidden)
        variance, mean = torch.var_mean(patches, -1, keepdim=True)
        guess = self.decoder(self.online(images, seen), seen, hidden[:, None])
        return functional.mse_loss(guess.float(), (patches - mean) / (variance + 1e-6).sqrt())


OBJECTIVES = {"ijepa": IJEPA, "simclr": SimCLR, "byol": BYOL, "mae": MAE}
