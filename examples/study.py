"""Your own simulator, encoder, objective and probe, beside two built-in objectives.

command: jepa-readability run --config=examples/study.py --workdir=runs/own
cost: about 2 minutes on 2 cores
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.preset = "quick"
    config.data = {"path": "sprites.py:Sprites", "redrawn": ["x", "y"]}
    config.encoder = "cnn.py:CNN"
    config.settings = {
        "barlow_twins": {"objective": "barlow_twins.py:BarlowTwins"},
        "lejepa_shared": {},
        "dino_shared": {},
    }
    config.measure = {"probes": ["ridge", "forest_probe.py:Forest"]}
    return config
