"""Figure 3: final d(z₁) by method. Published medians run from 0.061 to 0.283.

command: jepa-readability run --config=experiments/figure3_methods.py --workdir=runs/paper
cost: 36 runs of 250,000 steps, and 43 attention probes
"""

from jepa_readability.study.catalogue import METHODS


def get_config() -> dict:
    return {
        "preset": "paper",
        "settings": METHODS,
        "measure.probes": ["attention"],
        "measure.steps": [],
    }
