"""The table of probe variants.

command: jepa-readability run --config=experiments/probe_variants.py --workdir=runs/paper
cost: figure 3's runs, and 172 attention probes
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
        "measure.probes": ["attention", "single", "standardised", "small"],
        "measure.steps": [],
    }
