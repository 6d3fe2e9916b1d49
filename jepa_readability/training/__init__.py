"""The optimiser with its EMA, which works in any loop; and the one trainer of every study."""

from jepa_readability.training.optimizer import OptimizerConfig, ema_params, track_ema

__all__ = ["OptimizerConfig", "ema_params", "track_ema"]
