"""The zoo's world models, in PyTorch.

`dot` is that of `examples/world_model.py`, which keeps its latents white by a penalty. `pendulum`
has another world, an EMA target, a recurrent predictor and a hinge on the deviation. `ball` has a
third world, and a contrastive loss.
"""

import copy
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from examples import world_model
from experiments.zoo.design import CHECKPOINTS, Checkpoint, Run

STEPS, LENGTH, SIDE, WIDTH, AUDITED = 1000, 12, 8, 16, 256
SEEDS = (0, 1, 2)
FAULTS = (
    *("none", "no regulariser", "shortcut", "copies", "ignores the action"),
    *("high rate", "heavy decay"),
)
_GRID = torch.cartesian_prod(*[torch.linspace(-1.2, 1.2, SIDE)] * 2)


def runs(family: str) -> Iterator[Run]:
    yield from (Run(family, "none", family, len(SEEDS) + seed) for seed in SEEDS)
    yield from (Run(family, fault, family, seed) for fault in FAULTS for seed in SEEDS)


def _frames(places: torch.Tensor, background: float) -> torch.Tensor:
    frames = torch.exp(-(places[:, :, None] - _GRID).square().sum(-1) / 0.2)
    noise = 0.02 * torch.randn_like(frames)
    return frames + (noise + background * torch.randn(len(places), 1, SIDE**2))


class Dot(world_model.WorldModel):
    def episodes(self, count: int, background: float) -> tuple[torch.Tensor, ...]:
        places, actions = world_model.paths(count)
        return world_model.frames_of(places, background), actions, places

    def after_step(self) -> None:
        """It has no target to update."""


class Pendulum(nn.Module):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind
        self.encoder = nn.Sequential(nn.Linear(SIDE**2, 64), nn.ReLU(), nn.Linear(64, WIDTH))
        self.target = copy.deepcopy(self.encoder).requires_grad_(False)
        self.memory = nn.GRU(WIDTH + 1, 32, batch_first=True)
        self.head = nn.Linear(32, WIDTH)

    def episodes(self, count: int, background: float) -> tuple[torch.Tensor, ...]:
        """Frames show the bob's place but not its speed. Each action is a torque."""
        actions = 0.3 * torch.randn(count, LENGTH - 1, 1)
        angles, speed = [6.28 * torch.rand(count)], 0.3 * torch.randn(count)
        for torque in actions[..., 0].unbind(1):
            speed = 0.9 * speed - 0.2 * angles[-1].sin() + torque
            angles.append(angles[-1] + speed)
        angle = torch.stack(angles, 1)
        places = 0.8 * torch.stack([angle.sin(), angle.cos()], -1)
        return _frames(places, background), actions, places

    def predict(self, latents: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        if self.kind == "copies":
            return latents[:, :-1]
        heard = 0 * actions if self.kind == "ignores the action" else 3 * actions
        return self.head(self.memory(torch.cat([latents[:, :-1], heard], -1))[0])

    def loss(self, frames: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        latents = self.encoder(frames)
        if self.kind == "no regulariser":  # Nor a stop-gradient, which would be one.
            return (self.predict(latents, actions) - latents[:, 1:]).square().mean()
        error = (self.predict(latents, actions) - self.target(frames[:, 1:])).square().mean()
        return error + (1 - latents.flatten(0, 1).std(0)).relu().mean()

    @torch.no_grad()
    def after_step(self) -> None:
        for old, new in zip(self.target.parameters(), self.encoder.parameters(), strict=True):
            old.lerp_(new, 0.05)


class Ball(Pendulum):
    def episodes(self, count: int, background: float) -> tuple[torch.Tensor, ...]:
        """It bounces in a box, and each action pushes it sideways."""
        actions = 0.15 * torch.randn(count, LENGTH - 1, 1)
        moves = 0.2 * torch.randn(count, 1, 2) + nn.functional.pad(actions, (0, 1, 1, 0))
        unfolded = 4 * torch.rand(count, 1, 2) + moves.cumsum(1)
        places = 0.9 * ((unfolded % 4 - 2).abs() - 1)
        return _frames(places, background), actions, places

    def loss(self, frames: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        latents = self.encoder(frames)
        guesses = self.predict(latents, actions).flatten(0, 1)
        targets = latents[:, 1:].flatten(0, 1)
        if self.kind == "no regulariser":  # The negatives are that.
            return (guesses - targets).square().mean()
        logits = 2 * guesses @ targets.T - targets.square().sum(1)
        return nn.functional.cross_entropy(logits, torch.arange(len(logits)))


def score(latents: np.ndarray, predictions: np.ndarray, places: np.ndarray) -> float:
    """The map is fitted on half of the episodes, and tested on the others."""
    if not (np.isfinite(latents).all() and np.isfinite(predictions).all()):
        return 0.0
    half = len(latents) // 2
    x, y = (a[:half].reshape(-1, a.shape[-1]).astype(float) for a in (latents, places))
    centred = x - x.mean(0)
    ridge = 1e-3 * np.square(centred).sum(0).mean() + 1e-20
    weights = np.linalg.solve(centred.T @ centred + ridge * np.eye(x.shape[1]), centred.T @ y)
    read, truth = (predictions[half:] - x.mean(0)) @ weights + y.mean(0), places[half:, 1:]
    return float(1 - np.square(read - truth).sum() / np.square(places[half:, :-1] - truth).sum())


def train(run: Run) -> Iterator[Checkpoint]:
    torch.manual_seed(run.seed)
    model = {"dot": Dot, "pendulum": Pendulum, "ball": Ball}[run.family](run.fault)
    background = 2.0 if run.fault == "shortcut" else 0.0
    optimizer = torch.optim.AdamW(
        model.parameters(),
        lr=0.3 if run.fault == "high rate" else 3e-3,
        weight_decay=30.0 if run.fault == "heavy decay" else 0.0,
    )
    frames, actions, places = model.episodes(AUDITED, background)

    @torch.no_grad()
    def checkpoint(step: int, loss: float) -> Checkpoint:
        latents = model.encoder(frames)
        own, other = (model.predict(latents, x).numpy() for x in (actions, actions.roll(1, 0)))
        arrays = {"latents": latents.numpy(), "predictions": own, "other_actions": other}
        return Checkpoint(step, loss, score(latents.numpy(), own, places.numpy()), arrays)

    yield checkpoint(0, model.loss(frames, actions).item())
    every, losses = STEPS // CHECKPOINTS, []
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        loss = model.loss(*model.episodes(32, background)[:2])
        loss.backward()
        optimizer.step()
        model.after_step()
        losses.append(loss.item())
        if step % every == 0:
            yield checkpoint(step, float(np.mean(losses[-every:])))
