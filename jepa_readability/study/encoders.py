"""Frozen encoders, from a run's checkpoint or as one of the references."""

import os
import re
from pathlib import Path

import jax

from jepa_readability.errors import require, require_choice
from jepa_readability.files import local_path
from jepa_readability.models import Encoder
from jepa_readability.models.encoder import untrained_params
from jepa_readability.probes.tokens import TokenFunction, frozen, raw_patches
from jepa_readability.study.config import implied
from jepa_readability.study.records import completed
from jepa_readability.study.released import released_encoder
from jepa_readability.study.setting import COPIES, Setting
from jepa_readability.training import RunFolder
from jepa_readability.training.workdir import Workdir


def reference_encoder(setting: Setting, seed: int) -> TokenFunction:
    encoder = setting.encoder
    if setting.config["objective"] == "raw":
        return raw_patches(encoder.patch)
    return frozen(
        encoder, untrained_params(encoder, jax.random.key(seed), setting.world.image_shape)
    )


def trained_encoder(setting: Setting, run: RunFolder, step: int | None, copy: str) -> TokenFunction:
    """The encoder at `step`, or the latest. The default copy is the EMA one, if there is one."""
    require_choice("The copy", copy, COPIES)
    saved = run.steps()
    require(saved, f"{run.path} has no checkpoint yet.")
    require(step is None or step in saved, f"{run.path} has checkpoints at {saved}, not at {step}.")
    state = run.restore(saved[-1] if step is None else step)
    ema = state["opt_state"]["ema"].get("params", {})
    require(copy != "ema" or "encoder" in ema, f"{setting.name} has no EMA copy of its encoder.")
    params = state["params"] if copy == "online" else state["params"] | ema
    return frozen(setting.encoder, params["encoder"])


def open_run(path: Path) -> tuple[Setting, RunFolder]:
    """The run in a folder `WORKDIR/settings/NAME/seedN`."""
    path = path.resolve()
    require(
        re.fullmatch(r"seed\d+", path.name) and path.is_dir() and path.match("settings/*/*"),
        f"{path} is not a run. Name a folder of the form WORKDIR/settings/NAME/seedN.",
    )
    config = Workdir.open(path.parents[2]).config(path.parent.name) or {}
    require("objective" in config, f"{path} holds no encoder of images. Name a run of `run`.")
    whole = completed(config, implied())
    stored = {k: tuple(v) if isinstance(v, list) else v for k, v in whole.items()}
    return Setting(path.parent.name, stored), RunFolder(path)


def load_encoder(
    path: str | os.PathLike, *, step: int | None = None, copy: str = "default"
) -> TokenFunction:
    """A trained encoder, as a function from images (events, x, y, layer) to tokens.

    Args:
      path: a run's folder, `WORKDIR/settings/NAME/seedN`, or a released PyTorch checkpoint.
      step: a saved step; the latest by default.
      copy: `ema`, `online`, or `default` for the EMA copy where there is one.
    """
    source = local_path(path)
    if source.is_file():
        require(step is None, f"{source} holds one step only, so don't name one.")
        return released_encoder(source, copy, Encoder.heads)
    return trained_encoder(*open_run(source), step, copy)
