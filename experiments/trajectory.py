"""Does the gap between predictor widths open at the paper's size? Seed 1, to epoch 29.

command: jepa-readability run --config=experiments/trajectory.py --stop_at=14500 --workdir=runs/gap
cost: about 17 hours on 2 cores, as one process per core with --shard=0/2 and --shard=1/2

Afterwards, add --config.measure.probes=attention --config.measure.steps=14500 for the attention
probe. These criteria were fixed before any score past step 2,000 was seen:

- A score agrees with the paper if it is within 0.02 of the published range at epoch 29.
- The gap has opened if the wider predictor's attention d(z₁), averaged over both probe seeds, leads
  by 0.014 or more, which is the distance between the two published ranges.
- Shape is being removed if the linear d(z₁) falls by over 0.03 from step 0. It is being made faint
  if that holds up, while the normalised score at σ = 0.01 falls by over 0.03.
- A run that ends at an earlier published epoch is held to that epoch's range. At epochs 4 and 9 the
  published ranges overlap, so no lead there counts for or against the gap.

One seed a side can agree or disagree with the paper, but can't establish an ordering.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.preset = "paper"
    config.settings = ["ijepa_shared_default", "ijepa_shared_wider"]
    config.seeds = [1]
    config.measure = {"probes": ["linear", "movement"], "steps": [0, 2000, 4500, 9500, 14_500]}
    config.audit = {"every": 500}
    return config
