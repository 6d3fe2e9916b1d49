"""Figure 6: d(z₁) over epochs. In a shared folder run it first, so that its steps are kept.

command: jepa-readability run --config=experiments/paper/figure6_epochs.py --workdir=runs/paper
cost: 18 runs of 250,000 steps, and 241 attention probes
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.preset = "paper"
    config.settings = ["ijepa_shared_default", "ijepa_shared_wider", "simclr_shared"]
    config.measure = {"probes": ["attention"]}
    return config
