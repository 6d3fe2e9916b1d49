"""The sweeps of predictor width and depth. The paper's depth sweep used only seeds 1 to 3.

command: jepa-readability run --config=experiments/paper/predictor_sweeps.py --workdir=runs/paper
cost: 42 runs of 250,000 steps, and 49 attention probes
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.preset = "paper"
    config.settings = [
        "ijepa_singleview_mixed",
        "ijepa_singleview_mixed_width12",
        "ijepa_singleview_mixed_width24",
        "ijepa_singleview_mixed_width96",
        "ijepa_singleview_mixed_width192",
        "ijepa_singleview_mixed_depth1",
        "ijepa_singleview_mixed_depth6",
    ]
    config.seeds = [1, 2, 3, 4, 5, 6]
    config.measure = {"probes": ["attention"], "steps": []}
    return config
