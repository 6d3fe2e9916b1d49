"""Figure 7: d(z₁) against the graininess of the probed images.

command: jepa-readability run --config=experiments/figure7_graininess.py --workdir=runs/paper
cost: figure 3's runs, and 129 attention probes
"""

from jepa_readability.study.catalogue import METHODS


def get_config() -> dict:
    return {
        "preset": "paper",
        "settings": METHODS,
        "measure.probes": ["attention"],
        "measure.spots": [100, 1000, 10000],
        "measure.steps": [],
    }
