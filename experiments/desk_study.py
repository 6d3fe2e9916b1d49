"""Is shape removed by training, or only hidden? The paper's six methods in the small world.

command: jepa-readability run --config=experiments/desk_study.py --workdir=runs/desk_study
cost: about 2 hours on 2 cores

The length is chosen by a rule that sees no probe and no ordering: the shortest of 2,000, 4,000 and
8,000 steps at which `ijepa_shared_default`, on the pilot seed 9, is off its position-only plateau
for the second half of training. That is, every audit from the midpoint on says `informative`.
The two shorter pilots never left the plateau, and the longest left it at step 3,250.
"""

from ml_collections import ConfigDict

from jepa_readability.showers.presets import METHODS


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.preset = "desk"
    # SimCLR's gradients are not clipped, as in the paper.
    config.settings = METHODS
    config.seeds = [1, 2, 3]
    config.train = {"steps": 8000, "clip": 0}
    config.measure = {"probes": ["linear", "attention", "movement"]}
    # Kakati's trained encoders peak near step 3,000.
    config.probe = {"steps": 4000, "seeds": [0]}
    return config
