"""The table of probe variants.

command: jepa-readability run --config=experiments/paper/probe_variants.py --workdir=runs/paper
cost: figure 3's runs, and 172 attention probes
"""

from ml_collections import ConfigDict

from jepa_readability.showers.presets import METHODS


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.preset = "paper"
    config.settings = METHODS
    config.measure = {"probes": ["attention", "single", "standardised", "small"], "steps": []}
    return config
