"""How fast do two runs of one seed part, when only their rounding differs?

    python -m experiments.rounding runs/rounding

Each seed of the tour's default I-JEPA is trained with microbatches of 8 and of 4, which sum the
same gradients in another order. A seed adds its rows to `results/rounding.csv`, and one that has
rows is skipped. `apart` is the distance between the two runs' online encoders, as a share of the
distance that the first has come from its initial weights. A seed takes 5 minutes on one core.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from jax.flatten_util import ravel_pytree

import jepa_readability
from jepa_readability.encoders.saved import SavedEncoder

ROWS = Path(__file__).parent / "results/rounding.csv"
SETTING, SEEDS, STEPS = "ijepa_shared_default", (1, 2), (10, 100, 300, 1000, 2000, 4000)
PROBE = {"probe.steps": 4000, "probe.seeds": (0,), "probe.events": 6000}


def weights(run: Path, step: int) -> np.ndarray:
    return np.asarray(ravel_pytree(SavedEncoder.read(run, step, "online", None).variables)[0])


def compare(folder: Path, seed: int) -> pd.DataFrame:
    runs, scores = [], {}
    for microbatch in (8, 4):
        keys = {"plan.microbatch": microbatch, "measure.steps": (0, *STEPS)}
        workdir, names = folder / f"{seed}-{microbatch}", {"settings": [SETTING], "seeds": [seed]}
        jepa_readability.run(workdir, preset="tour", overrides=keys, stages=["train"], **names)
        runs.append(workdir / f"settings/{SETTING}/seed{seed}")
        rows = jepa_readability.probe(runs[-1], probe="attention", overrides=PROBE)
        scores[f"attention_z1_{microbatch}"] = {STEPS[-1]: rows.set_index("target").score.z1}
    start, apart = weights(runs[0], 0), {}
    for step in STEPS:
        first, second = (weights(run, step) for run in runs)
        apart[step] = np.linalg.norm(first - second) / np.linalg.norm(first - start)
    return pd.DataFrame({"seed": seed, "apart": apart} | scores).rename_axis("step")


if __name__ == "__main__":
    for seed in SEEDS:
        if not ROWS.exists() or seed not in set(pd.read_csv(ROWS).seed):
            table = compare(Path(sys.argv[1]), seed)
            table.to_csv(ROWS, mode="a", header=not ROWS.exists(), float_format="%.3g")
