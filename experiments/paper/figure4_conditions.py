"""Figure 4: d(z₁) by condition and by training graininess.

command: jepa-readability run --config=experiments/paper/figure4_conditions.py --workdir=runs/paper
cost: 96 runs of 250,000 steps, and 103 attention probes
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.preset = "paper"
    config.settings = [
        "ijepa_shared_default",
        "ijepa_redrawn_default",
        "ijepa_constant_default",
        "ijepa_singleview_default",
        "ijepa_shared_grainy",
        "ijepa_shared_smooth",
        "ijepa_shared_mixed",
        "ijepa_shared_floored",
        "ijepa_singleview_grainy",
        "ijepa_singleview_smooth",
        "ijepa_singleview_mixed",
        "simclr_shared",
        "simclr_redrawn",
        "simclr_constant",
        "byol_shared",
        "byol_constant",
    ]
    config.measure = {"probes": ["attention"], "steps": []}
    return config
