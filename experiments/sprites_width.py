"""Does predictor width change how readable a faint factor stays, outside the calorimeter?

command: jepa-readability run --config=experiments/sprites_width.py --workdir=runs/sprites_width
cost: about 25 core-minutes

This design was fixed before any score in the sprites world was seen:

- Two I-JEPAs differ only in their predictor's width: half the encoder's, and all of it, as in
  Kakati's comparison. Both views share every factor. Each has the seeds 1 to 5.
- The outcome is the ridge probe's R² for `shading`, from the EMA encoder's mean token at the last
  step. Width matters if the exact two-sided Mann–Whitney test over seeds gives p ≤ 0.05.
- A run that ends under 1 bit in the audit has not learned its task. It is kept, and counted.
- kNN, movement, the other factors and the earlier step are reported, and test nothing.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.preset = "tour"
    config.data = "../examples/sprites.py:Sprites"
    config.settings = ["ijepa_shared_default", "ijepa_shared_wider"]
    config.seeds = [1, 2, 3, 4, 5]
    config.encoder = {"depth": 2}
    config.train = {"steps": 8000}
    config.measure = {"steps": [4000]}
    config.audit = {"every": 1000}
    return config
