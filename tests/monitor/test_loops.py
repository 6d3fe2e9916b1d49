"""The monitor in real PyTorch and Lightning loops."""

import importlib
import re
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn

from jepa_readability import InputError
from jepa_readability.monitor.lightning import MonitorCallback

pytestmark = pytest.mark.filterwarnings("ignore")
GUIDE = Path(__file__).parents[2] / "docs/guides/monitor.md"
DATA = torch.randn(400, 16, generator=torch.Generator().manual_seed(0))


def test_the_guide_s_loop_collapses_until_it_gets_its_regulariser(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, names = re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.S)[0], {}
    torch.manual_seed(0)
    exec(code, names)
    assert names["monitor"].verdict == "collapsed" and Path("monitor.html").exists()
    term = re.search(r"Add `(.*?)` to that loss", GUIDE.read_text())[1]
    exec(code.replace("    loss = ", f"    loss = {term} + "), names)
    assert names["monitor"].verdict == "informative"


def two_views(model, x):
    return tuple(model.encoder(x + 0.2 * torch.randn_like(x)) for _ in range(2))


def fit(package, folder, callbacks, steps=60, resume=None, **options):
    lightning = importlib.import_module(package)

    class Siamese(lightning.LightningModule):
        """With nothing to keep its two views apart from those of other inputs."""

        def __init__(self):
            super().__init__()
            frozen = nn.BatchNorm1d(16).eval()
            self.encoder = nn.Sequential(frozen, nn.Linear(16, 32), nn.BatchNorm1d(32))
            self.encoder.append(nn.Dropout(0.01)).append(nn.Linear(32, 16))

        def training_step(self, batch):
            return nn.functional.mse_loss(*two_views(self, batch))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.03)

    torch.manual_seed(0)
    model = Siamese()
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=steps,
        callbacks=callbacks,
        logger=lightning.loggers.CSVLogger(folder, name="", version=""),
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(model, torch.utils.data.DataLoader(DATA, 40, shuffle=True), ckpt_path=resume)
    return trainer, model


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_the_callback_logs_a_collapse_and_changes_nothing_in_training(package, tmp_path):
    callback = MonitorCallback(two_views, DATA, every=50, page=tmp_path / "page.html")
    _, watched = fit(package, tmp_path / "a", [callback], 210)
    _, alone = fit(package, tmp_path / "b", [], 210)
    torch.testing.assert_close(watched.state_dict(), alone.state_dict(), rtol=0, atol=0)
    logged = pd.read_csv(tmp_path / "a/metrics.csv").set_index("step")["audit/collapsed"]
    assert logged.index.tolist() == [0, 50, 100, 150, 200, 210]
    assert (logged[0], logged[210]) == (0, 1) and callback.monitor.history.loss[210] < 0.01
    assert "Collapsed" in (tmp_path / "page.html").read_text()


def test_a_resumed_run_keeps_its_history_and_a_new_one_is_refused(tmp_path):
    options = {"accumulate_grad_batches": 2, "precision": "bf16-true"}
    first, second = (MonitorCallback(lambda m, x: m.encoder(x), DATA, every=4) for _ in range(2))
    trainer, _ = fit("lightning.pytorch", tmp_path / "a", [first], 10, **options)
    saved = trainer.checkpoint_callback.best_model_path
    assert torch.load(saved, weights_only=True)["callbacks"]["MonitorCallback"]
    fit("lightning.pytorch", tmp_path / "b", [second], 15, saved, **options)
    assert second.monitor.history.index.tolist() == [0, 4, 8, 10, 14, 15]
    with pytest.raises(InputError, match="new Monitor for a new run"):
        fit("lightning.pytorch", tmp_path / "c", [second], 5)
