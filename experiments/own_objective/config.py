"""VICReg from a file of your own, at two weights of its covariance term.

command: jepa-readability run --config=experiments/own_objective/config.py --workdir=runs/vicreg
cost: a few minutes on 2 cores
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.preset = "quick"
    config.settings = {"vicreg": {"objective": "vicreg.py:VICReg"}}
    config.grid = {"custom": {"covariance": [1.0, 10.0]}}
    return config
