"""Figure 1: how views are built.

command: jepa-readability run --config=experiments/figure1_views.py --stages=report --workdir=runs/1
cost: under a minute; nothing is trained
"""


def get_config() -> dict:
    return {"preset": "paper", "settings": ["ijepa_shared_default"]}
