"""A healthy I-JEPA beside one with no EMA and no stop-gradient, under the collapse audit.

command: jepa-readability run --config=experiments/collapse_control.py \
    --stop_at=2500 --stages=train,report --workdir=runs/collapse_control
cost: about 6 minutes on 2 cores
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.preset = "desk"
    config.settings = ["ijepa_shared_default", "ijepa_collapse_control"]
    config.seeds = [1]
    return config
