"""The table of probe variants.

command: jepa-readability run --config=experiments/probe_variants.py --workdir=runs/paper
cost: figure 3's runs, and 172 attention probes
"""

from jepa_readability.study.catalogue import METHODS


def get_config() -> dict:
    return {
        "preset": "paper",
        "settings": METHODS,
        "measure.probes": ["attention", "single", "standardised", "small"],
        "measure.steps": [],
    }
