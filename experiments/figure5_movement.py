"""Figure 5: d(z₁) against movement.

command: jepa-readability run --config=experiments/figure5_movement.py --workdir=runs/paper
cost: figure 3's runs and probes, and seconds per encoder
"""

from jepa_readability.study.catalogue import METHODS


def get_config() -> dict:
    return {
        "preset": "paper",
        "settings": METHODS,
        "measure.probes": ["attention", "movement"],
        "measure.steps": [],
    }
