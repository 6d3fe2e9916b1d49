"""Figure 5: d(z₁) against movement.

command: jepa-readability run --config=experiments/figure5_movement.py --workdir=runs/paper
cost: figure 3's runs and probes, and seconds per encoder
"""


def get_config() -> dict:
    return {
        "preset": "paper",
        "settings": [
            "ijepa_shared_default",
            "ijepa_shared_deeper",
            "ijepa_shared_wider",
            "simclr_shared",
            "byol_shared",
            "mae_singleview",
        ],
        "measure.probes": ["attention", "movement"],
        "measure.steps": [],
    }
