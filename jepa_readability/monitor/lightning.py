"""A `Monitor` as a callback of PyTorch Lightning."""

import importlib
import importlib.util
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from jepa_readability.monitor.monitor import Monitor
from jepa_readability.runtime.errors import require, require_whole, type_name

# Lightning comes under two names, and a trainer takes only the callbacks of its own.
_PACKAGES = [
    importlib.import_module(name)
    for name in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(name.partition(".")[0])
]
require(_PACKAGES, "`MonitorCallback` needs Lightning: pip install lightning")


class MonitorCallback(*(package.Callback for package in _PACKAGES)):  # type: ignore[misc]
    """Audits one fixed batch as Lightning trains, and sends the figures to the trainer's loggers.

    The model is in evaluation mode meanwhile, and training goes on exactly as it would have.
    Lightning's checkpoints keep the history, so a resumed run carries it on.

    Args:
        embed: takes the model and `batch`, and returns what `Monitor.update` takes after the step:
            one matrix, a (query, candidate) pair, or a dict of its arguments.
        batch: held-out examples, a few hundred if they fit. They are moved to the model's device.
        every: the steps between updates. The first and the last step get one too.
        page: where to write the monitor's page when training ends or fails.

    Attributes:
        monitor: the `Monitor`, with its `verdict`, `finding` and `history`.

    Examples:
      >>> import torch
      >>> from jepa_readability.monitor.lightning import MonitorCallback
      >>> callback = MonitorCallback(lambda model, x: model.encoder(x), torch.randn(256, 32))
      >>> callback.monitor.verdict  # Then: lightning.Trainer(callbacks=[callback]).fit(...)
      'undecided'
    """

    def __init__(
        self,
        embed: Callable[[Any, Any], Any],
        batch: Any,
        *,
        every: int = 100,
        page: str | os.PathLike | None = None,
    ) -> None:
        require(callable(embed), f"`embed` must be a function, not {type_name(embed)}.")
        require_whole("every", every, 1, 10**12)
        self.monitor = Monitor()
        self._embed, self._batch, self._every, self._page = embed, batch, every, page
        self._loss: torch.Tensor | None = None

    def on_train_start(self, trainer: Any, model: Any) -> None:
        self._catch_up(trainer, model)

    def on_train_batch_end(self, trainer: Any, model: Any, outputs: Any, *_: Any) -> None:
        self._loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if trainer.global_step >= (self.monitor.step or 0) + self._every:
            self._catch_up(trainer, model)

    def on_train_end(self, trainer: Any, model: Any) -> None:
        self._catch_up(trainer, model)
        self._write(trainer)

    def on_exception(self, trainer: Any, *_: Any) -> None:
        self._write(trainer)

    def state_dict(self) -> dict[str, Any]:
        return self.monitor.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.monitor.load_state_dict(state_dict)

    def _catch_up(self, trainer: Any, model: Any) -> None:
        if (step := trainer.global_step) == self.monitor.step:
            return
        arrays = self._arrays(trainer, model)
        if not isinstance(arrays, Mapping):
            sides = arrays if isinstance(arrays, tuple | list) else [arrays]
            require(len(sides) in (1, 2), f"`embed` returned {len(sides)} arrays. Give a dict.")
            arrays = dict(zip(("query", "candidate"), sides, strict=False))
        figures = self.monitor.update(step, **{"loss": self._loss, **arrays})
        for logger in trainer.loggers:
            logger.log_metrics(figures, step)

    def _arrays(self, trainer: Any, model: Any) -> Any:
        """Every process runs the model, since a sharded one needs them all."""
        seeds = importlib.import_module(f"{_PACKAGES[0].__name__}.utilities.seed")
        precision = trainer.precision_plugin
        modes = {module: module.training for module in model.modules()}
        with seeds.isolate_rng(model.device.type == "cuda"), torch.no_grad():
            batch = trainer.strategy.batch_to_device(precision.convert_input(self._batch))
            model.eval()
            try:
                with precision.forward_context():
                    return self._embed(model, batch)
            finally:
                for module, training in modes.items():
                    module.training = training

    def _write(self, trainer: Any) -> None:
        if self._page is not None and trainer.is_global_zero and self.monitor.step is not None:
            self.monitor.write(self._page)
