"""What was logged during training."""

from collections.abc import Iterator, Mapping

import pandas as pd

from jepa_readability.report.drawing import Plot, panels
from jepa_readability.training.workdir import Workdir

_MOST_POINTS = 500


def read_metrics(folder: Workdir) -> dict[str, dict[int, pd.DataFrame]]:
    """Each run's metrics by step, by setting and seed."""
    metrics: dict[str, dict[int, pd.DataFrame]] = {}
    for name in folder.configs():
        for seed, run in folder.runs(name).items():
            if rows := run.metrics():
                metrics.setdefault(name, {})[seed] = pd.DataFrame(rows).set_index("step")
    return metrics


def curves(metrics: Mapping[str, Mapping[int, pd.DataFrame]], colours: Mapping) -> Iterator[Plot]:
    if not metrics:
        return
    figure, axes = panels(len(metrics))
    for ax, (name, seeds) in zip(axes, metrics.items(), strict=True):
        losses = [table.loss.dropna() for table in seeds.values() if "loss" in table]
        for loss in losses:
            window = 1 + len(loss) // _MOST_POINTS
            ax.plot(loss.rolling(window, min_periods=1).mean()[::window], color=colours[name], lw=1)
        ax.set(xlabel="step", ylabel="loss")
        ax.set_title(name, fontsize=10)
        if losses and all((loss > 0).all() for loss in losses):
            ax.set_yscale("log")
    caption = (
        "One line per seed. A low loss need not mean a good encoder: I-JEPA's is lowest when its "
        "targets hold little but their position."
    )
    yield Plot("losses", "Training loss", caption, figure)
