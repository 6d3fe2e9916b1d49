"""Trains five small world models of a moving dot in PyTorch, four of them broken, and audits each.

python examples/world_model.py [SEED]
"""

import sys

import torch
from torch import nn

from jepa_readability.audit import audit_sequences

KINDS = ("healthy", "background", "copies", "no regulariser", "ignores the action")
SIDE, STEPS, WIDTH = 8, 12, 8


def paths(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The places of a dot that circles the middle, and the actions that push it."""
    actions, place = 0.15 * torch.randn(count, STEPS - 1, 2), [torch.rand(count, 2) - 0.5]
    turn = torch.tensor([[0.7, 0.6], [-0.6, 0.7]])
    for action in actions.unbind(1):
        place.append(place[-1] @ turn + action)
    return torch.stack(place, 1), actions


def frames_of(places: torch.Tensor, background: float) -> torch.Tensor:
    """An episode has one fixed background."""
    grid = torch.cartesian_prod(*[torch.linspace(-1.2, 1.2, SIDE)] * 2)
    dots = torch.exp(-(places[:, :, None] - grid).square().sum(-1) / 0.5)
    return dots + background * torch.randn(len(places), 1, SIDE**2)


def episodes(count: int, background: float) -> tuple[torch.Tensor, torch.Tensor]:
    places, actions = paths(count)
    return frames_of(places, background), actions


class WorldModel(nn.Module):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind
        self.encoder = nn.Sequential(nn.Linear(SIDE**2, 64), nn.GELU(), nn.Linear(64, WIDTH))
        self.predictor = nn.Sequential(nn.Linear(WIDTH + 2, 64), nn.GELU(), nn.Linear(64, WIDTH))

    def predict(self, latents: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        last = latents[:, :-1]
        if self.kind == "copies":
            return last
        heard = 0 * actions if self.kind == "ignores the action" else 5 * actions
        return last + self.predictor(torch.cat([last, heard], -1))

    def loss(self, frames: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        latents = self.encoder(frames)
        error = (self.predict(latents, actions) - latents[:, 1:]).square().mean()
        if self.kind == "no regulariser":
            return error
        return error + 10 * (latents.flatten(0, 1).T.cov() - torch.eye(WIDTH)).square().mean()


def trained_and_audited(kind: str, seed: int) -> dict:
    torch.manual_seed(seed)
    model, background = WorldModel(kind), 2.0 if kind == "background" else 0.0
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(800):
        optimizer.zero_grad()
        model.loss(*episodes(32, background)).backward()
        optimizer.step()

    with torch.no_grad():
        frames, actions = episodes(256, background)
        latents = model.encoder(frames)
        own, other = (model.predict(latents, x) for x in (actions, actions.roll(1, 0)))
    return audit_sequences(latents, own, other_actions=other)


if __name__ == "__main__":
    for kind in KINDS:
        result = trained_and_audited(kind, int(sys.argv[1]) if sys.argv[1:] else 0)
        print(f"{kind}: {result['verdict']}. {result['finding']}")
        print(f"  {' '.join(result['evidence'])}")
