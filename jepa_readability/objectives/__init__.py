"""Self-supervised objectives, as Flax modules over one encoder."""

from jepa_readability.data.source import Views
from jepa_readability.objectives.byol import BYOL
from jepa_readability.objectives.dino import DINO
from jepa_readability.objectives.ijepa import IJEPA
from jepa_readability.objectives.lejepa import LeJEPA
from jepa_readability.objectives.mae import MAE
from jepa_readability.objectives.masks import Masking
from jepa_readability.objectives.protocol import Objective, Pairs
from jepa_readability.objectives.simclr import SimCLR
from jepa_readability.objectives.standalone import init_objective, objective_loss

__all__ = [
    "BYOL",
    "DINO",
    "IJEPA",
    "MAE",
    "LeJEPA",
    "Masking",
    "Objective",
    "Pairs",
    "SimCLR",
    "Views",
    "init_objective",
    "objective_loss",
]
