"""Figure 1: how views are built.

command: jepa-readability run --config=experiments/paper/figure1_views.py --stages=report \\
    --workdir=runs/1
cost: under a minute; nothing is trained
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.preset = "paper"
    config.settings = ["ijepa_shared_default"]
    return config
