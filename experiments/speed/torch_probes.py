"""Both probes in plain PyTorch, as the formulas read. The tests also check ours against these."""

import math

import torch
from torch import Tensor, nn

from experiments.speed.torch_objectives import attention
from jepa_readability.showers.linear import PENALTIES


def _mlp(inputs: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, 64))


def _features(u: Tensor) -> Tensor:
    angles = (u[..., None] * math.pi * 2.0 ** torch.arange(5, device=u.device)).flatten(-2)
    return torch.cat([u, angles.sin(), angles.cos()], -1)


class CrossBlock(nn.Module):
    fused = True

    def __init__(self) -> None:
        super().__init__()
        self.query_norm, self.memory_norm, self.mlp_norm = (nn.LayerNorm(64) for _ in range(3))
        self.query, self.key, self.value, self.out = (nn.Linear(64, 64) for _ in range(4))
        self.mlp, self.locality = _mlp(64, 128), nn.Parameter(torch.ones(()))

    def forward(self, x: Tensor, memory: Tensor, distance: Tensor) -> Tensor:
        memory = self.memory_norm(memory)
        heads = self.query(self.query_norm(x)), self.key(memory), self.value(memory)
        q, k, v = (h.unflatten(-1, (4, 16)).transpose(1, 2) for h in heads)
        read = attention(q, k, v, self.fused, -self.locality * distance[:, None])
        x = x + self.out(read.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class AttentionProbe(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.token_norm, self.embed = nn.LayerNorm(width), nn.Linear(width, 64)
        self.queries, self.places = _mlp(22, 64), _mlp(22, 64)
        self.block0, self.block1 = CrossBlock(), CrossBlock()
        self.norm, self.head = nn.LayerNorm(64), nn.Linear(64, 3)

    def read(self, tokens: Tensor, position: Tensor) -> Tensor:
        grid = math.isqrt(tokens.shape[1])
        side = (torch.arange(grid, device=tokens.device) + 0.5) * 2 / grid - 1
        centres = torch.cartesian_prod(side, side)
        memory = self.embed(self.token_norm(tokens.float())) + self.places(_features(centres))
        distance = torch.cdist(position, centres[None]).square() / (2 * 0.25**2)
        x = self.block0(self.queries(_features(position)), memory, distance)
        return self.head(self.norm(self.block1(x, memory, distance)))

    def forward(self, tokens: Tensor, position: Tensor, targets: Tensor, live: Tensor) -> Tensor:
        return (self.read(tokens, position) - targets)[live].square().mean()


def linear_probe(tokens: Tensor, position: Tensor, targets: Tensor, live: Tensor) -> Tensor:
    """Noise-free d for each target."""
    events, count, width = tokens.shape
    grid, twelfth = math.isqrt(count), events // 12
    event, y = live.nonzero()[:, 0], targets[live]
    fit, test = event < events - 2 * twelfth, event >= events - twelfth
    select = ~fit & ~test

    place = (position[live].double() + 1) / 2 * grid - 0.5
    square = torch.cartesian_prod(*[torch.arange(2, device=tokens.device)] * 2)
    cell = place.floor().long()[:, None] + square
    index = cell.clamp(0, grid - 1)[..., 0] * grid + cell.clamp(0, grid - 1)[..., 1]
    centred = tokens[event[:, None], index] - tokens[: events - 2 * twelfth].mean(0)[index]
    x = (centred * ((cell >= 0) & (cell < grid)).all(-1, keepdim=True)).flatten(1)
    bins = (place % 1 * 4).long()
    bins = bins[:, 0] * 4 + bins[:, 1]

    guess = y.new_zeros(len(PENALTIES), *y.shape)
    for number in range(16):
        rows, held = fit & (bins == number), ~fit & (bins == number)
        deviation, mean = torch.std_mean(x[rows], 0, correction=0)
        a, b = ((x[r] - mean) / deviation.clamp(min=1e-15) for r in (rows, held))
        gram, cross = a.T @ a / len(a), a.T @ (y[rows] - y[rows].mean(0)) / len(a)
        for i, penalty in enumerate(PENALTIES):
            ridge = gram + penalty * torch.eye(4 * width, device=gram.device)
            guess[i, held] = b @ torch.linalg.solve(ridge, cross) + y[rows].mean(0)
    errors = (guess - y).abs()
    best = errors[:, select].quantile(0.5, 1).argmin(0, keepdim=True)
    spread = (y[test] - y[test].quantile(0.5, 0)).abs().quantile(0.5, 0)
    return spread - errors[:, test].quantile(0.5, 1).gather(0, best)[0]
