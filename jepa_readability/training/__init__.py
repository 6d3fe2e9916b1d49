"""One trainer for every objective and every source of data."""

from jepa_readability.runtime.plan import Plan, default_plan
from jepa_readability.training.loop import Callback, Recording, train
from jepa_readability.training.optimizer import OptimizerConfig
from jepa_readability.training.run_folder import RunFolder
from jepa_readability.training.trainer import State, Trainer

__all__ = [
    "Callback",
    "OptimizerConfig",
    "Plan",
    "Recording",
    "RunFolder",
    "State",
    "Trainer",
    "default_plan",
    "train",
]
