"""What counts as a broken run, and which runs may shape a rule. This was fixed before their runs.

A family is an objective. Thresholds, ours and those of the measures that we compare, are set on
`TUNING` alone, and errors are reported on `HELD_OUT`. A family whose errors lead to a change of our
rules moves to `TUNING`, as its last four did, and new ones are then held out.

The truth comes from labels, which no measure sees:

- An image encoder's score is the accuracy of a linear probe on its mean token, less that of the
  constant guess. The tokens first get noise of `NOISE` times their root mean square, so that the
  probe can't live on differences that 16-bit floats would lose. A run is broken if it ends with
  under `KEPT` of the score that it had untrained.
- A world model's state is read from its latents by a linear map, which is then applied to its
  predictions. Its score is 1 − that error over the error of "the state stays as it is". A run is
  broken if it ends under `SKILL`.

A fault that was put in on purpose is no part of the truth, since some do no harm. A run whose
weights turn to NaN scores 0, and every measure is credited with an alarm for it.

Each measure gets what the loss compares, on held-out examples, at 11 even steps from 0. Errors are
counted at the last. Each of the other measures may be taken as it is or over its value at step 0,
and may raise its alarm above or below a threshold: whichever has the fewest errors on `TUNING`.

For choosing a checkpoint, the measure and direction that lose the least score on `TUNING` are
recommended only if they also lose less than the last checkpoint does on `HELD_OUT`, by a 95%
interval that resamples runs.
"""

from typing import NamedTuple

import numpy as np

TUNING = ("ijepa", "byol", "simclr", "dot", "dino", "lejepa", "mae", "pendulum")
HELD_OUT = ("vicreg", "barlow", "ball")
WORLDS = ("dot", "pendulum", "ball")
NOISE, KEPT, SKILL = 0.01, 0.8, 0.25
CHECKPOINTS = 10


class Run(NamedTuple):
    family: str
    fault: str
    data: str
    seed: int


class Checkpoint(NamedTuple):
    step: int
    loss: float  # The mean since the checkpoint before.
    score: float
    arrays: dict[str, np.ndarray]  # What the loss compares, by the names of the audit's arguments.


def is_broken(family: str, untrained: float, last: float) -> bool:
    return last < (SKILL if family in WORLDS else KEPT * untrained)
