"""Figure 3: final d(z₁) by method. Published medians run from 0.061 to 0.283.

command: jepa-readability run --config=experiments/figure3_methods.py --workdir=runs/paper
cost: 36 runs of 250,000 steps, and 43 attention probes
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
        "measure.probes": ["attention"],
        "measure.steps": [],
    }
