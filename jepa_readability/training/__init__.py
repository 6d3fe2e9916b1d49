"""One trainer for every objective and every source of data."""

from jepa_readability.training.loop import Callback, Recording, train
from jepa_readability.training.optimizer import OptimizerConfig
from jepa_readability.training.run_folder import RunFolder
from jepa_readability.training.trainer import State, Trainer

__all__ = ["Callback", "OptimizerConfig", "Recording", "RunFolder", "State", "Trainer", "train"]
