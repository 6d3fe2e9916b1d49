"""The label-free measures that people watch, as rivals to our verdict.

Each is taken of the candidates, which are the loss's targets, or of a world model's latents.
"""

import numpy as np

from experiments.zoo.design import Checkpoint
from jepa_readability.audit.geometry import lidar, spectra
from jepa_readability.audit.linalg import covariance, unit

RIVALS = ("loss", "deviation", "unit_deviation", "rankme", "lidar", "alpha_req")


def rivals(checkpoint: Checkpoint) -> dict[str, float | None]:
    arrays = checkpoint.arrays
    if "latents" in arrays:
        rows, pair = arrays["latents"], (arrays["predictions"], arrays["latents"][:, 1:])
    else:
        rows, pair = arrays["candidate"], (arrays["query"], arrays["candidate"])
    rows, *views = (x.reshape(-1, x.shape[-1]) for x in (rows, *pair))
    if not all(np.isfinite(x).all() for x in (rows, *views)):
        return dict.fromkeys(RIVALS)
    spread = covariance(rows)
    spectrum = spectra(spread, spread.moments(axes=True))
    return {
        "loss": checkpoint.loss,
        "deviation": float(rows.std(0, float).mean()),
        "unit_deviation": float(unit(rows).std(0, float).mean()),  # As Chen and He (2021) take it.
        "rankme": spectrum["rankme"],
        "lidar": lidar(views),
        "alpha_req": spectrum["alpha_req"],
    }
