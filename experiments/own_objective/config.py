"""VICReg from a file of your own, at two weights of its covariance term.

command: jepa-readability run --config=experiments/own_objective/config.py --workdir=runs/vicreg
cost: a few minutes on 2 cores
"""


def get_config() -> dict:
    return {
        "preset": "quick",
        "settings": {"vicreg": {"objective": "vicreg.py:VICReg"}},
        "grid": {"custom.covariance": [1.0, 10.0]},
    }
