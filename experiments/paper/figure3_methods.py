"""Figure 3: final d(z₁) by method. Published medians run from 0.061 to 0.283.

command: jepa-readability run --config=experiments/paper/figure3_methods.py --workdir=runs/paper
cost: 36 runs of 250,000 steps, and 43 attention probes
"""

from ml_collections import ConfigDict

from jepa_readability.showers.presets import METHODS


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.preset = "paper"
    config.settings = METHODS
    config.measure = {"probes": ["attention"], "steps": []}
    return config
