"""Figure 7: d(z₁) against the graininess of the probed images.

command: jepa-readability run --config=experiments/paper/figure7_graininess.py --workdir=runs/paper
cost: figure 3's runs, and 129 attention probes
"""

from ml_collections import ConfigDict

from jepa_readability.showers.presets import METHODS


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.preset = "paper"
    config.settings = METHODS
    config.measure = {"probes": ["attention"], "spots": [100, 1000, 10000], "steps": []}
    return config
