"""Figure 5: d(z₁) against movement.

command: jepa-readability run --config=experiments/paper/figure5_movement.py --workdir=runs/paper
cost: figure 3's runs and probes, and seconds per encoder
"""

from ml_collections import ConfigDict

from jepa_readability.showers.presets import METHODS


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.preset = "paper"
    config.settings = METHODS
    config.measure = {"probes": ["attention", "movement"], "steps": []}
    return config
