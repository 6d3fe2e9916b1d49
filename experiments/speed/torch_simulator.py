"""The simulator's spots in plain PyTorch. Jets and profiles are handed to it for free."""

import math

import torch

from jepa_readability.simulator import World

# Larger passes spill out of a CPU's cache, and smaller ones starve a GPU.
_SPOTS_PER_PASS = {"cpu": 2**18, "cuda": 2**26}


def render(
    mask: torch.Tensor, xy: torch.Tensor, deposits: torch.Tensor, spots: int, world: World
) -> torch.Tensor:
    """Model inputs (images, layer, x, y) from `deposits` (images, slots, layers, 4)."""
    device, cells, layers = xy.device, world.cells, world.layers
    total = torch.zeros(len(mask) * layers * cells**2, device=device)
    plane = mask.nonzero()[:, :1] * layers + torch.arange(layers, device=device)
    size = max(_SPOTS_PER_PASS[device.type] // (spots * layers), 1)
    parts = (x.split(size) for x in (plane, xy[mask], deposits[mask]))
    for planes, centre, deposit in zip(*parts, strict=True):
        energy, core, tail, weight = deposit[..., None].unbind(-2)
        pick, v, turn = torch.rand(3, len(centre), layers, spots, device=device)
        radius = torch.where(pick < weight, core, tail) * (v / (1 - v)).sqrt()
        angle = 2 * math.pi * turn
        x, y = (
            ((centre[:, axis, None, None] + radius * wave(angle)) / world.face + 0.5) * cells
            for axis, wave in enumerate((torch.cos, torch.sin))
        )
        inside = (x >= 0) & (x < cells) & (y >= 0) & (y < cells)
        cell = (x.clamp(0, cells - 1).floor() * cells + y.clamp(0, cells - 1).floor()).long()
        index = planes[..., None] * cells**2 + cell
        total.scatter_add_(0, index.ravel(), (inside * (energy / spots)).ravel())
    return total.view(-1, layers, cells, cells).log1p() / math.log1p(world.unit_energy)
